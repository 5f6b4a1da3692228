"""Runs of missions with few states take optimal actions under default settings, whatever is reported."""

import random

import numpy as np
import pytest
from pytest import approx

from small_missions import (
    INITIAL_STOCK,
    compute_inventory_action_values,
    create_inventory_mission,
    create_maintenance_mission,
)
from stratagem.agent import LocalAgent, Settings, load_mission, parse_mission
from stratagem.agent.execution.planners.belief_tree import BeliefTreePlanner
from stratagem.agent.execution.planners.dynamic_programming import plan_with_dynamic_programming
from stratagem.agent.execution.planners.lookahead_base import LookaheadPlanner
from stratagem.agent.execution.planners.preparation import prepare_solutions
from stratagem.agent.execution.run_repository import RunSnapshot
from stratagem.agent.execution.run_state import RunState
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.storage import MemoryStore
from stratagem.simulations import World
from tests.support.dense_missions import RandomMission
from tests.support.random_missions import generate_mission
from tests.support.runs import RunDriver, dump_without_timings

EVALUATIONS = 20_000

# Filling the tank costs 3, and the next step's delivery then earns 10.
TANK = """
    horizon: HORIZON
    discount: 0.5
    actions: {fill: {}, deliver: {}}
    effects: {full: {value: "fill or (prev.full and not deliver)"}}
    rewards: {fuel: -3 * fill, income: 10 * (deliver and prev.full)}
"""
FILL = {"fill": "true"}
SELLING = """
    horizon: 2
    actions: {sell: {legal: not prev.sold}}
    events: {price: {range: 1..2, value: "uniform_int(1, 2)", seen: before}}
    effects: {sold: {value: prev.sold or sell}}
    rewards: {income: price * sell}
"""
TIGER = """
    horizon: ongoing
    window: 10
    discount: 0.95
    actions: {door: {states: [closed, left, right]}}
    effects:
      tiger_left:
        initial: 0.5
        value: "prev.tiger_left if door == 'closed' else bernoulli(0.5)"
        seen: {when: {door: closed}, accuracy: 0.85}
    rewards: {payoff: "-1 if door == 'closed' else (-100 if (door == 'left') == prev.tiger_left else 10)"}
"""


def start_tank_run(agent, horizon=3, **settings):
    return RunDriver(agent, TANK.replace("HORIZON", str(horizon)), evaluations=300, **settings)


def assert_exact_value(decision, expected):
    assert (decision.lookahead.method, decision.lookahead.value_kind) == ("exact", "forecast")
    assert decision.lookahead.value == approx(expected, abs=1e-6)
    assert decision.plan.steps[(decision.step or 1) - decision.plan.first_step] == decision.act


def assert_optimal_decision(decision, action_values):
    assert_exact_value(decision, action_values.max())
    assert action_values[int(decision.act.get("work", 0))] == approx(action_values.max(), abs=1e-7)


@pytest.mark.parametrize("seed", range(0, 72, 3))
def test_every_decision_matches_expectimax_after_random_reports(agent, seed):
    mission = RandomMission(np.random.default_rng(seed))
    run = RunDriver(agent, mission.document, evaluations=EVALUATIONS)
    decision = run.first_decision
    while decision.step is not None and decision.step < mission.horizon:
        assert_optimal_decision(decision, mission.compute_action_values())
        decision = run.send_report(decision.step, **mission.sample_report())


@pytest.mark.parametrize("seed", range(0, 36, 6))
def test_restored_run_continues_optimally(seed):
    mission = RandomMission(np.random.default_rng(seed), is_terminating=False)
    store = MemoryStore()
    run = RunDriver(LocalAgent(store), mission.document, evaluations=EVALUATIONS)
    run.send_report(1, **mission.sample_report())
    run.agent = LocalAgent(store)
    assert_optimal_decision(run.send_report(2, **mission.sample_report()), mission.compute_action_values())


class FlatModelPlanner(LookaheadPlanner):
    """Decides by dynamic programming wherever it applies, and otherwise without lookahead."""

    def plan_closed_loop(self, context):
        return plan_with_dynamic_programming(context) or context.plan_open_loop()


