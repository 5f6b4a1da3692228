"""Contingency tables: the best plan for each likely combination of events."""

from itertools import product

import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Mission, Scope, Settings, parse_mission
from tests.support import enumeration_oracle
from tests.support.random_missions import generate_mission

SINGLE_RAID = """
    horizon: 3
    actions: {guard: {max_times: 1}}
    events: {raid: {once: 1..3, p: 0.9}, fog: {p: 0.5}}
    effects: {lost: {rules: [{if: {raid: true, guard: false}, p: 1}, {keep: true}]}}
    goals: [{node: lost, is: false}]
"""


def compute_conditional_value(document, steps, observations):
    goals = enumeration_oracle.list_predicates(document, "goals")
    posterior = enumeration_oracle.ExactPosterior(document, steps, goals, observations)
    mean, _ = posterior.compute_payoff_moments(enumeration_oracle.make_payoff_function(document, steps))
    return mean


def list_wind_combinations(document):
    """Return every assignment to the event `wind`, beginning with the one in which it never occurs."""
    steps = range(1, document["horizon"] + 1)
    return [
        {("wind", step): state for step, state in zip(steps, states, strict=True)}
        for states in product(enumeration_oracle.get_states(document, "wind"), repeat=len(steps))
    ]


@pytest.mark.parametrize("seed", range(25))
def test_rows_match_enumeration(agent, seed):
    overrides = {"criterion": "mean", "tolerance": 1e-9, "observed": {}, "constraints": []}
    document = generate_mission(f"table {seed}") | overrides
    document["actions"] = {name: action for name, action in document["actions"].items() if "as" not in action}
    feasible_steps = list(enumeration_oracle.iterate_feasible_plans(document))
    if not feasible_steps:
        return
    table = agent.contingencies(Mission.parse(document), Settings(evaluations=10**6), Scope(rows=3))

    combinations = list_wind_combinations(document)
    probabilities = [
        enumeration_oracle.ExactPosterior(document, feasible_steps[0], [], observations).evidence_probability
        for observations in combinations
    ]
    top_probabilities = [probability for probability in sorted(probabilities, reverse=True)[:3] if probability]
    assert [row.p for row in table.rows] == approx(top_probabilities)

    other_steps = feasible_steps[:: len(feasible_steps) // 4 + 1]
    for row in table.rows:
        observations = combinations[0] | {("wind", event.at): event.state for event in row.events}
        row_value = compute_conditional_value(document, row.plan.steps, observations)
        baseline_value = compute_conditional_value(document, table.usual.steps, observations)
        other_values = [compute_conditional_value(document, steps, observations) for steps in other_steps]
        assert row.plan.value.mean == approx(row_value, abs=1e-9)
        assert row.usual_value == approx(baseline_value, abs=1e-9)
        assert row_value >= max(baseline_value, *other_values) - 1e-9


def test_single_occurrence_event_has_one_row_for_each_step(any_agent):
    table = any_agent.contingencies(parse_mission(SINGLE_RAID), None, Scope(events=["raid"]))
    rows = {tuple(event.at for event in row.events): (row.p, row.plan.steps) for row in table.rows}
    guard = {"guard": "true"}
    assert rows == {
        (1,): (approx(0.3), [guard, {}, {}]),
        (2,): (approx(0.3), [{}, guard, {}]),
        (3,): (approx(0.3), [{}, {}, guard]),
        (): (approx(0.1), [{}, {}, {}]),
    }
    assert table.covered == approx(1)


def test_unknown_event_is_rejected_with_a_suggestion(any_agent):
    with pytest.raises(InvalidInput, match="did you mean 'raid'"):
        any_agent.contingencies(parse_mission(SINGLE_RAID), None, Scope(events=["riad"]))
