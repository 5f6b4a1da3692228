"""Runs and policy files of missions that are solved on a factored model."""

import json

import numpy as np
import pytest
from pytest import approx

from small_missions import INITIAL_STOCK, compute_inventory_action_values, create_inventory_mission
from stratagem.agent import InvalidInput, Mission, Settings
from stratagem.agent.tabular import plan_evaluation
from stratagem.agent.tabular.planner import compute_initial_tabular_belief
from tests.support.factored_missions import compute_ring_action_values, create_ring_document, force_factored_model
from tests.support.runs import RunDriver
from tests.support.tabular_missions import compile_document, force_tabular_engine

ALL_UP = {"up0": True, "up1": True, "up2": True}


@pytest.fixture(params=["general", "tabular"])
def start_ring_run(request, agent, monkeypatch):
    """Returns a function that starts a run on a factored model, once on each engine."""
    force_factored_model(monkeypatch)
    if request.param == "tabular":
        force_tabular_engine(monkeypatch)
    return lambda *arguments: RunDriver(agent, create_ring_document(*arguments), evaluations=50)


def assert_exact_value(decision, expected):
    assert (decision.lookahead.method, decision.lookahead.value) == ("exact", approx(expected))


def test_first_decision_is_optimal(start_ring_run):
    decision = start_ring_run(6, 0.9).first_decision
    assert decision.act == {"repair0": "true"}
    assert_exact_value(decision, compute_ring_action_values(6, 0.9).max())


def test_pin_on_the_current_step_is_valued(start_ring_run):
    decision = start_ring_run(6, 0.9).send_amendment(pin={"step": 1, "act": {"repair2": True}})
    assert_exact_value(decision, compute_ring_action_values(6, 0.9)[3])


def test_pin_on_a_later_step_is_valued(start_ring_run):
    decision = start_ring_run(6, 0.9).send_amendment(pin={"step": 3, "act": {}})
    assert_exact_value(decision, compute_ring_action_values(6, 0.9, idle_step=3).max())


def test_explanation_gives_the_value_of_each_action(start_ring_run):
    run = start_ring_run(6, 0.9)
    means = [action.value for action in run.agent.explain_run(run.id).candidates]
    assert means == approx(sorted(compute_ring_action_values(6, 0.9), reverse=True))


@pytest.mark.slow
def test_another_planner_acts_until_the_continued_solution_is_useful(agent, monkeypatch):
    force_factored_model(monkeypatch, load_seconds=1e-6)
    monkeypatch.setattr("stratagem.agent.execution.planners.joint_action_decision.MICROSECONDS_PER_EVALUATION", 1e-3)
    run = RunDriver(agent, create_ring_document("ongoing", 0.9) | {"window": 30}, evaluations=1)
    decisions = [run.send_report(step, done={"repair0": True}, observed=ALL_UP) for step in range(1, 9)]
    assert [decision.lookahead.method == "bounded" for decision in decisions] == [False] * 7 + [True]


@pytest.fixture
def ring_policy(agent, monkeypatch):
    force_factored_model(monkeypatch)
    mission = Mission.parse(create_ring_document(6, 0.9))
    return mission, agent.solve(mission, Settings(evaluations=100))


def test_saved_policy_has_the_optimal_value(agent, ring_policy):
    mission, solution = ring_policy
    expected = compute_ring_action_values(6, 0.9).max()
    assert (solution.method, solution.value.mean) == ("factored-value-iteration", approx(expected))
    assert_exact_value(agent.start_run(mission, policy_file=solution.policy_file).decision, expected)


@pytest.mark.parametrize(("key", "value"), [("depth", 7), ("max_change", -1e9), ("error", -1)])
def test_corrupt_layer_is_rejected(agent, ring_policy, key, value):
    mission, solution = ring_policy
    document = json.loads(solution.policy_file)
    document["parameters"]["layers"][-1][key] = value
    with pytest.raises(InvalidInput, match=key):
        agent.start_run(mission, policy_file=json.dumps(document).encode())


def test_repeated_steps_of_a_plan_have_the_value_of_single_steps(monkeypatch):
    model = compile_document(create_ring_document(40, 0.95, double_pay_step=15))
    plan_matrix = model.actions.parse_plan([{"repair0": "true"}] * 25 + [{}] * 15, ())
    belief = compute_initial_tabular_belief(model)
    rewards = plan_evaluation.evaluate_tabular_plan(belief, model.objective, plan_matrix).reward_over_time.mean
    monkeypatch.setattr(plan_evaluation, "_cache", plan_evaluation.WeightedLruCache(1))
    monkeypatch.setattr(plan_evaluation, "_MIN_REPETITION_COUNT", 100)
    expected = plan_evaluation.evaluate_tabular_plan(belief, model.objective, plan_matrix).reward_over_time.mean
    assert rewards == approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("lead_time", "horizon", "discount"), [(3, 200, 1), (4, "ongoing", 0.9999)])
def test_inventory_orders_lose_under_half_a_percent_from_the_first_step(agent, lead_time, horizon, discount):
    action_values = compute_inventory_action_values(19, discount=1, lead_time=lead_time)
    run = RunDriver(agent, create_inventory_mission(lead_time, 19, discount, horizon), evaluations=100)
    decision = run.first_decision
    available, *arrivals = [INITIAL_STOCK] + [0] * (lead_time - 1)
    losses = []
    for step, demand in enumerate(np.random.default_rng(0).poisson(5, 15).tolist(), 1):
        order = int(decision.act.get("order", 0))
        losses.append(action_values[available, *arrivals].max() - action_values[available, *arrivals, order])
        decision = run.send_report(step, done=decision.act, observed={"demand": demand})
        arrivals.append(order)
        available = max(available - demand, 0) + arrivals.pop(0)
    assert np.mean(losses) < 0.005 * 8.363
