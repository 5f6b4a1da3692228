"""Solves a decision problem by the method that its structure allows.

Where each observation reveals the state, the values of the states give the optimum in any belief. Otherwise they are
the initial upper bound of a point-based search. A solver is immutable: a query returns a new one with its results.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.solvers.dynamic_programming import StateValues, compute_state_values
from stratagem.agent.tabular.solvers.packed_vectors import PackedVectors
from stratagem.agent.tabular.solvers.partition import Partition, find_partition
from stratagem.agent.tabular.solvers.point_based import PointBasedSearch
from stratagem.agent.tabular.solvers.policy_evaluation import evaluate_greedy_policy
from stratagem.agent.tabular.solvers.problem import DecisionProblem, SparseBelief, Stage, Transitions
from stratagem.agent.tabular.solvers.query import ActionValues, Query, Root
from stratagem.agent.tabular.solvers.search_state import SearchState
from stratagem.agent.tabular.solvers.value_bounds import PointBasedSolution

DEFAULT_MAX_WORK = 2e9  # Entries that policy iteration reads, which takes about 3 s.
DEFAULT_MAX_BYTES = 2**24  # Of the alpha vectors and the points.


@dataclass(frozen=True, eq=False)
class TabularSolver:
    """A problem with what is known about its solution.

    Attributes:
        problem: The problem.
        state_values: The optimal values if the state were observed.
        max_bytes: The memory limit of `point_based`.
        singleton_partition: Set if each block is one state, though the observations alone do not reveal it.
        point_based: The bounds for beliefs, once a query has needed them.
    """

    problem: DecisionProblem
    state_values: StateValues
    max_bytes: int
    singleton_partition: Partition | None = None
    point_based: PointBasedSolution | None = None

    @classmethod
    def create_initial(
        cls, problem: DecisionProblem, max_work: float = DEFAULT_MAX_WORK, max_bytes: int = DEFAULT_MAX_BYTES
    ) -> Self:
        """Solve `problem` for observed states. `max_work` limits the entries that policy iteration reads."""
        return cls(problem, compute_state_values(problem, max_work), max_bytes)

    @cached_property
    def byte_count(self) -> int:
        """The memory of its value functions, without that of `problem`."""
        layers = self.point_based.layers if self.point_based else ()
        return self.state_values.upper.nbytes + sum(layer.byte_count for layer in layers)

    def is_fully_observed(self, belief: SparseBelief, step: int) -> bool:
        """Return whether the state is found to be known after each step, starting from `belief` at `step`."""
        if all(transitions.reveals_next_state for transitions in self.problem.distinct_transitions):
            return True
        return self._is_covered(self.singleton_partition, belief, step)

    def is_prepared(self, belief: SparseBelief, step: int) -> bool:
        """Return whether a query about `belief` at `step` needs no further precomputation."""
        partition = self.point_based.partition if self.point_based else None
        return self.is_fully_observed(belief, step) or self._is_covered(partition, belief, step)

    def prepare_for_belief(self, belief: SparseBelief, step: int) -> Self:
        """Return a solver for which `is_prepared` holds. No budget limits this work, which sorts the entries."""
        if self.is_prepared(belief, step):
            return self
        partition = find_partition(self.problem, belief, step)
        if partition.block_count == self.problem.state_count:
            return replace(self, singleton_partition=partition)
        solution = PointBasedSolution.create_initial(self.problem, self.state_values, partition)
        return replace(self, point_based=solution)

    def replace_vectors(self, vectors: PackedVectors) -> Self:
        """Return the solver whose lower bound is `vectors`, for the blocks of `point_based`. It has no points."""
        assert self.point_based
        partition = self.point_based.partition
        tables = vectors.build_tables(partition.blocks.block_by_state)
        return replace(self, point_based=PointBasedSolution.from_vectors(tables, self.state_values, partition))

    def evaluate_actions(
        self, query: Query, budget: ComputeBudget, rng: np.random.Generator
    ) -> tuple[Self, ActionValues]:
        """Bound the value of each action, until the optimum is known or `budget` ends.

        Args:
            query: The belief and the step. Actions that may be illegal are ruled out, unless that leaves none.
            budget: Its evaluations are microseconds of estimated work. Even an exhausted one gives valid bounds.
            rng: The random generator.

        Returns:
            The solver for later queries, and the bounds.
        """
        query = query.exclude_illegal_actions(self.problem)
        solver = self.prepare_for_belief(query.belief, query.step)
        if solver.is_fully_observed(query.belief, query.step):
            return solver, self._look_up_action_values(query)
        assert solver.point_based
        state = SearchState(self.problem, solver.point_based, self.max_bytes)
        values = PointBasedSearch(state, query.step, rng).improve_bounds(query, budget)
        return replace(solver, point_based=state.get_solution()), values

    def _is_covered(self, partition: Partition | None, belief: SparseBelief, step: int) -> bool:
        """Return whether each belief that can follow `belief` at `step` lies in one block of `partition`."""
        transitions = self.problem.get_stage(step).transitions
        return partition is not None and partition.list_outcomes(transitions, belief) is not None

    def _look_up_action_values(self, query: Query) -> ActionValues:
        """Return the values of the actions if the state is known from the next step on."""
        problem = self.problem
        next_layer = problem.get_layer(query.step + 1)
        next_values = self.state_values.upper[next_layer]
        by_state = problem.get_stage(query.step).compute_action_values(
            query.belief.states, next_values, problem.discount
        )
        upper = query.belief.probabilities @ by_state
        lower = upper - problem.discount * self.state_values.errors[next_layer]
        return ActionValues(lower, upper, query.action_offsets, problem.reward_magnitude)


def load_solver_kernels() -> None:
    """Call every kernel of the solvers, on a problem with two states that are never observed."""
    transitions = Transitions(
        is_allowed=np.ones(2, np.bool_),
        is_legal=np.ones((2, 2), np.bool_),
        row_offsets=np.arange(5),
        next_state=np.arange(2).repeat(2),
        observation=np.zeros(4, np.int64),
        probability=np.ones(4),
    )
    problem = DecisionProblem((Stage(transitions, np.eye(2)),) * 3, discount=1.0, is_ongoing=False)
    query = Query(0, SparseBelief(np.arange(2), np.full(2, 0.5)), np.zeros(2))
    budget = ComputeBudget(max_evaluations=math.inf)
    rng = np.random.default_rng(0)
    solver, _ = TabularSolver.create_initial(problem).evaluate_actions(query, budget, rng)
    assert solver.point_based
    state = SearchState(problem, solver.point_based, solver.max_bytes)
    evaluate_greedy_policy(state, [Root(1.0, query)], ComputeBudget(max_evaluations=1), rng)
