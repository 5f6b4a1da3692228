"""Rollout policies find good actions with rewards of any scale, integer nodes and joint `legal` conditions."""

import numpy as np
import pytest
from pytest import approx
from scipy.stats import binom

from stratagem.agent import LocalAgent, Mission, Report, Settings
from stratagem.agent.execution.planners.belief_tree import BeliefTreePlanner
from stratagem.agent.execution.planners.open_loop import OpenLoopFeedbackPlanner
from stratagem.agent.execution.planners.rollout import RolloutPlanner
from stratagem.agent.lookahead.rollout.decision_list import JointMode, concatenate_rules, create_rules
from stratagem.agent.runtime.budget import ComputeBudget
from tests.support.rollout_setup import RolloutSetup
from tests.support.workshop_oracle import Action, WorkshopOracle, generate_workshop_mission


def start_run(mission, evaluations=300, planner=None):
    agent = LocalAgent(planner=planner or RolloutPlanner())
    return agent, agent.start_run(Mission.parse(mission), Settings(evaluations=evaluations, cores=1))


def build_lamp_mission(reward, **keys):
    """Return a mission in which `switch` lights a lamp for one step, and an outage that no action affects."""
    return {
        "horizon": 4,
        "actions": {"switch": {}},
        "events": {"outage": {"p": 0.25}},
        "effects": {"lit": {"value": "switch"}},
        "rewards": {"total": reward},
    } | keys


def select_default_action(mission):
    return LocalAgent().start_run(Mission.parse(mission), Settings(evaluations=300, cores=1)).decision.act


def test_default_planner_detects_small_reward_beside_large_one():
    assert select_default_action(build_lamp_mission("0.01 * lit - 1e6 * outage")) == {"switch": "true"}


@pytest.mark.parametrize(("discount", "expected"), [(0.4, {}), (0.6, {"switch": "true"}), (1, {"switch": "true"})])
def test_default_planner_discounts_reward_on_previous_state(discount, expected):
    assert select_default_action(build_lamp_mission("prev.lit - 0.5 * switch", discount=discount)) == expected


def test_rollouts_at_late_step_are_in_units_of_that_step():
    mission = build_lamp_mission("prev.lit - 0.25 * switch", discount=0.5, horizon=450)
    setup = RolloutSetup(mission, [Report(step=step, done={}) for step in range(1, 400)])
    policy = concatenate_rules(create_rules(np.array([setup.get_ground_action("switch")]), 400, 450))
    value = setup.evaluator.estimate_value(policy, 1, ComputeBudget(max_evaluations=1))
    assert value.mean == approx(0.25 / (1 - 0.5), abs=setup.evaluator.resolution)


def test_illegal_action_leaves_its_budget_to_later_steps():
    mission = build_lamp_mission("lit", budget=1, actions={"switch": {"cost": 1, "legal": "prev.outage"}})
    setup = RolloutSetup(mission)
    policy = concatenate_rules(create_rules(np.array([setup.get_ground_action("switch")]), 2, 4))
    value = setup.evaluator.estimate_value(policy, 64, ComputeBudget(max_evaluations=64))
    assert value.mean == approx(1 - 0.75**3, abs=4 * value.stderr)


def build_crew_mission(legal):
    """Return a mission in which three actions earn 6 if a job has arrived, and cost 1 each."""
    return {
        "horizon": 6,
        "actions": {name: {} for name in "abc"},
        "events": {"job": {"p": 0.5}},
        "rewards": {"income": "6 * (prev.job and a)", "wages": "-a - b - c"},
        "legal": legal,
    }


@pytest.mark.parametrize(
    ("legal", "expected"),
    [
        (["a == b", "b == c"], "abc"),
        (["a + b + c == 0 or a + b + c >= 2"], "ab"),
        (["not a or c"], "ac"),
        (["a + b + c >= 2"], "ab"),
    ],
)
def test_forced_rule_is_completed_to_legal_command(legal, expected):
    setup = RolloutSetup(build_crew_mission(legal))
    rules = create_rules(np.array([setup.get_ground_action("a")]), 1, 1, joint_mode=JointMode.FORCED)
    assert setup.find_majority_plan(rules)[0].keys() == set(expected)


def test_policy_search_finds_actions_that_are_legal_only_together():
    _, run = start_run(build_crew_mission(["a == b", "b == c"]), evaluations=2000)
    assert run.decision.lookahead.value == approx(5 * 0.5 * 3, abs=4 * run.decision.lookahead.stderr)


