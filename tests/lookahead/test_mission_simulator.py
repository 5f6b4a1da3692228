"""`MissionSimulator` implements the `Simulator` protocol, and agrees with the enumeration oracle."""

import random

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Mission, parse_mission
from stratagem.agent.lookahead.mission_simulator import MissionSimulator
from stratagem.agent.model.lowering.compiler import compile_mission
from tests.support import enumeration_oracle
from tests.support.lookahead_missions import WAITING, generate_observable_mission

BATCH_SIZE = 200


def simulate_plan(simulator, plan_matrix, state_count, rng):
    """Return the transition of each step for a batch of episodes that all follow `plan_matrix`."""
    states = simulator.sample_initial_states(state_count, rng)
    transitions = []
    for choices in plan_matrix[1:]:
        transitions.append(simulator.sample_transition(states, np.tile(choices, (state_count, 1)), rng))
        states = transitions[-1].states
    return transitions


class RandomEpisodes:
    """A batch of episodes of a random mission under a random feasible plan."""

    def __init__(self, seed):
        self.mission = generate_observable_mission(seed)
        self.feasible_plans = list(enumeration_oracle.iterate_feasible_plans(self.mission))
        self.steps = random.Random(seed).choice(self.feasible_plans)
        self.model = compile_mission(Mission.parse(self.mission))
        self.plan_matrix = self.model.actions.parse_plan(self.steps, ())
        self.simulator = MissionSimulator(self.model)
        self.transitions = simulate_plan(self.simulator, self.plan_matrix, BATCH_SIZE, np.random.default_rng(seed))
        self.returns = sum(transition.rewards for transition in self.transitions)


@pytest.fixture(
    scope="module", params=[*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))]
)
def episodes(request):
    return RandomEpisodes(request.param)


@pytest.fixture(scope="module")
def waiting_model():
    return compile_mission(parse_mission(WAITING))


def test_mean_return_matches_enumeration(episodes):
    mission = episodes.mission
    goals = enumeration_oracle.list_predicates(mission, "goals")
    posterior = enumeration_oracle.ExactPosterior(mission, episodes.steps, goals)
    expected, _ = posterior.compute_payoff_moments(enumeration_oracle.make_payoff_function(mission, episodes.steps))
    assert episodes.returns.mean() == approx(expected, abs=4 * episodes.returns.std() / BATCH_SIZE**0.5 + 0.02)


def test_rewards_sum_to_return(episodes):
    final_states = episodes.transitions[-1].states
    assert episodes.returns == approx([episodes.simulator.compute_return(state) for state in final_states])


def test_episodes_terminate_at_horizon(episodes):
    *earlier_transitions, last_transition = episodes.transitions
    assert not any(transition.is_terminated.any() for transition in earlier_transitions)
    assert last_transition.is_terminated.all()


def test_legal_choices_are_those_of_feasible_continuations(episodes):
    plan_matrices = np.array([episodes.model.actions.parse_plan(steps, ()) for steps in episodes.feasible_plans])
    states = [
        *episodes.simulator.sample_initial_states(1, np.random.default_rng(0)),
        *(transition.states[0] for transition in episodes.transitions),
    ]
    for step, is_legal in enumerate(episodes.simulator.get_legal_actions(states), 1):
        expected = np.zeros_like(is_legal)
        has_same_prefix = (plan_matrices[:, :step] == episodes.plan_matrix[:step]).all(axis=(1, 2))
        for choices in plan_matrices[has_same_prefix, step : step + 1].reshape(-1, len(is_legal)):
            expected[np.arange(len(choices)), choices] = True
        assert is_legal.tolist() == expected.tolist()


def test_transitions_from_one_state_are_independent(waiting_model):
    simulator = MissionSimulator(waiting_model)
    rng = np.random.default_rng(0)
    (state,) = simulator.sample_initial_states(1, rng)
    transition = simulator.sample_transition([state] * BATCH_SIZE, np.zeros((BATCH_SIZE, 1), int), rng)
    is_calm = [observation.before_next_action == {"calm": "true"} for observation in transition.observations]
    assert np.mean(is_calm) == approx(0.6, abs=0.12)


def test_transition_leaves_its_input_unchanged(waiting_model):
    simulator = MissionSimulator(waiting_model)
    rng = np.random.default_rng(0)
    (state,) = simulator.sample_initial_states(1, rng)
    node_states = state.node_states.copy()
    simulator.sample_transition([state], np.ones((1, 1), int), rng)
    assert (state.node_states == node_states).all()
    assert not state.executed_actions.any()


def test_common_noise_determines_outcomes(waiting_model):
    noise = np.random.default_rng(0).random((waiting_model.horizon + 1) * waiting_model.node_count)
    simulator = MissionSimulator(waiting_model, noise)
    transitions = simulate_plan(simulator, waiting_model.actions.make_idle_plan(), 20, np.random.default_rng(1))
    for transition in transitions:
        assert all(observation == transition.observations[0] for observation in transition.observations)


def test_started_schedule_may_end_as_a_more_expensive_one():
    mission = parse_mission("""
        horizon: 2
        actions: {patrol: {schedules: {long: {at: 1..2, cost: 1}, short: {at: 1, cost: 3}}}}
        goals: [{node: patrol}]
    """)
    simulator = MissionSimulator(compile_mission(mission))
    rng = np.random.default_rng(0)
    transition = simulator.sample_transition(simulator.sample_initial_states(1, rng), np.ones((1, 1), int), rng)
    assert simulator.get_legal_actions(transition.states).tolist() == [[[True, True]]]
