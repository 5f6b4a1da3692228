"""The rollout planner uses no hidden information, is reproducible, and keeps protection from rare losses."""

import numpy as np
import pytest

from stratagem.agent import LocalAgent, Mission, Settings
from stratagem.agent.execution.planners.lookahead_base import DecisionContext
from stratagem.agent.execution.planners.rollout import RolloutPlanner
from stratagem.simulations import World
from tests.support.expectimax_oracle import compute_first_action_values
from tests.support.lookahead_missions import generate_observable_mission
from tests.support.reference_lowering import CONSTRUCTS, generate_short_form_mission


class ContextWithoutSearchTime(DecisionContext):
    has_time_to_search = False


class RolloutPlannerWithoutSearchTime(RolloutPlanner):
    """Decides as if a search's set-up exceeded the time limit, without depending on the clock."""

    def select_action(self, planner_input, budget, warm_start):
        return self.plan_closed_loop(ContextWithoutSearchTime(planner_input, budget, warm_start))


def decide_first_step(mission, settings):
    return LocalAgent(planner=RolloutPlanner()).start_run(Mission.parse(mission), settings).decision


@pytest.mark.parametrize("seed", range(16))
def test_value_lies_between_plan_and_optimal_policy(seed):
    mission = generate_observable_mission(seed)
    decision = decide_first_step(mission, Settings(evaluations=20_000))
    if decision.lost_goals:
        return
    margin = 4 * decision.lookahead.stderr + 1e-3
    optimal_value = max(compute_first_action_values(mission).values())
    assert decision.plan.value.mean - margin <= decision.lookahead.value <= optimal_value + margin


@pytest.mark.parametrize("seed", range(12))
def test_evaluation_limit_makes_decision_independent_of_core_count(seed):
    definition = generate_short_form_mission(f"again {seed}", CONSTRUCTS) | {"horizon": 5}
    first_action, second_action = list(definition["actions"])[:2]
    definition["actions"][second_action]["after"] = [first_action]
    mission = Mission.parse(definition)

    def decide_second_step(core_count):
        agent = LocalAgent(planner=RolloutPlanner())
        run = agent.start_run(mission, Settings(evaluations=300, cores=core_count))
        decision = agent.observe(run.id, World(mission, np.random.default_rng(seed)).advance({}))
        return decision.model_dump(exclude={"seconds": True, "plan": {"seconds"}})

    expected = decide_second_step(1)
    np.full(10**4, 2**63 - 1).sum()  # Changes the contents of the uninitialized memory that the next run gets.
    assert decide_second_step(2) == expected


@pytest.mark.parametrize("gain", [1, 1000])
def test_protection_from_unresolvable_loss_is_kept(gain):
    mission = {
        "horizon": 2,
        "objective": "sum",
        "cost_weight": 1,
        "resources": {"legs": 1},
        "actions": {
            "backup": {"cost": 2, "at": 1},
            "look": {"cost": 0.1, "at": 1},
            "left": {"at": 2, "uses": {"legs": 1}},
            "right": {"at": 2, "uses": {"legs": 1}},
        },
        "events": {"quake": {"p": 1e-6}},
        "effects": {
            "outage": {"rules": [{"if": {"quake": True, "backup": False}, "p": 1}, {"p": 0}]},
            "gold": {"initial": 0.5, "rules": [{"keep": True}], "seen": {"when": {"look": True}}},
            "rich": {
                "rules": [
                    {"if": {"left": True, "gold": True}, "p": 1},
                    {"if": {"right": True, "gold": False}, "p": 1},
                    {"p": 0},
                ]
            },
        },
        "goals": [{"node": "outage", "at": 1, "weight": -1e7}, {"node": "rich", "weight": 20 * gain}],
    }
    actions = [decide_first_step(mission, Settings(evaluations=4000, cores=1, seed=seed)).act for seed in range(4)]
    assert all("backup" in action for action in actions)
    assert any("look" in action for action in actions) == (gain > 1)


@pytest.mark.parametrize("is_constraint", [False, True])
def test_rare_loss_is_prevented_without_time_for_a_search(is_constraint):
    mission = {
        "horizon": 3,
        "objective": "sum",
        "cost_weight": 1,
        "actions": {"guard": {"cost": 1}},
        "events": {"quake": {"p": 2e-6}},
        "effects": {"disaster": {"rules": [{"if": {"quake": True, "guard": False}, "p": 1}, {"keep": True}]}},
        "goals": [{"node": "disaster", "weight": -1 if is_constraint else -1e8}],
        "constraints": [{"node": "disaster", "max": 1e-6}] if is_constraint else [],
    }
    agent = LocalAgent(planner=RolloutPlannerWithoutSearchTime())
    decision = agent.start_run(Mission.parse(mission), Settings(evaluations=2000, cores=1)).decision
    assert decision.lookahead is None
    assert decision.act == {"guard": "true"}
    assert decision.violated == []
