"""The kernel that simulates one batch of episodes under the greedy policy, and records them for training."""

from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.value_learning.exploring_starts import StateArchive, archive_states, restore_states
from stratagem.agent.lookahead.value_learning.greedy_policy import (
    DecisionPoint,
    PolicyMemory,
    reset_policy,
    select_actions,
)
from stratagem.agent.lookahead.value_learning.limits import ActionLimits, reset_limits
from stratagem.agent.lookahead.value_learning.network import ValueNetwork
from stratagem.agent.lookahead.value_learning.scenarios import InitialStates, Scenarios
from stratagem.agent.lookahead.value_learning.tables import Circuit
from stratagem.agent.lookahead.value_learning.transitions import (
    begin_step,
    derive_seed,
    finish_step,
    predict_afterstate,
    reset_scenarios,
    sum_rewards,
)
from stratagem.agent.lookahead.value_learning.vectors import (
    LANE_COUNT,
    Singles,
    allocate_rows,
    find_greater,
    load_row,
    sample_uniform,
    store_row,
)
from stratagem.agent.runtime.arrays import Ints, Words
from stratagem.agent.runtime.jit import kernel

_EXPLORATION_STREAM = 0  # The transitions use the streams of the steps, from 1.


class Episodes(NamedTuple):
    """The record of a batch. Its arrays are [step, lane], unless they say otherwise, and all rewards are undiscounted.

    Attributes:
        inputs: [step, feature, lane] the network's inputs for the afterstate.
        values: Its value.
        expected_rewards: The reward for training (see `Circuit.true_reward_weight`), less the cost.
        rewards: The true reward, less the cost.
        regrets: What exploration lost against the greedy action, by the network's estimate.
        taken: [step, candidate] the lanes that took the candidate.
    """

    inputs: Singles
    values: Singles
    expected_rewards: Singles
    rewards: Singles
    regrets: Singles
    taken: Words


def create_episodes(circuit: Circuit) -> Episodes:
    """Return the memory for one batch."""
    step_count = len(circuit.program_by_step)
    return Episodes(
        inputs=allocate_rows(step_count, circuit.feature_count),
        values=allocate_rows(step_count),
        expected_rewards=allocate_rows(step_count),
        rewards=allocate_rows(step_count),
        regrets=allocate_rows(step_count),
        taken=np.zeros((step_count, len(circuit.candidate_plane)), np.uint64),
    )


class Simulation(NamedTuple):
    """What one thread needs to simulate from one belief.

    Attributes:
        circuit: The circuit.
        initial: The rows at the start of the current step.
        scenarios: The rows of the batch.
        limits: The limits on actions.
        memory: The policy's state.
        episodes: Receives the record of the batch.
        discount: The discount factor.
    """

    circuit: Circuit
    initial: InitialStates
    scenarios: Scenarios
    limits: ActionLimits
    memory: PolicyMemory
    episodes: Episodes
    discount: float


class Exploration(NamedTuple):
    """The exploration of one batch.

    Attributes:
        rates: [lane] the probability that a step's first candidate is random.
        archive: Receives reached states. It may have no entries.
        start_entries: The entries of `archive` that the first streams start from.
    """

    rates: Singles
    archive: StateArchive
    start_entries: Ints


@kernel
def simulate_episodes(
    simulation: Simulation,
    network: ValueNetwork,
    root_action: Words,
    exploration: Exploration,
    last_step: int,
    seed: np.uint64,
) -> None:
    """Simulate a batch from the current step to `last_step`.

    Args:
        simulation: The batch. Its `episodes` receive the result.
        network: The value function.
        root_action: [candidate] the lanes that take the candidate at the current step; empty to let the policy choose.
        exploration: How the lanes depart from the current state and from the greedy policy.
        last_step: The last step to simulate.
        seed: The seed of the scenarios.
    """
    circuit, initial, scenarios, limits, memory, episodes, discount = simulation
    reset_scenarios(initial, scenarios, seed)
    restore_states(exploration.archive, initial, scenarios, exploration.start_entries)
    reset_limits(limits)
    reset_policy(network, memory)
    for step in range(initial.current_step, last_step + 1):
        begin_step(circuit, initial, scenarios, step, seed)
        predict_afterstate(circuit, scenarios, step)
        exploration_seed = derive_seed(derive_seed(seed, _EXPLORATION_STREAM), step)
        exploring_lanes = find_greater(load_row(exploration.rates, 0), sample_uniform(exploration_seed, LANE_COUNT))
        value_scale = circuit.value_scales[step]
        point = DecisionPoint(circuit, limits, network, memory, scenarios.belief, step, discount * value_scale)
        forced = root_action[: len(root_action) if step == initial.current_step else 0]
        choice_seed = derive_seed(exploration_seed, len(circuit.candidate_plane))
        regrets = select_actions(point, forced, exploring_lanes, choice_seed, episodes.taken[step])

        costs = load_row(memory.costs, 0)
        store_row(episodes.regrets, step, regrets)
        store_row(episodes.values, step, load_row(memory.values, 0) * value_scale)
        expected_rewards = sum_rewards(circuit, scenarios.belief, step)
        for feature in range(circuit.feature_count):
            inputs = load_row(memory.inputs, feature) - network.centers[feature]
            store_row(episodes.inputs, step * circuit.feature_count + feature, inputs)
        rewards = finish_step(circuit, initial, scenarios, step, seed, is_predicted=True)
        expected_rewards += (rewards - expected_rewards) * circuit.true_reward_weight
        store_row(episodes.expected_rewards, step, expected_rewards - costs)
        store_row(episodes.rewards, step, rewards - costs)
        archive_states(exploration.archive, initial, scenarios, choice_seed)