def generate_goal_mission(seed):
    """Return a random mission with summed goals, and without priors or limits across steps."""
    rng = random.Random(seed)
    while True:
        document = generate_mission(rng.random(), prior_count=0) | {"criterion": "mean", "objective": "sum"}
        document |= {"tolerance": 1e-9, "constraints": [], "observed": {}}
        document["events"]["wind"]["seen"] = rng.choice(["before", "after", "never"])
        for name, effect in document["effects"].items():
            effect["seen"] = "after" if name == "fire" else rng.choice(["after", "never"])
        mission = parse_mission(document)
        if any(prepare_solutions(compile_mission(mission), 1.0)):
            return mission


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_value_of_goals_matches_the_belief_tree_at_each_step(seed):
    mission = generate_goal_mission(seed)
    world = World(mission, np.random.default_rng(seed), action_failure_probability=0.3)
    agents = [LocalAgent(planner=planner) for planner in (FlatModelPlanner(), BeliefTreePlanner())]
    runs = [agent.start_run(mission, Settings(evaluations=2000)) for agent in agents]
    decision, expected = (run.decision for run in runs)
    while expected.lookahead:
        assert decision.lookahead.method == "exact"
        assert decision.lookahead.value == approx(expected.lookahead.value, abs=1e-7)
        report = world.advance(decision.act)
        decision, expected = (agent.observe(run.id, report) for agent, run in zip(agents, runs, strict=True))


@pytest.mark.slow
def test_correction_replaces_an_earlier_observation(agent):
    run = RunDriver(agent, TIGER, evaluations=EVALUATIONS)
    run.send_report(1, done={}, observed={"tiger_left": True})
    assert run.send_report(2, done={}, observed={"tiger_left": True}).act == {"door": "right"}
    decision = run.send_report(1, observed={"tiger_left": False}, correct=True)
    assert decision.act == {}
    assert_exact_value(decision, 19.371368)


def test_belief_survives_the_sliding_window(agent):
    run = RunDriver(agent, TIGER, evaluations=EVALUATIONS)
    run.send_report(1, done={}, observed={"tiger_left": False})
    for step in range(2, 14):
        assert run.send_report(step, done={}).act == {}
    assert run.send_report(14, done={}, observed={"tiger_left": False}).act == {"door": "left"}


@pytest.mark.parametrize("window", [1, 10])
def test_ongoing_value_includes_the_steps_after_the_window(agent, window):
    run = start_tank_run(agent, f"ongoing\n    window: {window}")
    assert_exact_value(run.first_decision, -3 + 7 * 0.5 / (1 - 0.5))


@pytest.mark.parametrize(("price", "action", "value"), [(1, {}, 1.5), (2, {"sell": "true"}, 2)])
def test_action_reacts_to_a_node_that_is_seen_before_it(agent, price, action, value):
    run = RunDriver(agent, SELLING, evaluations=300)
    assert (run.first_decision.lookahead.value_kind, run.first_decision.lookahead.gap) == ("lower_bound", None)
    decision = run.send_report(1, observed={"price": price})
    assert decision.act == action
    assert_exact_value(decision, value)


def test_early_report_of_a_node_that_is_seen_after_acting_is_used(agent):
    run = RunDriver(agent, SELLING.replace("seen: before", "seen: after"), evaluations=300)
    assert run.send_report(1, observed={"price": 1}).act == {}


def test_ongoing_mission_that_changes_later_is_not_called_exact(agent):
    text = TANK.replace("HORIZON", "ongoing").replace("-3 * fill", "-3 * fill * (1 + (step > 50))")
    assert RunDriver(agent, text, evaluations=300).first_decision.lookahead.method == "approximate"


@pytest.mark.parametrize(
    "amendment",
    [{"pin": {"step": 4, "act": {}}}, {"forbid": {"step": 4, "act": FILL}}, {"forecast": {"strike": {4: 1}}}],
    ids=["pin", "forbid", "forecast"],
)
def test_value_that_omits_an_amendment_beyond_the_window_is_not_called_exact(agent, amendment):
    run = start_tank_run(agent, "ongoing\n    window: 3\n    events: {strike: {p: 0}}")
    lookahead = run.send_amendment(**amendment).lookahead
    assert (lookahead.method, lookahead.gap) == ("approximate", None)


