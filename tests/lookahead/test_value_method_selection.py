"""A comparison gives the decision to the method with the higher simulated value, and is rarer after a win."""

import pytest

from stratagem.agent import LocalAgent
from stratagem.agent.execution.planners import method_selection, value_function
from stratagem.agent.execution.planners.lookahead_base import LookaheadPlanner
from tests.support.policy_missions import MACHINE
from tests.support.value_learning_setup import build_lock_mission, start_value_function_run


class ComparisonPlanner(LookaheadPlanner):
    """Skips the exact methods, and keeps the comparison record after each decision."""

    def __init__(self):
        self.records = []

    def plan_closed_loop(self, context):
        output = method_selection.plan_approximately(context)
        self.records.append(output.warm_start.comparison_record)
        return output


def replace_rollout_value(monkeypatch, value):
    """Make the rollouts report `value` for their policy."""
    plan_with_rollouts = method_selection.plan_with_rollouts

    def plan_with_replaced_value(context):
        output = plan_with_rollouts(context)
        return output._replace(lookahead=output.lookahead.model_copy(update={"value": value}))

    monkeypatch.setattr(method_selection, "plan_with_rollouts", plan_with_replaced_value)


@pytest.mark.slow
def test_value_function_wins_where_rollouts_miss_the_reward():
    run = start_value_function_run(build_lock_mission(20), LocalAgent(planner=ComparisonPlanner()), evaluations=8000)
    assert run.first_decision.lookahead.method == "value-function"


def test_rollouts_win_against_an_untrained_network(monkeypatch):
    monkeypatch.setattr(value_function, "train_network", lambda state, *_: state)
    mission = MACHINE | {"horizon": 8, "rewards": {"output": "3 * (1 - prev.broken)", "repairs": "-2 * repair"}}
    run = start_value_function_run(mission, LocalAgent(planner=ComparisonPlanner()))
    assert run.first_decision.lookahead.method == "rollouts"


@pytest.mark.parametrize(
    ("rollout_value", "expected_method", "expected_streaks"),
    [(-100.0, "value-function", [1, 1, 1, 1, 1, 2]), (100.0, "rollouts", [-1, -2, -3, -4, -4, -5])],
)
def test_winner_decides_until_the_next_comparison(monkeypatch, rollout_value, expected_method, expected_streaks):
    replace_rollout_value(monkeypatch, rollout_value)
    planner = ComparisonPlanner()
    run = start_value_function_run(MACHINE | {"horizon": 8}, LocalAgent(planner=planner))
    decisions = [run.send_report(step, observed={"broken": "false"}, done={}) for step in range(1, 6)]
    assert {decision.lookahead.method for decision in decisions} == {expected_method}
    assert [record.streak for record in planner.records] == expected_streaks


def test_loss_lasts_as_long_as_a_win_in_a_mission_with_only_goals(monkeypatch):
    replace_rollout_value(monkeypatch, 100.0)
    planner = ComparisonPlanner()
    goals = {"horizon": 8, "rewards": {}, "objective": "sum", "goals": [{"node": "broken", "is": False, "at": "all"}]}
    run = start_value_function_run(MACHINE | goals, LocalAgent(planner=planner))
    for step in range(1, 6):
        run.send_report(step, observed={"broken": "false"}, done={})
    assert [record.streak for record in planner.records] == [-1, -1, -1, -1, -1, -2]
