"""The exact forward message keeps the belief over hidden states exact across checkpoints."""

import numpy as np
import pytest
import yaml
from pytest import approx

from stratagem.agent import ImpossibleObservation, Mission, Settings, parse_mission
from tests.support.enumeration_oracle import ExactPosterior, get_states
from tests.support.filter_driver import FilterRunDriver, build_reports, filter_reports, iterate_beliefs
from tests.support.forward_oracle import filter_switching_cause, filter_two_causes, sample_readings, smooth_chain
from tests.support.hidden_missions import (
    build_reading_reports,
    build_switching_cause_mission,
    build_two_cause_mission,
    get_unit_probabilities,
    simulate_idle_reports,
)
from tests.support.random_missions import generate_mission


@pytest.mark.parametrize(("unit_count", "seconds"), [(30, 1.0), (50, 0.1)])
def test_evidence_reaches_all_units_through_common_cause(agent, unit_count, seconds):
    mission = parse_mission(f"""
        horizon: 20
        sets: {{u: 1..{unit_count}}}
        events: {{batch: {{p: 0.2, at: 1, seen: never}}}}
        actions: {{recall: {{cost: 5, at: 5}}}}
        effects:
          bad_<u>: {{seen: never, rules: [{{if: {{batch: true}}, p: 0.95}}, {{keep: true}}]}}
          loss: {{rules: [{{if: {{recall: true}}, p: 0}}, {{if: {{bad_30: true}}, p: 1}}, {{p: 0}}]}}
        objective: sum
        cost_weight: 1
        goals: [{{node: loss, at: 5, weight: -10}}]
    """)
    run = FilterRunDriver(agent, mission, Settings(seconds=seconds, evaluations=20))

    decision = run.send_reports(build_reports([{}, {}, {}, {"bad_1": True}]))[-1]

    assert decision.summed_up == 4
    assert get_unit_probabilities(decision.belief, unit_count)[1:] == approx([0.95] * (unit_count - 1), abs=1e-12)
    assert (decision.belief_method, decision.belief_stderr) == ("exact", 0)
    assert decision.act == {"recall": "true"}


@pytest.mark.parametrize(("step_count", "seconds"), [(20, 0.1), pytest.param(400, 1.0, marks=pytest.mark.slow)])
def test_units_with_two_constant_causes_are_exact(step_count, seconds):
    readings = sample_readings(0, step_count, unit_count=50, onset=0.08, observed_fraction=0.05)
    mission = build_two_cause_mission(50, step_count)

    for step, belief, summary in iterate_beliefs(mission, build_reading_reports(readings), 10, seconds):
        cause_posterior, expected = filter_two_causes(readings[:step])
        assert get_unit_probabilities(summary.states, 50) == approx(expected, abs=1e-9)
        assert summary.states["hot"]["true"] == approx(cause_posterior[2:].sum(), rel=1e-9)
        assert (summary.method, summary.stderr, belief.is_approximate) == ("exact", 0, False)
        assert len(belief.history_engine.graph.state_count) < 200


@pytest.mark.parametrize("unit_count", [4, pytest.param(13, marks=pytest.mark.slow)])
def test_few_units_with_switching_cause_are_exact(unit_count):
    readings = sample_readings(1, 140, unit_count, onset=0.15, observed_fraction=0.3)
    mission = build_switching_cause_mission(unit_count, 140)
    expected = filter_switching_cause(readings)

    for step, _, summary in iterate_beliefs(mission, build_reading_reports(readings), 20):
        actual = [summary.states["storm"]["true"], *get_unit_probabilities(summary.states, unit_count)]
        assert actual == approx(expected[step - 1], abs=1e-9)
        assert summary.method == "exact"


def test_many_memoryless_units_with_switching_cause_are_exact():
    readings = sample_readings(3, 15, unit_count=50, onset=0.15, observed_fraction=0.1, repair=0.85)
    alarm_rates = np.array([0.01, 0.4]) * 0.7 + 0.1
    likelihoods = [alarm_rates ** (row == 1).sum() * (1 - alarm_rates) ** (row == 0).sum() for row in readings]
    expected, _ = smooth_chain([1, 0], np.array([[0.9, 0.1], [0.2, 0.8]]), likelihoods)

    result = filter_reports(build_switching_cause_mission(50, 200, has_memory=False), build_reading_reports(readings))

    assert result.summary.states["storm"]["true"] == approx(expected[-1, 1], abs=1e-9)