def test_run_gathers_the_information_of_an_omitted_observation(agent):
    mission = """
        horizon: 3
        actions: {guess: {}, look: {}}
        events: {signal: {p: 0.5}}
        effects:
          first: {value: "signal if step == 1 else prev.first", seen: never}
          display: {value: look and first}
        rewards: {correct: 10 * (guess == prev.first and step == 3), looking: -look}
    """
    decision = RunDriver(agent, mission, evaluations=300).send_report(1, done={}, observed={})
    assert decision.act == {"look": "true"}
    assert_exact_value(decision, 10 - 1)


def test_idle_steps_do_not_change_the_advice_for_goals(agent):
    mission = """
        horizon: HORIZON
        objective: sum
        cost_weight: 1
        actions: {repair: {cost: 15}, inspect: {cost: 1}}
        effects:
          worn:
            value: not repair and (prev.worn or bernoulli(0.2))
            seen: {when: {inspect: true}, accuracy: 0.9}
          down: {value: worn and prev.worn, seen: never}
        goals: [{node: down, at: 1..3, weight: -100}]
    """
    expected = RunDriver(agent, mission.replace("HORIZON", "3"), evaluations=2000).first_decision
    decision = RunDriver(agent, mission.replace("HORIZON", "16"), evaluations=2000).first_decision
    assert (decision.act, decision.lookahead.value) == (expected.act, approx(expected.lookahead.value))


def test_cost_of_an_action_that_has_begun_counts_once(agent):
    mission = "{horizon: 3, cost_weight: 1, actions: {fill: {cost: 1}}, rewards: {income: 3 * fill}}"
    assert_exact_value(RunDriver(agent, mission, evaluations=300).send_report(1, doing=FILL), 3 * (3 - 1))


def test_mission_whose_value_functions_exceed_the_memory_limit_is_not_solved(monkeypatch):
    monkeypatch.setattr("stratagem.agent.execution.planners.flat_policy._MAX_VALUE_BYTES", 1)
    assert not any(prepare_solutions(compile_mission(parse_mission(TIGER)), decision_seconds=0.987))


def test_cached_run_counts_the_memory_of_its_flat_model_and_its_bounds():
    model = compile_mission(parse_mission(TIGER))
    state = RunState.create_initial(model, Settings(evaluations=EVALUATIONS))
    solution = state.warm_start.flat_solution
    bytes_by_object = RunSnapshot(model, "instance", state).estimate_bytes_by_object()
    assert bytes_by_object[id(solution.flat.state_index)] == solution.flat.byte_count
    assert bytes_by_object[id(solution.solver)] > solution.solver.point_based.layers[0].vectors.values.nbytes


def test_mission_without_observations_is_solved(agent):
    text = TANK.replace("HORIZON", "3").replace("{value:", "{seen: never, value:")
    assert_exact_value(RunDriver(agent, text, evaluations=300).first_decision, -3 + 0.5 * 7 + 0.25 * 10)


def test_tie_goes_to_the_action_that_does_least(agent):
    assert start_tank_run(agent).first_decision.act == FILL  # A delivery from the empty tank would cost nothing.


@pytest.mark.parametrize("amendment", [{"forbid": {"step": 1, "act": FILL}}, {"pin": {"step": 1, "act": {}}}])
def test_operator_restricts_the_current_step(agent, amendment):
    decision = start_tank_run(agent).send_amendment(**amendment)
    assert decision.act == {}
    assert_exact_value(decision, 0.5 * -3 + 0.25 * 10)


@pytest.mark.parametrize(("horizon", "values"), [(3, (0, 0)), ("ongoing", (0.25 * 4, 0.5 * 4))])
def test_later_pin_changes_the_current_action(agent, horizon, values):
    run = start_tank_run(agent, horizon)
    decision = run.send_amendment(pin={"step": 2, "act": {}})
    assert decision.act == {}
    assert_exact_value(decision, values[0])
    assert_exact_value(run.send_report(1, done={}), values[1])


def test_released_pin_no_longer_counts(agent):
    run = start_tank_run(agent)
    run.send_amendment(pin={"step": 2, "act": {}})
    assert run.send_amendment(release={"step": 2, "act": {}}).act == FILL


