"""A policy for a mission with hidden state, stored as the alpha vectors of point-based value iteration."""

from typing import Self, override

import numpy as np

from stratagem.agent.errors import FieldPath
from stratagem.agent.execution.planners.flat_policy import FlatSolution
from stratagem.agent.execution.planners.joint_action_decision import MICROSECONDS_PER_EVALUATION
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.file_format import POLICY_FILE_PATH
from stratagem.agent.policy.interface import PARAMETERS_PATH, MethodResult, SolveTask
from stratagem.agent.policy.methods.flat_models import (
    FlatPolicy,
    StoredStates,
    flatten_for_file,
    flatten_for_solve,
    get_initial_solution,
    list_initial_beliefs,
)
from stratagem.agent.policy.stored_arrays import StoredArray, make_corrupt_error
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, compute_offsets, concatenate_ranges
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.flat_model import FlatModel
from stratagem.agent.tabular.solvers.offline_search import OfflineSearch
from stratagem.agent.tabular.solvers.packed_vectors import PackedVectors, compute_max_packed_count
from stratagem.agent.tabular.solvers.query import Query, Root
from stratagem.agent.tabular.solvers.solver import TabularSolver
from stratagem.agent.tabular.solvers.value_bounds import PointBasedSolution
from stratagem.agent.validation import ValidatedModel

_MAX_ELEMENT_COUNT = 7_000_000  # Of the vectors in a file, at 4 bytes each.
_MAX_REWARD_MAGNITUDE = 1e25  # Sums of larger rewards may overflow single precision.


class AlphaVectorParameters(ValidatedModel):
    """The data of an `AlphaVectorPolicy`. A layer is a step; the last one is the end, or the step that repeats forever.

    A vector has an element for each state of one block: a set of states that the agent can tell from all others.
    """

    states: StoredStates
    """The states."""
    counts: StoredArray
    """[layer, state] the number of vectors of the state's block."""
    values: StoredArray
    """The vectors' elements, ordered by layer, state and vector."""
    actions: StoredArray
    """The joint action of each vector or -1, ordered by layer, block and vector. They only guide a further search."""


class AlphaVectorPolicy(FlatPolicy):
    """The policy that looks one step ahead on a set of alpha vectors.

    Args:
        flat: The mission's flat model, which has hidden state.
        vectors: The vectors, for the blocks of its initial solution.
    """

    method = "point-based"

    def __init__(self, flat: FlatModel, vectors: PackedVectors) -> None:
        super().__init__(FlatSolution(flat, get_initial_solution(flat).solver.replace_vectors(vectors)))
        self._vectors = vectors

    @classmethod
    @override
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult | None:
        flat = previous.solution.flat if previous else flatten_for_solve(task, budget)
        initial_beliefs = flat and list_initial_beliefs(flat)
        if flat is None or not initial_beliefs:
            return None
        solver = (previous.solution if previous else get_initial_solution(flat)).solver
        if not _is_storable(solver):
            return None
        offsets = np.zeros(solver.problem.action_count)
        roots = [
            Root(probability, Query(0, belief, offsets).exclude_illegal_actions(solver.problem))
            for probability, belief in initial_beliefs
        ]
        search = OfflineSearch(solver, roots, _MAX_ELEMENT_COUNT, task.thread_count, task.rng, task.report_progress)
        microseconds = MICROSECONDS_PER_EVALUATION * budget.get_remaining_evaluations()
        result = search.compute_policy(budget.create_stage_budget(budget.get_remaining_seconds(), microseconds))
        estimate = result.estimate
        policy = cls(flat, result.vectors)
        return MethodResult(policy, estimate.mean, estimate.stderr, result.upper_bound, estimate.episode_count)

    @classmethod
    @override
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        stored = AlphaVectorParameters.parse(parameters, PARAMETERS_PATH)
        flat = flatten_for_file(model)
        solution = get_initial_solution(flat).solver.point_based
        if solution is None:
            raise make_corrupt_error("needs a mission with hidden state", (*POLICY_FILE_PATH, "method"))
        stored_rows = stored.states.find_stored_rows(flat, (*PARAMETERS_PATH, "states"))
        blocks = solution.partition.blocks
        shape = (len(solution.layers), len(stored_rows))
        counts_path = (*PARAMETERS_PATH, "counts")
        stored_counts = stored.counts.to_array("int16", shape, counts_path).astype(np.int64)
        first_rows = np.minimum.reduceat(stored_rows[blocks.states], blocks.offsets[:-1])  # [block]
        counts = np.ascontiguousarray(stored_counts[:, first_rows])
        _validate_counts(stored_counts[:, stored_rows], counts, solution, counts_path)

        values = stored.values.to_array("float32", (int(stored_counts.sum()),), (*PARAMETERS_PATH, "values"))
        actions_path = (*PARAMETERS_PATH, "actions")
        actions = stored.actions.to_array("int32", (int(counts.sum()),), actions_path).astype(np.int64)
        if ((actions < UNKNOWN) | (actions >= len(flat.actions))).any():
            raise make_corrupt_error(f"must be from {UNKNOWN} to {len(flat.actions) - 1}", actions_path)
        block_order = first_rows.argsort()
        vectors = PackedVectors(
            counts=counts,
            values=values[_list_stored_positions(stored_counts, stored_rows)],
            actions=actions[_list_stored_positions(counts[:, block_order], block_order.argsort())],
        )
        return cls(flat, vectors)

    @override
    def serialize_parameters(self) -> AlphaVectorParameters:
        solution = self.solution.solver.point_based
        assert solution
        counts = self._vectors.counts[:, solution.partition.blocks.block_by_state]
        return AlphaVectorParameters(
            states=StoredStates.from_flat_model(self.solution.flat),
            counts=StoredArray.from_array(counts, "int16"),
            values=StoredArray.from_array(self._vectors.values, "float32"),
            actions=StoredArray.from_array(self._vectors.actions, "int32"),
        )

    @property
    @override
    def byte_count(self) -> int:
        return super().byte_count + sum(array.nbytes for array in self._vectors)


def _is_storable(solver: TabularSolver) -> bool:
    """Return whether `solver` is point-based, and a file can hold one vector for each of its blocks and layers."""
    problem = solver.problem
    if solver.point_based is None or problem.reward_magnitude > _MAX_REWARD_MAGNITUDE:
        return False
    return len(solver.point_based.layers) * problem.state_count <= _MAX_ELEMENT_COUNT


def _validate_counts(state_counts: Ints, block_counts: Ints, solution: PointBasedSolution, path: FieldPath) -> None:
    """Check a file's numbers of vectors [layer, state], and that they equal `block_counts` [layer, block]."""
    max_count = compute_max_packed_count(solution)
    if state_counts.min() < 1 or state_counts.max() > max_count:
        raise make_corrupt_error(
            f"must be from 1 to {max_count}, got {state_counts.min()} to {state_counts.max()}", path
        )
    if not np.array_equal(state_counts, block_counts[:, solution.partition.blocks.block_by_state]):
        raise make_corrupt_error("must be equal for states that the agent cannot tell apart", path)


def _list_stored_positions(stored_counts: Ints, stored_rows: Ints) -> Ints:
    """Return the indices that put a ragged array with `stored_counts` [layer, row] into the order of `stored_rows`."""
    offsets = compute_offsets(stored_counts.ravel())[:-1].reshape(stored_counts.shape)
    return concatenate_ranges(offsets[:, stored_rows].ravel(), stored_counts[:, stored_rows].ravel())