def generate_passive_mission(seed):
    """Return a random mission of 130 steps with two hidden effects, in which the event `wind` replaces the actions."""
    mission = generate_mission(f"long {seed}", prior_count=0)
    goal = {"node": "damage", "is": get_states(mission, "damage")[:1], "at": [20, 130]}
    sections = {"horizon": 130, "events": mission["events"], "effects": mission["effects"], "goals": [goal]}
    text = yaml.safe_dump(sections, sort_keys=False)
    mission = yaml.safe_load(text.replace("push", "wind").replace("aid", "wind"))
    for name in ("fire", "spark"):
        mission["effects"][name]["seen"] = "never"
    return mission


# The seeds for which `wind` has the states of the actions that it replaces, so that the mission is valid.
@pytest.mark.parametrize("seed", [0, 3, 4, 6, 8, 15, 16, 21, 22, 24, 27, 29, 31, 32, 34])
def test_belief_after_checkpoint_matches_enumeration(seed):
    document = generate_passive_mission(seed)
    mission = Mission.parse(document)
    damage_states = [report.observed["damage"] for report in simulate_idle_reports(mission, seed)[:34]]
    observations = {("damage", step): state for step, state in enumerate(damage_states, 1)}
    predicates = [(name, get_states(document, name)[:1], 34) for name in ("fire", "spark")]
    expected = ExactPosterior(document, [{}] * 34, predicates, observations, 34)

    result = filter_reports(mission, build_reports({"damage": state} for state in damage_states), summary_seconds=0.05)

    assert result.belief.history.checkpoint_step == 32
    for index, (name, (state,), _) in enumerate(predicates):
        assert result.summary.states[name][state] == approx(expected.compute_probability(index), abs=1e-9)


def build_alarm_mission(horizon):
    return parse_mission(f"""
        horizon: {horizon}
        effects:
          bad: {{initial: 0.5, seen: never, rules: [{{keep: true}}]}}
          alarm: {{rules: [{{if: {{bad: true}}, p: 0.99}}, {{p: 0.01}}]}}
        goals: [{{node: bad, is: false}}]
    """)


@pytest.mark.parametrize("count", [200, pytest.param(4999, marks=pytest.mark.slow)])
def test_belief_recovers_from_odds_below_float_range(count):
    reports = build_reports([{"alarm": False}] * count + [{"alarm": True}] * (count + 1))

    result = filter_reports(build_alarm_mission(len(reports)), reports)

    assert result.summary.states["bad"]["true"] == approx(0.99, abs=1e-8)


def test_state_with_odds_below_float_range_can_be_observed():
    reports = build_reports([{"alarm": False}] * 200 + [{"bad": True}] + [{}] * 39)

    results = iterate_beliefs(build_alarm_mission(400), reports, 3)

    assert [summary.states["bad"]["true"] for step, _, summary in results if step > 200] == [1] * 14


def test_observation_that_contradicts_message_is_rejected(agent):
    mission = parse_mission("""
        horizon: 130
        effects:
          left: {initial: 0.5, seen: never, rules: [{keep: true}]}
          right: {seen: never, rules: [{if: {left: true}, at: 1, p: 1}, {keep: true}]}
        goals: [{node: left}]
    """)
    run = FilterRunDriver(agent, mission)
    run.send_reports(build_reports([{}] * 33))

    with pytest.raises(ImpossibleObservation):
        run.send_report(34, observed={"left": True, "right": False})


def run_repair_mission(agent, horizon):
    """Return the decision at step 34 of a mission whose goals all end by step 36."""
    mission = parse_mission(f"""
        horizon: {horizon}
        actions: {{fix: {{at: [34, 35], max_times: 1}}}}
        parameters: {{rate: {{experts: [0.01, 0.03]}}}}
        effects:
          bad: {{seen: never, rules: [{{if: {{fix: true}}, p: 0}}, {{if: {{prev.bad: true}}, p: 0.9}}, {{p: rate}}]}}
          alarm: {{seen: {{at: [10, 33, 34]}}, rules: [{{if: {{bad: true}}, p: 0.8}}, {{p: 0.1}}]}}
        goals: [{{node: bad, is: false, at: [8, 9, 30, 36]}}]
    """)
    reports = build_reports({"alarm": True} if step in (10, 33) else {} for step in range(1, 34))
    return FilterRunDriver(agent, mission, Settings(evaluations=200)).send_reports(reports)[-1]


def test_checkpoint_does_not_change_lookahead_value(agent):
    without_checkpoint = run_repair_mission(agent, horizon=36)
    with_checkpoint = run_repair_mission(agent, horizon=130)

    assert (without_checkpoint.summed_up, with_checkpoint.summed_up) == (0, 32)
    assert with_checkpoint.lookahead.method == "exact"
    assert with_checkpoint.lookahead.value == approx(without_checkpoint.lookahead.value, abs=1e-9)
