"""Probabilities that vary `by_step`, and goals with `by` or `during`."""

from pytest import approx

from stratagem.agent import Report, parse_mission

FORECAST_MISSION = """
    horizon: 4
    parameters: {rain: {by_step: [0.9, 0.7, {beta: [2, 3]}]}}
    events: {wet: {p: rain}, late: {p: {by_step: [0, rain]}}}
    effects:
      mud: {parents: [wet], table: [0, {by_step: [1, 0.5]}]}
      leak: {noisy_or: {causes: {wet: {by_step: [0.5, 1]}}, leak: {by_step: [0.2, 0]}}}
    objective: sum
    goals: [{node: late, at: 1..4}, {node: mud, at: 1..4}, {node: leak, at: 1..2}]
"""
DEADLINE_MISSION = """
    horizon: 3
    events: {calm: {p: 0.9}, catch: {p: 0.5}}
    goals: [{node: calm, during: 1..3}, {node: catch, by: 2}]
    constraints: [{node: calm, during: [1, 3], min: 0.8}]
"""


def test_by_step_applies_in_parameters_tables_and_causes(agent):
    expected = [0, 0.7, 0.4, 0.4, 0.9, 0.35, 0.2, 0.2, 1 - 0.8 * 0.55, 0.7]
    plan = agent.evaluate(parse_mission(FORECAST_MISSION), [{}] * 4)
    assert [goal.p for goal in plan.goals] == approx(expected, abs=1e-3)


def test_prior_within_by_step_is_named_by_its_path(agent):
    assert list(agent.start_run(parse_mission(FORECAST_MISSION)).decision.parameters) == ["rain.by_step[2]"]


def test_results_repeat_by_and_during(any_agent):
    plan = any_agent.plan(parse_mission(DEADLINE_MISSION))
    assert [result.model_dump() for result in (*plan.goals, *plan.constraints)] == [
        {"node": "calm", "is": ["true"], "during": [1, 2, 3], "at": 3, "p": approx(0.729)},
        {"node": "catch", "is": ["true"], "by": 2, "at": 2, "p": approx(0.75)},
        {"node": "calm", "is": ["true"], "during": [1, 3], "at": 3, "p": approx(0.81), "confidence": 1},
    ]


def test_one_failed_step_falsifies_during(any_agent):
    run = any_agent.start_run(parse_mission(DEADLINE_MISSION))
    decision = any_agent.observe(run.id, Report(step=1, observed={"calm": False}, done={}))
    assert [(goal.node, goal.during) for goal in decision.lost_goals] == [("calm", [1, 2, 3])]
    assert decision.violated == ["constraints[0]"]
