"""Goals at hidden past steps keep their smoothed posterior behind a checkpoint."""

import numpy as np
import pytest
from pytest import approx
from scipy import special

from stratagem.agent import parse_mission
from stratagem.agent.inference.belief import message_passing
from tests.support.filter_driver import FilterRunDriver, build_reports, evaluate_idle_plan, filter_reports
from tests.support.forward_oracle import (
    MISSING,
    READING_LIKELIHOODS,
    build_unit_transition,
    sample_readings,
    smooth_chain,
)
from tests.support.hidden_missions import build_reading_reports, build_unit_mission


def test_sum_of_hidden_goals_keeps_its_value(agent):
    mission = parse_mission("""
        horizon: 130
        objective: sum
        events: {a: {p: 0.3, seen: never}}
        goals: [{node: a, at: 1..130}]
    """)
    reports = build_reports({"a": True} if step == 5 else {} for step in range(1, 66))

    decision = FilterRunDriver(agent, mission).send_reports(reports)[-1]

    assert decision.summed_up == 64
    assert decision.plan.value.mean == approx(129 * 0.3 + 1)


@pytest.mark.slow
def test_conjunction_of_constant_hidden_goal_keeps_its_probability(agent):
    mission = parse_mission("""
        horizon: 130
        effects: {intact: {initial: 0.9, seen: never, rules: [{keep: true}]}}
        goals: [{node: intact, at: 1..130}]
    """)

    decisions = FilterRunDriver(agent, mission).send_reports(build_reports([{}] * 130))

    assert decisions[-1].summed_up == 128
    assert [decision.plan.value.mean for decision in decisions] == approx([0.9] * 130, abs=1e-9)


@pytest.mark.parametrize("objective", ["all", "sum"])
def test_later_evidence_revises_hidden_goals(objective):
    mission = parse_mission(f"""
        horizon: 130
        objective: {objective}
        effects:
          bad_1: {{seen: never, rules: [{{if: {{prev.bad_1: true}}, p: 0.99}}, {{p: 0.005}}]}}
          alarm_1: {{rules: [{{if: {{bad_1: true}}, p: 0.8}}, {{p: 0.1}}]}}
        goals: [{{node: bad_1, is: false, at: 1..130}}]
    """)
    readings = np.full((130, 1), MISSING)
    readings[[20, 70, 97, 99], 0] = [0, 1, 0, 1]
    likelihoods = READING_LIKELIHOODS[readings[:, 0]]
    transition = build_unit_transition(onset=0.005, repair=0.01)
    posteriors, log_evidence = smooth_chain([1, 0], transition, likelihoods)
    _, log_always_good = smooth_chain([1, 0], transition, likelihoods * [1, 0])
    expected = np.exp(log_always_good - log_evidence) if objective == "all" else posteriors[:, 0].sum()

    belief = filter_reports(mission, build_reading_reports(readings[:100])).belief
    exact_plan = evaluate_idle_plan(belief)
    sampled_plan = evaluate_idle_plan(belief, "sampled")

    assert belief.history.checkpoint_step == 96
    assert [goal.p for goal in exact_plan.goals] == approx(posteriors[:, 0], abs=1e-9)
    assert exact_plan.value.mean == approx(expected, abs=1e-9)
    assert sampled_plan.value.mean == approx(expected, abs=4 * sampled_plan.value.stderr)


@pytest.mark.parametrize("is_averaged", [False, True])
def test_goals_that_depend_on_parameter_are_within_four_errors(monkeypatch, is_averaged):
    if is_averaged:
        monkeypatch.setattr(message_passing, "MAX_GRID_VALUES", 50_000)
    goals = "goals: [{node: bad_1, is: false, at: 1..100}]\n        objective: sum"
    mission = build_unit_mission(1, 130, "{p: rate}", parameters="{rate: {beta: [1, 1]}}", goals=goals)
    readings = sample_readings(8, 100, unit_count=1, onset=0.1, observed_fraction=1)
    likelihoods = READING_LIKELIHOODS[readings[:, 0]]
    rates, prior_weights = special.roots_sh_legendre(60)
    chains = [smooth_chain([1, 0], build_unit_transition(rate), likelihoods) for rate in rates]
    weights = special.softmax(np.log(prior_weights) + [log_evidence for _, log_evidence in chains])
    expected = weights @ [posteriors[:, 0] for posteriors, _ in chains]

    _, belief, summary = filter_reports(mission, build_reading_reports(readings))
    value = evaluate_idle_plan(belief).value

    assert (summary.method, belief.is_approximate) == ("exact", is_averaged)
    assert summary.states["bad_1"]["false"] == approx(expected[-1], abs=1e-9)
    assert value.mean == approx(expected.sum(), abs=1e-7 + 4 * value.stderr)
