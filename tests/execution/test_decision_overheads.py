"""The work that a decision omits or shortens to meet its time limit, and the time that it reserves."""

from types import SimpleNamespace

import pytest
from pytest import approx

from stratagem.agent import Amendment, LocalAgent, Settings, parse_mission
from stratagem.agent.execution.planners.open_loop import OpenLoopFeedbackPlanner
from stratagem.agent.execution.planners.rollout import RolloutPlanner
from stratagem.agent.execution.timing_calibration import update_margin_fraction
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.model.relevance import find_inert_actions

MISSION = """
    horizon: 4
    actions: {prepare: {}, work: {after: [prepare]}, harvest: {}, wave: {}}
    events: {weather: {p: 0.5}}
    effects:
      output: {value: work and weather}
      crop: {value: bernoulli(0.5 * harvest)}
    rewards: {sales: output + crop}
"""


class SlowSearchPlanner:
    """Open-loop feedback on a machine where setting up a search over all steps would exceed any time limit."""

    def select_action(self, planner_input, budget, warm_start):
        return OpenLoopFeedbackPlanner().select_action(planner_input, budget, warm_start._replace(search_slowdown=1e9))


def test_action_is_inert_only_if_no_node_and_no_action_depends_on_it():
    model = compile_mission(parse_mission(MISSION))

    inert_names = [
        name for name, is_inert in zip(model.actions.names, find_inert_actions(model), strict=True) if is_inert
    ]

    assert inert_names == ["wave"]


def test_mission_without_actions_has_no_inert_action():
    model = compile_mission(parse_mission("{events: {a: {p: 0.5}}, goals: [{node: a}]}"))

    assert not len(find_inert_actions(model))


def test_pin_of_an_inert_action_is_obeyed():
    agent = LocalAgent(planner=RolloutPlanner())
    run = agent.start_run(parse_mission(MISSION), Settings(evaluations=50, cores=1))

    decision = agent.amend_run(run.id, Amendment(pin={"step": 1, "act": {"wave": True}}))

    assert "wave" in decision.act


@pytest.fixture(scope="module")
def truncated_decision():
    return LocalAgent(planner=SlowSearchPlanner()).start_run(parse_mission(MISSION), Settings(seconds=60)).decision


def test_truncated_search_optimizes_the_current_step(truncated_decision):
    assert truncated_decision.act["harvest"] == "true"


def test_truncated_search_claims_no_optimality(truncated_decision):
    assert not truncated_decision.plan.optimal


def test_truncated_search_prunes_only_nodes_that_no_step_needs(truncated_decision):
    assert truncated_decision.pruned == ["wave"]


@pytest.mark.parametrize(
    ("elapsed_seconds", "expected_fraction"),
    [(1.09, 0.2), (0.99, 0.1), (0.5, 0.08), (100, 0.3)],
    ids=["late", "on time", "early", "stalled"],
)
def test_margin_follows_the_lateness_of_a_decision(elapsed_seconds, expected_fraction):
    budget = SimpleNamespace(seconds=1, elapsed_seconds=elapsed_seconds)

    assert update_margin_fraction(0.1, budget) == approx(expected_fraction)
