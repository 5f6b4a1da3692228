"""The decisions of the fitted value function are feasible, legal, repeatable, and nearly optimal."""

from threading import Event

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import LocalAgent, Mission, Settings, parse_mission
from stratagem.agent.execution.planners.value_function import ValueFunctionPlanner
from stratagem.agent.storage import MemoryStore
from stratagem.simulations import World
from tests.support import enumeration_oracle, legal_missions
from tests.support.expectimax_oracle import compute_first_action_values
from tests.support.lookahead_missions import RETRYING, SENSING, WAITING
from tests.support.ongoing_missions import build_machine_mission
from tests.support.policy_missions import HIDDEN_MACHINE, MACHINE, compute_machine_value
from tests.support.reference_lowering import CONSTRUCTS, generate_short_form_mission
from tests.support.runs import dump_without_timings
from tests.support.value_learning_setup import (
    build_guessing_mission,
    build_lock_mission,
    generate_additive_mission,
    start_value_function_run,
)

METHOD = "value-function"
REPAIR = {"repair": "true"}


def scale_machine_rewards(scale):
    return MACHINE | {"rewards": {name: f"{scale} * ({text})" for name, text in MACHINE["rewards"].items()}}


def iterate_decisions(run, mission, seed):
    """Follow the advice of `run` in a simulated world. Yield each final decision, with the world before its action."""
    world = World(Mission.parse(mission), np.random.default_rng(seed))
    decision = run.first_decision
    while world.step <= mission["horizon"]:
        if observed := world.observe_before_action():
            decision = run.send_report(world.step, observed=observed)
        yield decision, world
        decision = run.agent.observe(run.id, world.advance(decision.act))


@pytest.mark.parametrize("seed", [0, 1, *range(6, 18)])
def test_value_and_action_are_near_the_optimum(seed):
    mission = generate_additive_mission(seed)
    decision = start_value_function_run(mission, evaluations=600).first_decision
    values = {frozenset(action): value for action, value in compute_first_action_values(mission).items()}
    optimum = max(values.values())
    assert values[frozenset(decision.act.items())] >= optimum - 0.05
    assert optimum - 0.1 <= decision.lookahead.value <= optimum + 4 * decision.lookahead.stderr + 1e-3


@pytest.mark.parametrize(
    ("mission", "expected_act", "expected_value"),
    [
        (SENSING.replace("COST", "0.1"), {"look": "true"}, 0.8),
        (SENSING.replace("COST", "0.6"), {}, 0.5),
        (RETRYING, {"attempt": "true"}, 0.6125),
    ],
    ids=["cheap sensing", "expensive sensing", "retrying"],
)
def test_decision_accounts_for_later_observations(mission, expected_act, expected_value):
    decision = start_value_function_run(mission, evaluations=1000).first_decision
    assert decision.act == expected_act
    assert decision.lookahead.value == approx(expected_value, abs=0.04)


@pytest.mark.parametrize(("calm", "expected"), [("true", {"sail": "true"}), ("false", {})])
def test_action_depends_on_the_early_observation(calm, expected):
    assert start_value_function_run(WAITING).send_report(1, observed={"calm": calm}).act == expected


def test_soft_evidence_counts_as_uncertain():
    run = start_value_function_run(build_guessing_mission({"initial": 0.5, "rules": [{"keep": True}]}, 2))
    decision = run.send_report(1, likelihoods={"signal": {"true": 0.8, "false": 0.2}}, done={})
    assert decision.act == {"guess": "true"}
    assert decision.lookahead.value == approx(0.8, abs=0.04)


def test_presence_of_a_report_is_not_evidence_about_its_condition():
    signal = {"initial": 0.3, "seen": "never", "rules": [{"keep": True}]}
    mission = build_guessing_mission(signal, 3, echo={"value": "bernoulli(0.5)", "seen": {"when": {"signal": True}}})
    assert start_value_function_run(mission).first_decision.lookahead.value == approx(0.7, abs=0.05)


