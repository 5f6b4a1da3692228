"""Temporal-difference learning of the value function from one belief. Its state carries over to later beliefs.

Each iteration simulates a batch under the greedy policy with exploration, and then fits the network to steps drawn
from the last few batches. Threads simulate concurrently, and take turns to fit.
"""

from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from time import perf_counter
from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.lookahead.value_learning.episodes import Exploration
from stratagem.agent.lookahead.value_learning.exploring_starts import create_archive, sample_start_entries
from stratagem.agent.lookahead.value_learning.network import (
    BIAS_ROW,
    FIRST_FEATURE_ROW,
    OUTPUT_ROW,
    UNIT_COUNT,
    ValueNetwork,
)
from stratagem.agent.lookahead.value_learning.simulator import BatchSimulator, draw_seed
from stratagem.agent.lookahead.value_learning.training import Optimizer, StepSizes, compute_targets, fit_network
from stratagem.agent.lookahead.value_learning.vectors import LANE_COUNT, Singles, allocate_rows, copy_aligned
from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.runtime.budget import ComputeBudget

_INITIAL_WEIGHT_STD = 0.8
_INITIAL_BIAS_STD = 0.7
_HIDDEN_RATE = 0.02
_OUTPUT_RATE = 0.001
_RATE_DECAY_BATCHES = 300  # After this many batches, the learning rates fall as 1/√batches.
_TRACE_DECAYS = (0.8, 0.3)  # The λ of TD(λ) at first, and in the limit, as the network becomes more reliable.
_TRACE_DECAY_BATCHES = 50  # It is halfway after this many.
_EXPLORATION_RATES = (0.02, 0.6)  # The least and the greatest of the lanes' probabilities of a random action.
_ARCHIVE_FRACTION = 7 / 16  # Of the streams. These start from archived states.
_MAX_REPLAYED_BATCH_COUNT = 8
_MAX_REPLAY_BYTES = 2**25  # For each thread.
_REPLAYED_FRACTION = 0.08  # Of all batches so far. Older ones have outdated targets.
_UPDATES_PER_STEP = 3
_AVERAGING_RATE = 4.0  # Batch n has the weight `_AVERAGING_RATE` / n in the average network,
_MIN_AVERAGING_WEIGHT = 0.01  # but at least this.
_VARIANCE_MEMORY = 10  # Batches.
_MIN_SCALE_FRACTION = 0.01  # Of the greatest output weight. It bounds the gradients when the targets hardly vary.
_ITERATION_COST = 2  # The time of an iteration, in batches.
_MAX_THREAD_COUNT = 4  # The fitting, which is serial, takes about half of an iteration.
_MIN_BATCHES_PER_THREAD = 20


class LearnerState(NamedTuple):
    """All that has been learned. It is never changed in place.

    Attributes:
        feature_names: The inputs of the network.
        network: The moving average of the trained weights, which is more accurate than they are.
        trained_weights: The weights of the last update, for the same centers.
        moments: [2, row, unit] Adam's first and second moments.
        target_variance: The moving average of the targets' variance within a step.
        batch_count: The number of batches so far.
        update_count: The number of Adam's updates so far.
    """

    feature_names: tuple[str, ...]
    network: ValueNetwork
    trained_weights: Singles
    moments: Singles
    target_variance: float = 0.0
    batch_count: int = 0
    update_count: int = 0

    @classmethod
    def from_network(cls, feature_names: tuple[str, ...], network: ValueNetwork, batch_count: int) -> Self:
        """Return the state that continues the training of `network`, after `batch_count` batches."""
        moments = allocate_rows(2, len(network.weights))
        return cls(feature_names, network, network.weights, moments, batch_count=batch_count)

    @classmethod
    def create_initial(cls, simulator: BatchSimulator, rng: np.random.Generator) -> Self:
        """Return an untrained network, whose output is 0 and whose random units turn on near the current belief."""
        centers = simulator.compute_current_features()
        weights = allocate_rows(FIRST_FEATURE_ROW + len(centers))
        weights[BIAS_ROW] = rng.normal(0, _INITIAL_BIAS_STD, UNIT_COUNT)
        weights[FIRST_FEATURE_ROW:] = rng.normal(0, _INITIAL_WEIGHT_STD, (len(centers), UNIT_COUNT))
        return cls.from_network(simulator.problem.circuit.features.names, ValueNetwork(weights, centers), 0)

    @property
    def byte_count(self) -> int:
        """The memory use."""
        return 2 * self.trained_weights.nbytes + self.moments.nbytes


def train_network(
    state: LearnerState, simulator: BatchSimulator, budget: ComputeBudget, rng: np.random.Generator, thread_count: int
) -> LearnerState:
    """Continue the training from the belief of `simulator` for as long as `budget` allows.

    A budget with an evaluation limit uses one thread, so that the result is repeatable.
    """
    last_step = int(np.flatnonzero(simulator.simulation.circuit.value_scales).max(initial=-1)) + 1  # With a reward.
    if last_step <= simulator.current_step:
        return state
    batch_count = simulator.count_affordable_batches(budget, last_step) / _ITERATION_COST
    if batch_count < 1:
        return state
    learner = _Learner(state, simulator.compute_current_features(), last_step)
    if budget.max_evaluations < np.inf or batch_count < _MIN_BATCHES_PER_THREAD:
        thread_count = 1
    with ThreadPoolExecutor(_MAX_THREAD_COUNT) as pool:
        futures = [
            pool.submit(learner.run_iterations, BatchSimulator(simulator.problem), budget.create_sub_budget(1), stream)
            for stream in rng.spawn(min(thread_count, _MAX_THREAD_COUNT) - 1)
        ]
        learner.run_iterations(simulator, budget, rng)
        for future in futures:
            future.result()
    return learner.get_state()


