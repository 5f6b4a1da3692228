"""Trials that sample trajectories of the current policy, and improve only the lower bound along them.

They improve the policy much sooner than HSVI where the upper bound is too loose to guide a search. A trial advances a
batch of trajectories in lockstep, and then backs up their beliefs in reverse order, as point-based value iteration
(PBVI) does on a set of beliefs. A backup tries the actions of the belief's best vectors and a few random ones, so its
time hardly depends on the number of actions.
"""

import numpy as np

from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.belief_batches import (
    BeliefBatch,
    VectorBatch,
    advance_beliefs,
    back_up_beliefs,
    insert_vectors,
)
from stratagem.agent.tabular.solvers.expansion import Expansion
from stratagem.agent.tabular.solvers.problem import DecisionProblem
from stratagem.agent.tabular.solvers.query import ActionValues
from stratagem.agent.tabular.solvers.search_state import (
    CALL_MICROSECONDS,
    WORK_PER_MICROSECOND,
    SearchState,
    compute_survival_probabilities,
    estimate_full_backup_microseconds,
    get_remaining_microseconds,
    record_work,
)

_RANKED_ACTION_COUNT = 2
_RANDOM_ACTION_COUNT = 4
_SAMPLED_ACTION_COUNT = _RANKED_ACTION_COUNT + _RANDOM_ACTION_COUNT  # The most that a backup tries.
STEP_MICROSECONDS = 3 * CALL_MICROSECONDS  # The interpreter's time for one step of a trial.
_DESCENT_FRACTION = 0.3  # Of the budget. A trial that has used this much starts its backups.
_TRIAL_FRACTION = 0.6  # Of the budget, for the estimated time of a trial.
_EXPLORATION_PROBABILITY = 0.15  # That a step takes a random action.
_ROOT_EXPLORATION_PROBABILITY = 0.25
_MAX_TRAJECTORY_COUNT = 64  # Of one thread.
_BATCH_MICROSECONDS = 800  # The target for the backups of one batch. No budget interrupts them.
_PARALLEL_BATCH_MICROSECONDS = 3000  # The same with several threads, which wait for each other after each step.


def compute_sampled_fraction(problem: DecisionProblem) -> float:
    """Return the fraction of the actions that a backup tries."""
    return min(1.0, _SAMPLED_ACTION_COUNT / problem.action_count)


