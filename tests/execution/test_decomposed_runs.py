"""Runs, explanations and policy files of weakly coupled missions."""

import json
from contextlib import closing

import numpy as np
import pytest
from pytest import approx

from maintenance_fleets import SYSTEMS, build_mission
from stratagem.agent import InvalidInput, LocalAgent, Mission, Report, Settings
from stratagem.agent.execution.planners.decomposition import plan_with_decomposition
from stratagem.agent.execution.planners.lookahead_base import LookaheadPlanner
from stratagem.agent.policy.stored_arrays import StoredArray
from stratagem.simulations.controllers import ReplanningController
from stratagem.simulations.episodes import create_episode_world, run_episode
from tests.support.fleet_missions import generate_fleet
from tests.support.runs import RunDriver

SETTINGS = Settings(evaluations=100)
FLEET = generate_fleet(0, 12, 5)


class DecompositionPlanner(LookaheadPlanner):
    """Fails where the default planner would fall back on another method."""

    def plan_closed_loop(self, context):
        output = plan_with_decomposition(context)
        assert output is not None
        return output


@pytest.fixture
def run():
    return RunDriver(LocalAgent(planner=DecompositionPlanner()), FLEET, evaluations=100)


@pytest.fixture(scope="module")
def solution():
    return LocalAgent().solve(FLEET, Settings(evaluations=1000))


@pytest.mark.slow
def test_default_planner_decomposes_a_fleet(agent):
    assert agent.start_run(FLEET, SETTINGS).decision.lookahead.method == "decomposition"


def test_pin_and_ban_hold_at_the_current_step(run):
    banned_action = next(iter(run.first_decision.act))
    pin = {"step": 1, "act": {"inspect_m0": "true"}}
    act = run.send_amendment(pin=pin, forbid={"step": 1, "act": {banned_action: "true"}}).act
    assert ("inspect_m0" in act, banned_action in act) == (True, False)


def test_later_pins_keep_their_share_of_the_budget(run):
    pinned_actions = {f"repair_m{index}": "true" for index in range(4)}
    plan = run.send_amendment(pin={"step": 5, "act": pinned_actions}).plan
    assert (plan.violated, plan.steps[4]) == ([], pinned_actions)


def test_reported_starts_take_their_crews(run):
    started_actions = {f"inspect_m{index}": "true" for index in range(4)}
    assert run.send_report(1, doing=started_actions).plan.steps[0] == started_actions


def test_correction_gives_the_decision_of_the_correct_report(run):
    expected = RunDriver(run.agent, FLEET, evaluations=100)
    for driver, state in ((run, "true"), (expected, "false")):
        driver.send_report(1, done={}, observed={"running_m3": state})
    run.send_report(1, observed={"running_m3": "false"}, correct=True)
    assert "repair_m3" in run.send_report(2, done={}).act.keys() & expected.send_report(2, done={}).act.keys()


@pytest.mark.slow
def test_deterministic_knapsack_gets_the_optimal_plan(agent):
    """The greedy choice by value for cost takes the item `a`, and then has no room for both others."""
    items = {"a": {"cost": 6, "value": 61}, "b": {"cost": 5, "value": 50}, "c": {"cost": 5, "value": 50}}
    items |= {f"x{index}": {"cost": 1, "value": 100} for index in range(20)}
    data = {
        "horizon": 2,
        "budget": 30,
        "sets": {"item": items},
        "actions": {"buy_<item>": {"cost": "<item.cost>", "at": 1}},
        "effects": {"owned_<item>": {"value": "buy_<item>"}},
        "objective": "sum",
        "goals": [{"node": "owned_<item>", "at": 1, "weight": "<item.value>"}],
    }
    assert agent.start_run(Mission.parse(data), Settings(evaluations=3000)).decision.plan.value.mean == approx(2100)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_episode_keeps_all_limits(monkeypatch, seed):
    monkeypatch.setattr("stratagem.agent.lookahead.decomposition.solver._MAX_RELATIVE_GAP", 1e9)
    mission = generate_fleet(seed, 12, 5)
    agent = LocalAgent(planner=DecompositionPlanner())
    with closing(ReplanningController(agent, mission, SETTINGS)) as controller:
        steps = []
        for report in run_episode(create_episode_world(mission, seed, 0), controller, mission):
            assert controller.decision.plan.violated == []
            if report.done is not None:
                assert report.done == controller.previous_decision.act  # The world skips an illegal action.
                steps.append(report.done)
    assert agent.evaluate(mission, steps, SETTINGS).violated == []


@pytest.mark.slow
def test_fleet_with_ample_crews_has_the_best_known_cost_of_its_components(agent):
    lookahead = agent.start_run(build_mission(SYSTEMS["ample"]), SETTINGS).decision.lookahead
    assert -lookahead.value / 50 == approx(40.76, abs=0.01)


@pytest.mark.slow
def test_explanation_ranks_the_advised_action_first(run):
    explanation = run.agent.explain_run(run.id, SETTINGS)
    assert explanation.candidates[0].act == run.first_decision.act


@pytest.mark.slow
def test_solve_bounds_its_value(solution):
    assert solution.method == "decomposition"
    assert solution.value.mean < solution.upper_bound < 1.05 * solution.value.mean


@pytest.mark.slow
def test_run_follows_the_policy_file(agent, solution):
    run = agent.start_run(FLEET, SETTINGS, policy_file=solution.policy_file)
    decision = agent.observe(run.id, Report(step=1, done=run.decision.act))
    assert (decision.policy_source, decision.lookahead.method) == (run.decision.policy_source, "decomposition")


@pytest.mark.slow
@pytest.mark.parametrize(("field", "dtype"), [("beliefs", "float64"), ("limit_states", "int64")])
def test_corrupt_belief_points_are_refused(agent, solution, field, dtype):
    content = json.loads(solution.policy_file)
    stored_class = content["parameters"]["classes"][0]
    stored_class[field] = StoredArray.from_array(np.full(stored_class[field]["shape"], 7), dtype).model_dump()
    with pytest.raises(InvalidInput, match=field):
        agent.start_run(FLEET, SETTINGS, policy_file=json.dumps(content).encode())
