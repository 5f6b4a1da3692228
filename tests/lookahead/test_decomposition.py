"""The parts of the Lagrangian decomposition: the partition, the filter, the knapsack heuristic and the bounds."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from pytest import approx

from maintenance_fleets import (
    CONFUSION,
    DETERIORATION,
    FAILED,
    NO_READING,
    SYSTEMS,
    TUNED_RULES,
    Commands,
    System,
    build_mission,
    build_mission_data,
    evaluate_rule,
    sample_noise,
    simulate_costs,
)
from spellings import SPELLINGS
from stratagem.agent import Mission, Settings
from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.decomposition.classes import decompose_mission
from stratagem.agent.lookahead.decomposition.filtering import Beliefs, filter_history
from stratagem.agent.lookahead.decomposition.joint_policy import JointPolicy
from stratagem.agent.lookahead.decomposition.knapsack import select_options
from stratagem.agent.lookahead.decomposition.solver import build_initial_problem, prepare_decomposed_solution
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.policy.interface import SolveTask
from stratagem.agent.policy.methods.decomposition import DecompositionPolicy
from stratagem.agent.runtime.budget import ComputeBudget
from tests.support.fleet_missions import generate_fleet, generate_fleet_data

SMALL_FLEET = System(3, 100, crew_count=2, hides_failures=True)


class MatrixFilterPolicy:
    """The decomposition's policy for a batch of the independent simulator, with beliefs by matrix computation."""

    def __init__(self, system, episode_count):
        model = compile_mission(build_mission(system))
        solution = prepare_decomposed_solution(model)
        problem, beliefs = build_initial_problem(model)
        (component_class,) = problem.decomposition.classes
        self.forecast = solution.initial_value
        self._system = system
        self._flat = component_class.flat
        self._policy = JointPolicy(problem, solution.relaxation)
        self._episodes = self._policy.start_episodes(beliefs, episode_count)
        self._predictions = np.tile(np.eye(4)[0], (episode_count, system.component_count, 1))

    def __call__(self, step, observations):
        readings = observations.readings
        beliefs = self._predictions * np.where(readings[..., None] == NO_READING, 1, CONFUSION.T[readings])
        if not self._system.hides_failures:
            beliefs *= observations.alarms[..., None] == (np.arange(4) == FAILED)
        beliefs /= beliefs.sum(axis=2, keepdims=True)
        rows = np.ascontiguousarray(beliefs.reshape(-1, 4)[:, self._flat.states[:, 0]])
        episodes = self._episodes._replace(step=step, beliefs=[Beliefs(rows, np.zeros(len(rows), np.int64))])
        actions = self._policy.select_actions(episodes, self._policy.evaluate_actions(episodes).scores)
        commands = Commands(*np.moveaxis(self._flat.actions[actions] == 1, 2, 0))
        self._predictions = np.where(commands.repairs[..., None], np.eye(4)[0], beliefs @ DETERIORATION)
        return commands


def count_class_members(data):
    decomposition = decompose_mission(compile_mission(Mission.parse(data)))
    return decomposition and sorted(len(entry.nodes) for entry in decomposition.classes)


def solve_by_decomposition(mission):
    task = SolveTask(compile_mission(mission), Settings(), np.random.default_rng(0), lambda *_: None)
    return DecompositionPolicy.optimize_policy(task, None, ComputeBudget(max_evaluations=300))


def compute_optimum(agent, mission):
    solution = agent.solve(mission, Settings(evaluations=3000))
    assert solution.upper_bound == approx(solution.value.mean)
    return solution.value.mean


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_equal_components_form_one_class_in_any_spelling(spelling):
    assert count_class_members(SPELLINGS[spelling].rewrite(build_mission_data(SMALL_FLEET) | {"horizon": 3})) == [3]


def test_observed_weather_is_a_class_of_its_own():
    assert count_class_members(generate_fleet_data(1, 5, 3)) == [1, 2, 3]


@pytest.mark.parametrize(
    "changes",
    [
        {"events": {"rain": {"p": 0.4, "seen": "never"}}},
        {"events": {"rain": {"p": {"beta": [2, 3]}}}},
        {"rewards": {"bonus": "5 * all([running_<machine>])"}},
        {"legal": ["sum([inspect_<machine>]) <= 1"]},
        {"terminal": "rain"},
        {"constraints": [{"node": "running_m0", "min": 0.1}]},
    ],
    ids=["hidden cause", "prior", "joint reward", "joint condition", "terminal", "chance constraint"],
)
def test_other_couplings_are_declined(changes):
    assert count_class_members(generate_fleet_data(0, 3, 3) | changes) is None


def test_sensor_of_several_hidden_components_joins_them():
    data = generate_fleet_data(0, 3, 3)
    data["effects"]["noise"] = {"value": "any([worn_<machine>])"}
    assert count_class_members(data) is None


def test_summary_of_observed_nodes_joins_no_components():
    data = generate_fleet_data(0, 3, 3)
    data["effects"]["idle"] = {"value": "not any([running_<machine>])"}
    assert count_class_members(data) == [1, 1, 2]