def test_goal_on_an_action_is_pursued():
    mission = MACHINE | {"actions": {"repair": {}, "wave": {}}, "goals": [{"node": "wave", "at": "1..4"}]}
    decision = start_value_function_run(mission, evaluations=600).first_decision
    assert decision.lookahead.value == approx(compute_machine_value(4) + 4, abs=0.3)


@pytest.mark.slow
def test_reward_after_a_long_chain_of_actions_is_found():
    decision = start_value_function_run(build_lock_mission(12), evaluations=8000).first_decision
    assert decision.lookahead.value == approx(5)


@pytest.mark.parametrize("scale", [1e-10, 1e10])
def test_value_scales_with_the_rewards(scale):
    lookahead = start_value_function_run(scale_machine_rewards(scale), evaluations=600).first_decision.lookahead
    assert lookahead.value / scale == approx(compute_machine_value(4), abs=0.3)


def test_rewards_beyond_single_precision_are_left_to_another_method():
    assert start_value_function_run(scale_machine_rewards(1e-25)).first_decision.lookahead is None


def test_discounted_value_matches_backward_induction():
    lookahead = start_value_function_run(MACHINE | {"discount": 0.5}, evaluations=600).first_decision.lookahead
    assert lookahead.value == approx(compute_machine_value(4, 0.5), abs=0.15)


def test_ongoing_run_repairs_after_alarms():
    run = start_value_function_run(build_machine_mission(window=6))
    for step in range(1, 9):
        decision = run.send_report(step, observed={"alarm": "true"}, done={})
    assert decision.lookahead.method == METHOD
    assert decision.act == REPAIR


@pytest.mark.parametrize("seed", range(30))
def test_every_plan_is_feasible(seed):
    mission = generate_additive_mission(seed)
    feasible_plans = list(enumeration_oracle.iterate_feasible_plans(mission))
    executed = []
    for decision, _ in iterate_decisions(start_value_function_run(mission), mission, seed):
        assert [*executed, *decision.plan.steps[len(executed) - mission["horizon"] :]] in feasible_plans
        executed.append(decision.act)


@pytest.mark.parametrize("seed", [0, *range(6, 24)])
def test_advice_keeps_durations_stocks_and_precedence(seed):
    mission = generate_short_form_mission(seed, CONSTRUCTS) | {"horizon": 5, "objective": "sum", "criterion": "mean"}
    mission.pop("constraints", None)
    first_action, second_action = list(mission["actions"])[:2]
    mission["actions"][second_action]["after"] = [first_action]
    for decision, world in iterate_decisions(start_value_function_run(mission), mission, seed):
        assert decision.violated == []
        assert all(state in world.list_legal_actions()[name] for name, state in decision.act.items())


@pytest.mark.parametrize("seed", [0, 1, *range(6, 24)])
def test_advice_is_legal(seed):
    mission = legal_missions.generate_legal_mission(seed)
    oracle = legal_missions.LegalityOracle(mission)
    x = mission["effects"]["x"]["initial"]
    action = legal_missions.IDLE
    for decision, world in iterate_decisions(start_value_function_run(mission), mission, seed):
        situation = oracle.make_situation(world.step, int(world.observe_before_action()["w"] == "true"), x, action)
        action = legal_missions.parse_act(decision.act)
        assert oracle.is_feasible(world.step, action)
        assert oracle.execute_command(situation, action) == action
        x, _ = oracle.apply_action(situation, action)


def test_value_accounts_for_a_pin_that_exhausts_the_budget():
    run = start_value_function_run(MACHINE | {"budget": 1, "actions": {"repair": {"cost": 1}}})
    decision = run.send_amendment(pin={"step": 4, "act": REPAIR})
    assert decision.plan.steps == [{}, {}, {}, REPAIR]
    assert decision.lookahead.value == approx(3 * (0.7 + 0.7**2 + 0.7**3) + 1, abs=0.3)


