"""Simulates the greedy policy of a network from one belief, within a budget.

One *evaluation* of a compute budget is `SECONDS_PER_EVALUATION` of estimated work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from time import perf_counter
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.belief.particles import Particles
from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit
from stratagem.agent.lookahead.value_learning.episodes import (
    Exploration,
    Simulation,
    create_episodes,
    simulate_episodes,
)
from stratagem.agent.lookahead.value_learning.exploring_starts import create_archive
from stratagem.agent.lookahead.value_learning.greedy_policy import create_policy_memory
from stratagem.agent.lookahead.value_learning.limits import build_action_limits
from stratagem.agent.lookahead.value_learning.network import ValueNetwork
from stratagem.agent.lookahead.value_learning.scenarios import build_initial_states, create_scenarios
from stratagem.agent.lookahead.value_learning.vectors import ALL_LANES, LANE_COUNT, NO_LANES, Singles, allocate_rows
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.constraint_counters import ConstraintCounters
from stratagem.agent.runtime.arrays import Bools, Floats, to_int_array
from stratagem.agent.runtime.budget import ComputeBudget

SECONDS_PER_EVALUATION = 1e-4
# In a batch for training. Joint actions need precise gains, which shared scenarios give. With one action at a step,
# distinct scenarios find a sparse reward sooner.
_JOINT_ACTION_STREAM_COUNT = 16
_SEED_RANGE = 2**63
_TIME_MARGIN = 0.2  # Batches. This much time remains unused.
_SPEED_MEMORY = 0.7  # The weight of the earlier measurements of speed.
_NO_FORCED_ACTION = np.zeros(0, np.uint64)

type Policy = tuple[ValueNetwork, Bools | None]  # A network, and the joint action to take first, if not its own.


@dataclass(frozen=True)
class SimulationProblem:
    """What is simulated.

    Attributes:
        model: The compiled mission.
        circuit: Its circuit.
        history: The completed steps.
        particles: `PARTICLE_COUNT` equally weighted samples of the belief.
        counters: The open options and their limits. They must satisfy `has_only_immediate_options`.
    """

    model: CompiledMission
    circuit: CompiledCircuit
    history: History
    particles: Particles
    counters: ConstraintCounters


class PolicyEstimate(NamedTuple):
    """The result of some episodes that no training has used.

    Attributes:
        value: The expected return from the current step, discounted from it, with a cluster-robust error.
        episode_count: The number of episodes.
    """

    value: PairedDifference[float]
    episode_count: int


def draw_seed(rng: np.random.Generator) -> np.uint64:
    """Return the seed of a batch."""
    return np.uint64(rng.integers(_SEED_RANGE))


class BatchSimulator:
    """Runs the kernel for one thread. A *joint action* is an array [candidate] that is true for those that start.

    Attributes:
        problem: What is simulated.
        simulation: The kernel's argument. Its `episodes` hold the last batch.
        training_stream_count: The number of distinct scenarios in a batch for training.
        current_step: The first step that is simulated.
        horizon: The mission's last step.
    """

    def __init__(self, problem: SimulationProblem) -> None:
        model = problem.model
        circuit = problem.circuit
        initial = build_initial_states(model, circuit, problem.history, problem.particles)
        self.problem = problem
        self.simulation = Simulation(
            circuit=circuit.uncertain_start_tables if initial.has_uncertain_known_node else circuit.tables,
            initial=initial,
            scenarios=create_scenarios(circuit, problem.particles),
            limits=build_action_limits(model.actions, circuit, problem.counters),
            memory=create_policy_memory(circuit.tables),
            episodes=create_episodes(circuit.tables),
            discount=float(model.objective.rewards.discount),
        )
        self.training_stream_count = LANE_COUNT if circuit.is_exclusive else _JOINT_ACTION_STREAM_COUNT
        training_scenarios = self.simulation.scenarios._replace(stream_count=self.training_stream_count)
        self._training_simulation = self.simulation._replace(scenarios=training_scenarios)
        self.current_step = initial.current_step
        self.horizon = model.horizon
        self._no_exploration = Exploration(allocate_rows(), create_archive(row_count=0), to_int_array(()))
        self._discounts = self.simulation.discount ** np.arange(self.horizon + 1 - self.current_step)
        self._constant_return = float(
            model.objective.rewards.constants.sum(axis=0)[self.current_step :] @ self._discounts
        )
        self._step_seconds = circuit.step_seconds  # As measured.

    def compute_current_features(self) -> Singles:
        """Return the features [feature] of the belief before the current step. Those of actions and of time are 0."""
        circuit, initial, *_ = self.simulation
        marginals = np.zeros(circuit.trial_offset, np.float32)  # [row]
        marginals[initial.rows] = initial.marginals
        targets, sources = circuit.shifts.T
        marginals[sources] = marginals[targets]
        return marginals[circuit.output_rows[: circuit.feature_count]]

    def estimate_batch_seconds(self, last_step: int) -> float:
        """Return the time of one batch up to `last_step`, at the speed that has been measured."""
        return (last_step + 1 - self.current_step) * self._step_seconds

    def count_affordable_batches(self, budget: ComputeBudget, last_step: int) -> float:
        """Return the number of batches up to `last_step` that fit in what remains of `budget`."""
        step_count = last_step + 1 - self.current_step
        evaluation_limit = budget.get_remaining_evaluations() / self.count_evaluations(step_count)
        time_limit = budget.get_remaining_seconds() / self.estimate_batch_seconds(last_step) - _TIME_MARGIN
        return min(time_limit, evaluation_limit)

    def simulate_batch(
        self,
        network: ValueNetwork,
        seed: np.uint64,
        last_step: int,
        budget: ComputeBudget,
        root_action: Bools | None = None,
        exploration: Exploration | None = None,
    ) -> None:
        """Simulate up to `last_step`, with the feasible part of `root_action` first if it is given.

        A batch with `exploration` is for training, and has `training_stream_count` distinct scenarios.
        """
        start_time = perf_counter()
        forced = _NO_FORCED_ACTION if root_action is None else np.where(root_action, ALL_LANES, NO_LANES)
        simulation = self._training_simulation if exploration else self.simulation
        simulate_episodes(simulation, network, forced, exploration or self._no_exploration, last_step, seed)
        step_count = last_step + 1 - self.current_step
        budget.record_evaluations(self.count_evaluations(step_count))
        if step_count > 1:  # A single step's time is mostly that of the call.
            step_seconds = (perf_counter() - start_time) / step_count
            self._step_seconds = _SPEED_MEMORY * self._step_seconds + (1 - _SPEED_MEMORY) * step_seconds

    def sample_common_returns(
        self, policies: Sequence[Policy], budget: ComputeBudget, rng: np.random.Generator, max_batch_count: int
    ) -> Floats:
        """Return the true discounted returns [policy, batch × lane] on common batches within `budget`, at least 1."""
        rewards = self.simulation.episodes.rewards[self.current_step :]
        batches: list[Floats] = []
        while not batches or (
            len(batches) < max_batch_count and self.count_affordable_batches(budget, self.horizon) >= len(policies)
        ):
            seed = draw_seed(rng)
            batches.append(np.empty((len(policies), LANE_COUNT)))
            for returns, (network, root_action) in zip(batches[-1], policies, strict=True):
                self.simulate_batch(network, seed, self.horizon, budget, root_action)
                returns[:] = self._discounts @ rewards + self._constant_return
        return np.hstack(batches)

    def estimate_value(
        self, policy: Policy, budget: ComputeBudget, rng: np.random.Generator, max_batch_count: int
    ) -> PolicyEstimate:
        """Evaluate `policy` on at least one batch, within `budget`."""
        returns = self.sample_common_returns([policy], budget, rng, max_batch_count)
        return PolicyEstimate(self.summarize_samples(returns).split_alternatives()[0], returns.size)

    def summarize_samples(self, samples: Floats) -> PairedDifference[Floats]:
        """Return the mean of `samples` [alternative, batch × lane]. A lane keeps its parameters and its particles."""
        return PairedDifference.from_clustered_samples(samples, LANE_COUNT)

    def find_typical_actions(self, last_step: int) -> Bools:
        """Return the joint actions [step from the current one, candidate] of the last batch's most typical lane.

        That is the medoid under the Hamming distance.
        """
        taken = self.simulation.episodes.taken[self.current_step : last_step + 1]
        words = taken[taken != 0]
        bits = np.unpackbits(words.view(np.uint8), bitorder="little").reshape(-1, LANE_COUNT)
        lane = ((np.bitwise_count(words) - LANE_COUNT / 2) @ bits).argmax()
        return (taken >> np.uint64(lane) & np.uint64(1)).astype(np.bool_)

    def count_evaluations(self, step_count: int) -> int:
        """Return the evaluations that `step_count` steps of one batch are worth."""
        return ceil(step_count * self.problem.circuit.step_seconds / SECONDS_PER_EVALUATION)
