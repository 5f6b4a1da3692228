"""Factored models and their value iteration, against enumeration and full matrices."""

from functools import cache

import numpy as np
import pytest
from pytest import approx

from small_missions import create_inventory_mission
from stratagem.agent.errors import Cancelled
from stratagem.agent.execution.planners.factored_policy import (
    evaluate_actions,
    find_legal_actions,
    locate_factored_belief,
)
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.agent.tabular.factored import backup, lookahead, value_iteration
from stratagem.agent.tabular.factored.model import build_factored_model
from stratagem.agent.tabular.factored.value_iteration import FactoredSolution
from stratagem.agent.tabular.limits import DEFAULT_MAX_WORK, NotTabularError, WorkMeter
from stratagem.agent.tabular.planner import compute_initial_tabular_belief
from tests.support import legal_missions
from tests.support.factored_missions import compute_ring_action_values, create_ring_document
from tests.support.tabular_missions import compile_document


def create_solution(model):
    return FactoredSolution.create_initial(build_factored_model(model, WorkMeter(DEFAULT_MAX_WORK)))


def complete_solution(solution, step=2):
    return solution.run_backups(step, ComputeBudget(max_evaluations=1e9))


def evaluate_first_actions(model, solution):
    belief = locate_factored_belief(compute_initial_tabular_belief(model), solution.model)
    is_legal = find_legal_actions(solution.model, belief)
    return evaluate_actions(solution.model, belief, solution.get_bounds(2), np.where(is_legal, 0.0, -np.inf))


def compute_initial_value(model, solution):
    """Return the optimal value, where the nodes with `seen: before` are observed."""
    belief = locate_factored_belief(compute_initial_tabular_belief(model), solution.model)
    bounds = complete_solution(solution, step=1).get_bounds(1)
    return belief.probabilities @ bounds.layer.values[belief.states] + bounds.offset + belief.state_reward


def compute_expectimax_value(document):
    oracle = legal_missions.LegalityOracle(document)

    @cache
    def compute_value(step, x, previous_action):
        if step > legal_missions.HORIZON:
            return 0.0
        value = 0.0
        for w, probability in enumerate([1 - legal_missions.EVENT_PROBABILITY, legal_missions.EVENT_PROBABILITY]):
            situation = oracle.make_situation(step, w, x, dict(previous_action))
            commands = (command for command in legal_missions.JOINT_ACTIONS if oracle.is_feasible(step, command))
            action_values = []
            for executed in (oracle.execute_command(situation, command) for command in commands):
                next_x, reward = oracle.apply_action(situation, executed)
                action_values.append(reward + compute_value(step + 1, next_x, tuple(executed.items())))
            value += probability * max(action_values)
        return value

    return compute_value(1, document["effects"]["x"]["initial"], tuple(legal_missions.IDLE.items()))


@pytest.mark.parametrize("seed", [*range(3), *range(12, 40)])
def test_value_with_early_events_and_legal_conditions_matches_expectimax(seed):
    document = legal_missions.generate_legal_mission(seed)
    model = compile_document(document)
    assert compute_initial_value(model, create_solution(model)) == approx(compute_expectimax_value(document))


@pytest.mark.parametrize(
    ("replaced", "method"),
    [("AfterstateExpectation", backup.VariableElimination), ("VariableElimination", backup.AfterstateExpectation)],
)
def test_each_expectation_method_matches_full_matrices(monkeypatch, replaced, method):
    monkeypatch.setattr(backup, replaced, method)
    model = compile_document(create_ring_document(6, 0.9))
    values = evaluate_first_actions(model, complete_solution(create_solution(model)))
    assert values.lower == approx(compute_ring_action_values(6, 0.9))


@pytest.mark.parametrize("elements_per_outcome", [1e-3, 1e3])
def test_each_lookahead_method_matches_full_matrices(monkeypatch, elements_per_outcome):
    monkeypatch.setattr(lookahead, "_ELEMENTS_PER_OUTCOME", elements_per_outcome)
    model = compile_document(create_ring_document(6, 0.9))
    values = evaluate_first_actions(model, complete_solution(create_solution(model)))
    assert values.lower == approx(compute_ring_action_values(6, 0.9))