class PolicyTrials:
    """The policy trials of one search. Each thread has its own batch of trajectories.

    Args:
        state: The bounds to improve.
        root_step: The step of the roots.
        rng: The random generator.
    """

    def __init__(self, state: SearchState, root_step: int, rng: np.random.Generator) -> None:
        self._state = state
        self._first_step = root_step + 1
        self._rng = rng
        self._survival = compute_survival_probabilities(state.problem, root_step)
        vector_count = int(state.get_bounds(self._first_step).vectors.counts.max())
        # For one belief. The first backups may try all actions, and each trial replaces this estimate with its mean.
        self._backup_microseconds = estimate_full_backup_microseconds(state.problem, state.partition, vector_count)

    @property
    def mean_depth(self) -> float:
        """The expected number of steps of a trajectory, including the root's."""
        return 1 + float(self._survival.sum())

    def run_trial(self, root_values: ActionValues, budget: ComputeBudget) -> None:
        """Run one trial, or as much of it as `budget` allows. The root must be the last node that was expanded."""
        path = self._sample_path(root_values, budget)
        belief_count = 0
        work = 0
        while path and not budget.is_exhausted:
            max_size = self._count_affordable_backups(get_remaining_microseconds(budget) / len(path))
            batches = [batch._replace(offsets=batch.offsets[: max_size + 1]) for batch in path.pop()]
            work += self._back_up_step(self._first_step + len(path), batches, budget)
            belief_count += sum(batch.belief_count for batch in batches)
            self._backup_microseconds = work / belief_count / WORK_PER_MICROSECOND

    def _count_affordable_backups(self, step_microseconds: float) -> int:
        """Return the size of a batch, at least 1, for which a step of a trial takes at most `step_microseconds`."""
        is_parallel = self._state.workers.thread_count > 1
        max_microseconds = _PARALLEL_BATCH_MICROSECONDS if is_parallel else _BATCH_MICROSECONDS
        count = min(max_microseconds, step_microseconds - STEP_MICROSECONDS) / self._backup_microseconds
        return max(1, min(int(count), _MAX_TRAJECTORY_COUNT))

    def _sample_batch_sizes(self, budget: ComputeBudget) -> list[int]:
        """Return the number of trajectories of one batch at each step, for a trial that fits in `budget`."""
        trial_microseconds = _TRIAL_FRACTION * get_remaining_microseconds(budget)
        trajectory_count = self._count_affordable_backups(trial_microseconds / self.mean_depth)
        sizes = (trajectory_count * self._survival + self._rng.random()).astype(np.int64)
        is_selected = (sizes > 0) & (
            (STEP_MICROSECONDS + self._backup_microseconds * sizes).cumsum() < trial_microseconds
        )
        is_selected[:1] = True
        selected_sizes: list[int] = sizes[is_selected].tolist()
        return selected_sizes

    def _sample_path(self, root_values: ActionValues, budget: ComputeBudget) -> list[list[BeliefBatch]]:
        """Return the beliefs [step][thread] of a trial. The later trajectories of a batch end first."""
        sizes = self._sample_batch_sizes(budget)
        if not sizes:
            return []
        path = [[self._sample_root_children(root_values, sizes[0]) for _ in self._state.expansions]]
        for step, size in enumerate(sizes[1:], self._first_step):
            if budget.progress >= _DESCENT_FRACTION:
                break
            path.append([self._advance_batch(step, batch, size, budget) for batch in path[-1]])
        return path

    def _sample_root_children(self, root_values: ActionValues, count: int) -> BeliefBatch:
        """Return `count` successors of the root."""
        action = root_values.select_action()
        if self._rng.random() < _ROOT_EXPLORATION_PROBABILITY:
            action = int(self._rng.choice(np.flatnonzero(np.isfinite(root_values.offsets))))
        return BeliefBatch.from_beliefs(self._state.sample_children(action, self._rng.random(count)))

    def _advance_batch(self, step: int, batch: BeliefBatch, count: int, budget: ComputeBudget) -> BeliefBatch:
        """Return a successor of each of the first `count` beliefs of `batch`."""
        state = self._state
        actions = self._rng.integers(state.problem.action_count, size=count)
        follows_vector = self._rng.random(count) >= _EXPLORATION_PROBABILITY
        # The initial vectors have no action. Half of the trajectories then idle, and the others act at random.
        actions[::2][follows_vector[::2]] = 0
        quantiles = self._rng.random(count)
        children = BeliefBatch.allocate_arrays(count, state.partition.max_block_size)
        vectors = state.get_bounds(step).vectors
        stage = state.get_stage_arrays(step)
        work = advance_beliefs(stage, vectors, batch, actions, follows_vector, quantiles, state.expansion, children)
        record_work(budget, work)
        return children

    def _sample_extra_actions(self, belief_count: int) -> Ints:
        """Return the actions [belief, index] that backups try besides the ranked ones: all, if there are few."""
        action_count = self._state.problem.action_count
        if action_count <= _SAMPLED_ACTION_COUNT:
            return np.arange(belief_count * action_count).reshape(belief_count, action_count) % action_count
        return self._rng.integers(action_count, size=(belief_count, _RANDOM_ACTION_COUNT))

    def _back_up_step(self, step: int, batches: list[BeliefBatch], budget: ComputeBudget) -> int:
        """Improve the lower bound at the beliefs of `batches`, and return the work."""
        state = self._state
        stage = state.get_stage_arrays(step)
        vectors = state.reserve_columns(step).vectors
        next_bounds = state.get_writable_bounds(step + 1)
        timestamp = state.create_timestamp()

        def back_up_batch(batch: BeliefBatch, actions: Ints, expansion: Expansion) -> tuple[VectorBatch, int]:
            values = np.empty((batch.belief_count, state.partition.max_block_size))
            results = VectorBatch(values, np.empty(batch.belief_count, np.int64))
            work = back_up_beliefs(
                stage, vectors, next_bounds, batch, actions, _RANKED_ACTION_COUNT, expansion, results, timestamp
            )
            return results, work

        extra_actions = [self._sample_extra_actions(batch.belief_count) for batch in batches]
        outputs = list(state.workers.map_tasks(back_up_batch, batches, extra_actions, state.expansions))
        total_work = 0
        for batch, (results, work) in zip(batches, outputs, strict=True):
            total_work += work + insert_vectors(vectors, stage.blocks, batch, results, state.expansion, timestamp)
        record_work(budget, total_work, call_count=2 * len(batches))
        return total_work