def test_required_predecessor_finishes_before_a_pinned_start():
    mission = {
        "horizon": 4,
        "actions": {"mode": {"at": 1, "duration": {"fast": 1, "slow": 3}}, "ship": {"after": ["mode"]}},
        "events": {"demand": {"p": 0.5}},
        "effects": {"mode": {"states": ["fast", "slow"], "rules": [{"keep": True}]}},
        "rewards": {"quality": "3 * (mode == 'slow')", "sales": "ship * demand"},
    }
    decision = start_value_function_run(mission).send_amendment(pin={"step": 2, "act": {"ship": "true"}})
    assert decision.act == {"mode": "fast"}


def test_idle_steps_after_the_last_reward_do_not_change_the_value():
    def compute_value(horizon):
        goals = [{"node": "broken", "is": False, "at": "1..4"}]
        mission = {"horizon": horizon, "objective": "sum", "cost_weight": 1, "goals": goals}
        mission |= {"actions": {"repair": {"cost": 0.6}}, "effects": MACHINE["effects"]}
        return start_value_function_run(mission, evaluations=600).first_decision.lookahead.value

    assert compute_value(12) == approx(compute_value(4))


def test_forbidden_action_is_not_advised():
    run = start_value_function_run(MACHINE)
    assert run.send_report(1, observed={"broken": "true"}, done={}).act == REPAIR
    assert run.send_amendment(forbid={"step": 2, "act": REPAIR}).act == {}


@pytest.mark.parametrize(("change_penalty", "expected"), [(0, REPAIR), (50, {})])
def test_plan_changes_only_for_a_gain_above_the_change_penalty(change_penalty, expected):
    rules = [*MACHINE["effects"]["broken"]["rules"][:2], {"p": 0.05}]
    run = start_value_function_run(MACHINE | {"effects": {"broken": {"rules": rules}}}, change_penalty=change_penalty)
    assert run.send_report(1, observed={"broken": "true"}, done={}).act == expected


def test_evaluation_limit_makes_decisions_independent_of_core_count():
    def decide_second_step(core_count):
        run = start_value_function_run(HIDDEN_MACHINE, cores=core_count)
        return dump_without_timings(run.send_report(1, observed={"broken": "true"}, done={}))

    assert decide_second_step(1) == decide_second_step(2)


@pytest.mark.parametrize("seconds", [1e-4, pytest.param(0.3, marks=pytest.mark.slow)])
def test_time_limit_with_two_threads_gives_a_feasible_plan(seconds):
    mission = MACHINE | {"actions": {"repair": {"max_times": 1}}}
    decision = start_value_function_run(mission, evaluations=None, seconds=seconds, cores=2).first_decision
    assert decision.lookahead.method == METHOD
    assert decision.plan.steps.count(REPAIR) <= 1


def test_stopped_budget_gives_an_action_without_a_value():
    class StoppedPlanner(ValueFunctionPlanner):
        def select_action(self, planner_input, budget, warm_start):
            stop_event = Event()
            stop_event.set()
            return super().select_action(planner_input, budget.create_stage_budget(1, 256, stop_event), warm_start)

    lookahead = start_value_function_run(MACHINE, LocalAgent(planner=StoppedPlanner())).first_decision.lookahead
    assert (lookahead.method, lookahead.value) == (METHOD, None)


def test_takeover_without_a_warm_start_decides_correctly():
    store = MemoryStore()

    def create_agent():
        return LocalAgent(store, planner=ValueFunctionPlanner())

    run = start_value_function_run(MACHINE, create_agent())
    run.agent = create_agent()
    assert run.send_report(1, observed={"broken": "true"}, done={}).act == REPAIR


def test_explanation_has_the_value_of_each_action():
    run = start_value_function_run(parse_mission(SENSING.replace("COST", "0.1")), evaluations=1000)
    explanation = run.agent.explain_run(run.id, Settings(evaluations=1000))
    assert explanation.method == METHOD
    assert [(item.act, item.value) for item in explanation.candidates] == [
        ({"look": "true"}, approx(0.8, abs=0.04)),
        ({}, approx(0.5, abs=0.04)),
    ]