def test_large_duality_gap_is_declined():
    """The relaxation buys one and a half of the two items."""
    data = {
        "horizon": 2,
        "budget": 3,
        "sets": {"item": "1..2"},
        "actions": {"buy_<item>": {"cost": 2, "at": 1}},
        "rewards": {"use": "sum([buy_<item>])"},
    }
    assert prepare_decomposed_solution(compile_mission(Mission.parse(data))) is None


@pytest.mark.parametrize("seed", range(20))
def test_filter_agrees_with_matrix_computation(seed):
    rng = np.random.default_rng(seed)
    model = compile_mission(build_mission(SMALL_FLEET))
    decomposition = decompose_mission(model)
    history = History.create_initial(model)
    expected = np.eye(4)[[0, 0, 0]]
    states = ()
    for step in range(1, 6):
        expected = expected @ DETERIORATION
        likelihoods = dict(history.likelihoods)
        for index, event in enumerate(rng.choice(["repair", "inspect", "lose report", "likelihood", "none"], 3)):
            name = f"damage_{index + 1}"
            if event in ("repair", "inspect", "lose report"):
                verb = "repair" if event == "repair" else "inspect"
                history.executed_actions[step, model.actions.index_by_name[f"{verb}_{index + 1}"]] = 1
            if event == "repair":
                expected[index] = np.eye(4)[0]
            elif event == "inspect":
                history.observations[step, model.observation_nodes[name]] = reading = rng.integers(3)
                expected[index] *= CONFUSION[:, reading]
            elif event == "likelihood":
                likelihoods[model.get_variable(step, model.chance_nodes[name])] = weights = tuple(rng.random(4))
                expected[index] *= weights
        history = replace(history, last_completed_step=step, likelihoods=likelihoods)
        states = filter_history(decomposition, history, states)
    damage = decomposition.classes[0].flat.states[:, 0]
    assert states[-1].beliefs[0].probabilities == approx((expected / expected.sum(axis=1, keepdims=True))[:, damage])


@pytest.mark.parametrize("seed", range(20))
def test_knapsack_is_optimal_for_unit_demands(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(5, 3))
    usage = np.tile([[0.0], [1.0], [1.0]], (5, 1, 1))
    capacity = rng.integers(5)
    feasible = [options for options in product(range(3), repeat=5) if np.count_nonzero(options) <= capacity]
    expected = max(feasible, key=lambda options: values[range(5), options].sum())
    assert tuple(select_options(values[None], usage, np.full((1, 1), float(capacity)))[0]) == expected


@pytest.mark.parametrize("seed", range(20))
def test_knapsack_keeps_every_capacity(seed):
    rng = np.random.default_rng(seed)
    usage = rng.integers(4, size=(8, 4, 3)) * (np.arange(4) > 0)[:, None] * 1.0
    capacity = rng.integers(8, size=(6, 3)) * 1.0
    options = select_options(rng.normal(size=(6, 8, 4)), usage, capacity)
    assert (usage[range(8), options].sum(axis=1) <= capacity).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_independent_components_reach_the_optimum(agent, seed):
    data = generate_fleet_data(seed, 2, 3, is_coupled=False) | {"rewards": {}}
    machines = data["sets"]["machine"].items()
    expected = sum(
        compute_optimum(agent, Mission.parse(data | {"sets": {"machine": dict([entry])}})) for entry in machines
    )
    result = solve_by_decomposition(Mission.parse(data))
    assert result.mean == approx(expected, abs=4 * result.stderr + 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_optimum_lies_between_value_and_upper_bound(agent, monkeypatch, seed):
    monkeypatch.setattr("stratagem.agent.lookahead.decomposition.solver._MAX_RELATIVE_GAP", 1e9)
    mission = generate_fleet(seed, 2, 3)
    result = solve_by_decomposition(mission)
    assert result.mean - 4 * result.stderr - 1e-6 <= compute_optimum(agent, mission) <= result.upper_bound + 1e-6


@pytest.fixture(scope="module")
def simulated_fleet():
    """The policy for a fleet with hidden failures and 15 crews, its costs [episode], and those of the tuned rule."""
    system = SYSTEMS["moderate-hidden"]
    noise = sample_noise(system, 200, seed=0)
    policy = MatrixFilterPolicy(system, 200)
    return (
        policy,
        simulate_costs(system, policy, noise),
        evaluate_rule(system, TUNED_RULES["moderate-hidden"][-1], noise),
    )


@pytest.mark.slow
def test_forecast_agrees_with_an_independent_simulator(simulated_fleet):
    policy, costs, _ = simulated_fleet
    assert -policy.forecast.mean == approx(costs.mean(), abs=4 * costs.std() / len(costs) ** 0.5)


@pytest.mark.slow
def test_fleet_costs_clearly_less_than_under_the_tuned_rule(simulated_fleet):
    _, costs, rule_costs = simulated_fleet
    assert costs.mean() < 0.92 * rule_costs.mean()