@pytest.mark.parametrize(("horizon", "discount"), [(50, 1.0), (50, 0.9), ("ongoing", 0.9)])
def test_bounds_after_each_backup_contain_the_optimum(horizon, discount):
    model = compile_document(create_ring_document(horizon, discount))
    expected = compute_ring_action_values(400 if horizon == "ongoing" else horizon, discount)
    for solution in list(create_solution(model).iterate_backups(2, ComputeBudget(max_evaluations=1e9)))[1:]:
        values = evaluate_first_actions(model, solution)
        assert (values.lower - 1e-9 <= expected).all()
        assert (expected <= values.upper + 1e-9).all()
    assert values.is_exact


def test_converged_values_skip_to_the_next_different_step():
    model = compile_document(create_ring_document(300, double_pay_step=3))
    solution = complete_solution(create_solution(model))
    assert len(solution.layers) < 100
    assert evaluate_first_actions(model, solution).lower == approx(compute_ring_action_values(300, double_pay_step=3))


def test_dropped_layers_are_computed_again(monkeypatch):
    model = compile_document(create_ring_document(12))
    solution = create_solution(model)
    expected = complete_solution(solution).get_bounds(5).layer.values
    monkeypatch.setattr(value_iteration, "MAX_LAYER_BYTES", 3 * solution.layer_byte_count)
    solution = complete_solution(solution)
    assert len(solution.layers) == 3
    assert complete_solution(solution, step=5).get_bounds(5).layer.values == approx(expected)


def test_stock_and_its_next_delivery_become_one_variable():
    assert create_solution(compile_mission(create_inventory_mission(2, 9, 0.9))).model.shape == (61, 16)


@pytest.mark.parametrize("horizon", [5, "ongoing"])
def test_cost_of_the_previous_stock_keeps_the_merging_and_the_values(horizon):
    effects = {
        "ordered": {"range": "0..2", "value": "order"},
        "stock": {"range": "0..4", "initial": 3, "value": "clip(prev.stock + prev.ordered - demand, 0, 4)"},
    }
    model = compile_document(
        {
            "horizon": horizon,
            "discount": 0.8,
            "actions": {"order": {"range": "0..2"}},
            "events": {"demand": {"range": "0..2", "value": "uniform_int(0, 2)"}},
            "effects": effects,
            "rewards": {"holding": "-prev.stock", "sales": "5 * min(demand, prev.stock + prev.ordered)"},
        }
    )
    stocks, ordered, orders, demands = np.indices((5, 3, 3, 3))
    next_stocks = (stocks + ordered - demands).clip(0, 4)
    values = np.zeros((5, 3))
    for _ in range(150 if horizon == "ongoing" else horizon):
        returns = 5 * np.minimum(demands, stocks + ordered) - stocks + 0.8 * values[next_stocks, orders]
        values = returns.mean(axis=3).max(axis=2)
    solution = complete_solution(create_solution(model))
    assert solution.model.shape == (7,)
    assert evaluate_first_actions(model, solution).best_lower == approx(values[3, 0])


def test_one_hot_position_becomes_one_variable():
    effects = {f"at{index}": {"value": f"prev.at{(index - 1) % 5} if move else prev.at{index}"} for index in range(5)}
    effects["at0"]["initial"] = True
    document = {"horizon": 4, "actions": {"move": {}}, "effects": effects, "rewards": {"home": "at2"}}
    assert create_solution(compile_document(document)).model.shape == (5,)


def test_variables_with_a_common_cause_stay_correlated():
    effects = {name: {"value": f"prev.{name} != (shock and not shield)"} for name in "xy"}
    document = {"horizon": 3, "actions": {"shield": {}}, "events": {"shock": {"p": 0.5}}, "effects": effects}
    model = compile_document(document | {"rewards": {"agreement": "prev.x == prev.y", "cost": "-0.1 * shield"}})
    assert compute_initial_value(model, create_solution(model)) == approx(3)


def test_hidden_state_is_refused():
    document = create_ring_document(3)
    document["effects"]["up0"]["seen"] = "never"
    with pytest.raises(NotTabularError, match="always known"):
        create_solution(compile_document(document))


def test_cancellation_interrupts_the_backups():
    solution = create_solution(compile_document(create_ring_document(6, 0.9)))
    token = CancellationToken()
    token.cancel()
    with pytest.raises(Cancelled):
        token.run(lambda: solution.run_backups_until_useful(2))