class _Learner:
    """The network in training, which several threads may share. Its episodes end at `last_step`."""

    def __init__(self, state: LearnerState, centers: Singles, last_step: int) -> None:
        self._last_step = last_step
        self._lock = Lock()
        self._feature_names = state.feature_names
        self._average = state.network.move_centers(centers)
        self._trained = state.network._replace(weights=state.trained_weights).move_centers(centers)
        self._moments = copy_aligned(state.moments)
        self._optimizer = Optimizer(self._moments[0], self._moments[1], allocate_rows(LANE_COUNT), allocate_rows())
        self._target_variance = state.target_variance
        self._batch_count = state.batch_count
        self._update_count = state.update_count

    def get_state(self) -> LearnerState:
        """Return the result. The training must have ended."""
        return LearnerState(
            feature_names=self._feature_names,
            network=self._average,
            trained_weights=self._trained.weights,
            moments=self._moments,
            target_variance=self._target_variance,
            batch_count=self._batch_count,
            update_count=self._update_count,
        )

    def run_iterations(self, simulator: BatchSimulator, budget: ComputeBudget, rng: np.random.Generator) -> None:
        """Simulate and fit until `budget` ends."""
        last_step = self._last_step
        circuit, initial, *_, episodes, discount = simulator.simulation
        steps = slice(simulator.current_step, last_step)
        step_count = steps.stop - steps.start
        stored_count = int(np.clip(_MAX_REPLAY_BYTES / episodes.inputs[steps].nbytes, 1, _MAX_REPLAYED_BATCH_COUNT))
        inputs = allocate_rows(stored_count * step_count, circuit.feature_count)
        targets = allocate_rows(stored_count * step_count)
        batch_targets = allocate_rows(last_step)
        value_scales = circuit.value_scales[: last_step + 1]
        # An archived state lacks the use of the limits across steps, so it could be inconsistent with them.
        archive = create_archive(0 if simulator.problem.circuit.features.accumulators else initial.state_row_count)
        rates = np.geomspace(*_EXPLORATION_RATES, LANE_COUNT, dtype=np.float32)
        network = self._trained._replace(weights=copy_aligned(self._trained.weights))
        stream_count = simulator.training_stream_count
        iteration = 0
        iteration_seconds = 0.0
        while simulator.count_affordable_batches(budget, last_step) >= _ITERATION_COST:
            start_time = perf_counter()
            if budget.get_remaining_seconds() < iteration_seconds:
                break
            entries = sample_start_entries(archive, int(_ARCHIVE_FRACTION * stream_count), rng)
            exploration = Exploration(rng.permutation(rates), archive, entries)
            simulator.simulate_batch(network, draw_seed(rng), last_step, budget, None, exploration)
            variance = compute_targets(episodes, value_scales, steps.start, discount, self._trace_decay, batch_targets)
            first_index = iteration % stored_count * step_count
            inputs[first_index : first_index + step_count] = episodes.inputs[steps]
            targets[first_index : first_index + step_count] = batch_targets[steps]
            iteration += 1
            replayed_count = min(iteration, stored_count, 1 + int(_REPLAYED_FRACTION * self._batch_count))
            ages = rng.integers(replayed_count * step_count, size=_UPDATES_PER_STEP * step_count)
            minibatches = (first_index + step_count - 1 - ages) % len(targets)
            with self._lock:
                self._fit_batch(inputs, targets, minibatches, variance, stream_count)
                network.weights[:] = self._trained.weights
            budget.record_evaluations(simulator.count_evaluations(step_count))
            iteration_seconds = perf_counter() - start_time

    @property
    def _trace_decay(self) -> float:
        first, last = _TRACE_DECAYS
        return last + (first - last) / (1 + self._batch_count / _TRACE_DECAY_BATCHES)

    def _fit_batch(
        self, inputs: Singles, targets: Singles, minibatches: Ints, variance: float, stream_count: int
    ) -> None:
        """Update the network after a new batch whose targets have the given `variance`."""
        if not variance:  # There is nothing to learn until some return differs from the others.
            return
        self._batch_count += 1
        weight = max(1 / self._batch_count, 1 / _VARIANCE_MEMORY) if self._target_variance else 1.0
        self._target_variance += weight * (variance - self._target_variance)
        min_scale = _MIN_SCALE_FRACTION * float(abs(self._trained.weights[OUTPUT_ROW]).max())
        target_scale = max(self._target_variance**0.5, min_scale)
        decay = (1 + self._batch_count / _RATE_DECAY_BATCHES) ** -0.5
        sizes = StepSizes(decay * _HIDDEN_RATE, decay * _OUTPUT_RATE, target_scale, self._update_count, stream_count)
        fit_network(self._trained.weights, self._optimizer, inputs, targets, minibatches, sizes)
        self._update_count += len(minibatches)
        weight = min(max(_AVERAGING_RATE / self._batch_count, _MIN_AVERAGING_WEIGHT), 1.0)
        self._average.weights[:] += weight * (self._trained.weights - self._average.weights)