def test_action_that_has_begun_is_kept(agent):
    assert start_tank_run(agent).send_report(1, doing={"deliver": True}).act == FILL | {"deliver": "true"}


def test_amended_reward_changes_the_action(agent):
    assert start_tank_run(agent).send_amendment(set={"rewards.fuel": "-6 * fill"}).act == {}


@pytest.mark.parametrize(("change_penalty", "action"), [(0.4, {}), (2, FILL)])
def test_change_penalty_keeps_the_planned_action_against_a_small_gain(agent, change_penalty, action):
    run = start_tank_run(agent, change_penalty=change_penalty)
    assert run.send_amendment(set={"rewards.fuel": "-6 * fill"}).act == action


def test_limit_across_steps_is_obeyed(agent):
    text = TANK.replace("HORIZON", "4").replace("fill: {}", "fill: {max_times: 1}")
    assert_exact_value(RunDriver(agent, text, evaluations=2000).first_decision, -3 + 0.5 * 10)


def test_single_component_reaches_the_best_known_value_and_reports_its_gap(agent):
    mission = create_maintenance_mission(1, 1, downtime_cost=100)
    lookahead = RunDriver(agent, mission, evaluations=100).first_decision.lookahead
    assert (lookahead.method, lookahead.value_kind) == ("bounded", "lower_bound")
    assert lookahead.value == approx(-40.76, abs=0.005)
    assert lookahead.gap > 0


@pytest.mark.slow
def test_evaluation_limit_gives_repeatable_decisions(agent):
    mission = create_maintenance_mission(1, 2, downtime_cost=100)
    runs = [RunDriver(agent, mission, evaluations=300) for _ in range(2)]
    first, second = (dump_without_timings(run.send_report(1, done={})) for run in runs)
    assert first == second


@pytest.mark.slow
def test_inventory_orders_match_value_iteration(agent):
    action_values = compute_inventory_action_values(penalty=9, discount=0.95)
    run = RunDriver(agent, create_inventory_mission(1, penalty=9, discount=0.95), evaluations=100)
    decision = run.first_decision
    assert_exact_value(decision, action_values[INITIAL_STOCK].max())
    available = INITIAL_STOCK
    for step, demand in enumerate([3, 20, 0, 7], 1):
        order = int(decision.act.get("order", 0))
        assert order == action_values[available].argmax()
        decision = run.send_report(step, done=decision.act, observed={"demand": demand})
        available = max(available - demand, 0) + order


@pytest.mark.slow
@pytest.mark.parametrize(("lead_time", "penalty", "average_cost"), [(1, 39, 7.836), (2, 9, 6.094)])
def test_inventory_reaches_the_published_average_cost(agent, lead_time, penalty, average_cost):
    mission = create_inventory_mission(lead_time, penalty, discount=0.99999)
    lookahead = RunDriver(agent, mission, evaluations=100).first_decision.lookahead
    assert lookahead.method == "exact"
    assert -lookahead.value * 1e-5 == approx(average_cost, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lower", "upper"),
    [
        ("Tiger.pomdp", 19.371, 19.372),
        ("Tiger.pomdpx", 19.371, 19.372),
        ("1d.pomdp", 1.260, 1.261),
        ("cheese95.pomdp", 3.485, 3.486),
        ("shuttle95.pomdp", 32.889, 32.890),
        ("mini-hall2.pomdp", 2.714, 2.715),
    ],
)
def test_small_pomdp_file_reaches_the_published_value(agent, shared, name, lower, upper):
    lookahead = RunDriver(agent, load_mission(shared / "pomdp" / name), evaluations=5000).first_decision.lookahead
    assert lower - 0.0005 <= lookahead.value <= upper + 0.0005
    assert lookahead.gap < 0.001


@pytest.mark.slow
def test_two_out_of_four_system_is_near_the_best_known_value(agent, shared):
    mission = load_mission(shared / "missions/maintenance/imprl-2-of-4.json")
    lookahead = RunDriver(agent, mission, evaluations=10_000).first_decision.lookahead
    assert -1.02 * 138.59 < lookahead.value < -138.59 < lookahead.value + lookahead.gap