@pytest.mark.parametrize("seed", [0, 1, *range(12, 24)])
def test_rollout_action_is_legal_and_near_optimal(seed):
    mission = generate_workshop_mission(seed)
    oracle = WorkshopOracle(mission)
    values = oracle.compute_action_values(oracle.initial_situation, oracle.initial_belief)
    _, run = start_run(mission)
    assert values[Action.from_act(run.decision.act)] >= max(values.values()) - 0.1


def test_actions_without_effect_do_not_hide_the_useful_one():
    actions = {"switch": {}} | {f"idle_{index}": {} for index in range(200)}
    agent, run = start_run(build_lamp_mission("lit * (1 if prev.outage else -1)", actions=actions))
    decision = agent.observe(run.id, Report(step=1, done={"idle_7": True}, observed={"outage": True}))
    assert decision.act == {"switch": "true"}
    assert decision.lookahead.value == approx(1 + 2 * 0.25, abs=4 * decision.lookahead.stderr)


def compute_optimal_inventory_value(horizon, discount):
    """Return the optimal value of one item of the inventory mission below, by backward induction."""
    available = np.arange(25)  # The stock and the order that arrives.
    demands = np.arange(9)
    probabilities = binom.pmf(demands, 8, 0.4)
    surplus = available[:, None] - demands
    rewards = (-surplus.clip(0) - 9 * (-surplus).clip(0)) @ probabilities
    values = np.zeros(len(available))
    for _ in range(horizon):
        next_states = (surplus.clip(0) + np.arange(9)[:, None, None]).clip(max=available[-1])  # [order, state, demand]
        values = rewards + discount * (values[next_states] @ probabilities).max(axis=0)
    return values[5]


@pytest.mark.slow
def test_base_policy_for_several_inventories_is_near_optimal():
    mission = {
        "horizon": 20,
        "discount": 0.95,
        "sets": {"item": ["a", "b", "c"]},
        "actions": {
            "order_<item>": {"range": "0..8", "legal": "prev.stock_<item> + prev.due_<item> + order_<item> <= 24"}
        },
        "events": {"demand_<item>": {"range": "0..8", "value": "binomial(8, 0.4)"}},
        "effects": {
            "due_<item>": {"range": "0..8", "value": "order_<item>"},
            "stock_<item>": {
                "range": "0..24",
                "initial": 5,
                "value": "clip(prev.stock_<item> + prev.due_<item> - demand_<item>, 0, 24)",
            },
        },
        "rewards": {
            "holding": "-sum([stock_<item>])",
            "lost_sales": "-9 * sum([max(demand_<item> - prev.stock_<item> - prev.due_<item>, 0)])",
        },
    }
    _, run = start_run(mission, evaluations=1000)
    assert run.decision.lookahead.value == approx(3 * compute_optimal_inventory_value(20, 0.95), rel=0.05)


@pytest.mark.parametrize("planner", [OpenLoopFeedbackPlanner(), BeliefTreePlanner(), RolloutPlanner()])
@pytest.mark.parametrize("horizon", [14, "ongoing"])
def test_run_stays_optimal_where_the_discount_is_tiny(planner, horizon):
    mission = build_lamp_mission("lit * (1 if prev.outage else -1)", horizon=horizon, discount=0.01)
    agent, run = start_run(mission, evaluations=50, planner=planner)
    decision = run.decision
    outages = [True, False, True, True, False] * 2
    is_switched = []
    for step, outage in enumerate(outages, 1):
        decision = agent.observe(run.id, Report(step=step, done=decision.act, observed={"outage": outage}))
        is_switched.append("switch" in decision.act)
    assert is_switched == outages


def test_chance_constraint_limits_a_run_with_rewards_alone():
    mission = build_lamp_mission("lit", discount=0.9, constraints=[{"node": "lit", "at": 2, "max": 0}])
    agent, run = start_run(mission)
    decision = agent.observe(run.id, Report(step=1, done=run.decision.act))
    assert decision.plan.steps == [{"switch": "true"}, {}, {"switch": "true"}, {"switch": "true"}]


def test_mission_with_only_inert_actions_has_the_no_op_value():
    _, run = start_run(build_lamp_mission("outage", effects={}))
    assert run.decision.plan.value.mean == approx(4 * 0.25)
