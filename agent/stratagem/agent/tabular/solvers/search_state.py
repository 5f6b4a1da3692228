"""The mutable state of a point-based search, and the accounting of its work."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.backup import EvaluationMode, evaluate_actions
from stratagem.agent.tabular.solvers.expansion import ENTRY_WORK, OUTCOME_WORK, Expansion, StageArrays
from stratagem.agent.tabular.solvers.partition import Partition
from stratagem.agent.tabular.solvers.problem import DecisionProblem, SparseBelief
from stratagem.agent.tabular.solvers.query import ActionValues, Query
from stratagem.agent.tabular.solvers.value_bounds import PointBasedSolution, ValueBounds

MAX_TRIAL_DEPTH = 1000  # Steps.
WORK_PER_MICROSECOND = 8000  # Multiply-add operations.
CALL_MICROSECONDS = 20  # The interpreter's time for one call of a kernel.
_COPIED_BYTES_PER_MICROSECOND = 1500


class Workers(NamedTuple):
    """A number of threads, with the `map` of their executor."""

    thread_count: int
    map_tasks: Callable[..., Iterator[Any]]


SINGLE_THREAD = Workers(1, map)


class Node(NamedTuple):
    """A belief at a step, with a sorted superset of its possible outcomes."""

    step: int
    belief: SparseBelief
    outcomes: Ints


def record_work(budget: ComputeBudget, work: int, call_count: int = 1) -> None:
    """Charge `work` multiply-add operations in `call_count` kernel calls to `budget`, as microseconds."""
    budget.record_evaluations(call_count * CALL_MICROSECONDS + ceil(work / WORK_PER_MICROSECOND))


def get_remaining_microseconds(budget: ComputeBudget) -> float:
    """Return what remains of the time or of the evaluations, whichever is less."""
    return min(budget.get_remaining_seconds() * 1e6, budget.get_remaining_evaluations())


def estimate_full_backup_microseconds(problem: DecisionProblem, partition: Partition, vector_count: int) -> float:
    """Return about how long a backup of all actions takes, in a block of the mean size with `vector_count` vectors."""
    transitions = problem.stages[-1].transitions
    block_sizes = np.diff(partition.blocks.offsets)
    state_fractions = block_sizes / problem.state_count
    entry_count = state_fractions @ state_fractions * len(transitions.probability)
    outcome_count = state_fractions @ np.diff(partition.outcome_lists[transitions].offsets)
    return float(ENTRY_WORK * entry_count + (2 * OUTCOME_WORK + vector_count) * outcome_count) / WORK_PER_MICROSECOND


def compute_survival_probabilities(problem: DecisionProblem, root_step: int) -> Floats:
    """Return, for each step after `root_step`, the probability that a sampled trajectory continues to it.

    It is the square root of the fraction of the discounted reward ranges that lies at or after the step. It is thus
    the same whether a discount is a factor of the problem or of each step's rewards.
    """
    layers = np.minimum(root_step + 1 + np.arange(MAX_TRIAL_DEPTH), len(problem.stages) - 1)
    if not problem.is_ongoing:
        layers = layers[: len(problem.stages) - 1 - root_step]
    ranges = problem.reward_ranges[layers] * problem.discount ** np.arange(len(layers))
    sums = ranges[::-1].cumsum()[::-1]
    probabilities: Floats = np.sqrt(sums[sums > 0] / sums[:1])
    return probabilities


class SearchState:
    """The bounds that a search improves. It copies a layer of `solution` before it first changes that layer.

    Args:
        problem: The problem.
        solution: The bounds to start from.
        max_bytes: The memory to which the bounds may grow.
        workers: The threads. Each has one of `expansions`, and sequential code uses the first, `expansion`.
    """

    def __init__(
        self, problem: DecisionProblem, solution: PointBasedSolution, max_bytes: int, workers: Workers = SINGLE_THREAD
    ) -> None:
        self.problem = problem
        self.partition = solution.partition
        self.expansions = [Expansion.allocate_arrays(problem) for _ in range(workers.thread_count)]
        self.expansion = self.expansions[0]
        self.workers = workers
        self._max_capacity = solution.compute_max_capacity(max_bytes)
        self._layers = list(solution.layers)
        self._copied_layers: set[int] = set()
        self._timestamp = solution.timestamp

    def get_solution(self) -> PointBasedSolution:
        """Return the current bounds. Later changes apply to copies."""
        self._copied_layers.clear()
        return PointBasedSolution(self.partition, tuple(self._layers), self._timestamp)

    def get_stage_arrays(self, step: int) -> StageArrays:
        """Return the kernels' input for `step`."""
        return StageArrays.from_stage(self.problem.get_stage(step), self.problem.discount, self.partition)

    def get_bounds(self, step: int) -> ValueBounds:
        """Return the bounds at `step`, which the caller must not change."""
        return self._layers[self.problem.get_layer(step)]

    def estimate_copy_microseconds(self, step: int) -> float:
        """Return about how long `get_writable_bounds` takes."""
        is_copied = self.problem.get_layer(step) in self._copied_layers
        return 0.0 if is_copied else self.get_bounds(step).byte_count / _COPIED_BYTES_PER_MICROSECOND

    def get_writable_bounds(self, step: int) -> ValueBounds:
        """Return this search's own copy of the bounds at `step`."""
        layer = self.problem.get_layer(step)
        if layer not in self._copied_layers:
            self._copied_layers.add(layer)
            self._layers[layer] = self._layers[layer].copy_bounds()
        return self._layers[layer]

    def reserve_columns(self, step: int) -> ValueBounds:
        """Return the bounds at `step`, with free columns for every block unless they are at their limit."""
        bounds = self.get_writable_bounds(step).reserve_columns(self._max_capacity)
        self._layers[self.problem.get_layer(step)] = bounds
        return bounds

    def create_timestamp(self) -> int:
        """Return a number that is greater than all earlier ones."""
        self._timestamp += 1
        return self._timestamp

    def create_root(self, query: Query) -> Node:
        """Return the node of `query`, whose successors must lie in blocks."""
        outcomes = self.partition.list_outcomes(self.problem.get_stage(query.step).transitions, query.belief)
        assert outcomes is not None
        return Node(query.step, query.belief, outcomes)

    def expand_node(self, node: Node, mode: EvaluationMode, budget: ComputeBudget) -> None:
        """Evaluate all actions of `node` into `expansion`, and charge the work to `budget`."""
        is_writable = self.problem.get_layer(node.step + 1) in self._copied_layers
        self.expansion.is_candidate.fill(True)
        work = evaluate_actions(
            self.get_stage_arrays(node.step),
            node.belief,
            node.outcomes,
            self.get_bounds(node.step + 1),
            self.expansion,
            mode.value,
            self.create_timestamp() if is_writable else 0,
        )
        record_work(budget, work)

    def evaluate_root(self, root: Node, action_offsets: Floats, budget: ComputeBudget) -> ActionValues:
        """Expand `root`, and return the bounds of all its actions."""
        self.expand_node(root, EvaluationMode.ALL_ACTIONS, budget)
        lower = self.expansion.lower.copy()
        upper = np.maximum(self.expansion.upper, lower)
        return ActionValues(lower, upper, action_offsets, self.problem.reward_magnitude)

    def sample_children(self, action: int, quantiles: Floats) -> list[SparseBelief]:
        """Return the successor of the last expanded node under `action` for each of the uniform `quantiles`."""
        branches = self.expansion.get_branches(action)
        cumulative = self.expansion.branch_probabilities[branches].cumsum()
        indices = cumulative.searchsorted(quantiles * cumulative.item(-1), "right")
        children = {index: self.expansion.extract_belief(branches.start + index) for index in set(indices.tolist())}
        return [children[index] for index in indices.tolist()]
