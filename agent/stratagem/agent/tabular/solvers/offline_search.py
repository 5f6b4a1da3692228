"""A long point-based search on several threads, whose result is a compact policy with an estimate of its value."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.tabular.solvers.packed_vectors import MAX_SEARCH_BYTES, PackedVectors
from stratagem.agent.tabular.solvers.point_based import PointBasedSearch
from stratagem.agent.tabular.solvers.policy_evaluation import PolicyEstimate, evaluate_greedy_policy
from stratagem.agent.tabular.solvers.query import Root
from stratagem.agent.tabular.solvers.search_state import SINGLE_THREAD, SearchState, Workers
from stratagem.agent.tabular.solvers.solver import TabularSolver

_SEARCH_FRACTION = 0.88  # Of the budget.
_MAX_EVALUATION_FRACTION = 0.12  # Of the budget, however early the bounds meet.
_TRIALS_PER_ROOT = 4  # Between two selections of a root.


class OfflineResult(NamedTuple):
    """The result of an `OfflineSearch`.

    Attributes:
        vectors: The policy, which looks one step ahead on them.
        estimate: Its value.
        upper_bound: A value that no policy exceeds.
    """

    vectors: PackedVectors
    estimate: PolicyEstimate
    upper_bound: float


@dataclass(frozen=True)
class OfflineSearch:
    """The search for a policy that starts at one of several beliefs.

    Attributes:
        solver: The bounds to start from, which must be point-based and cover all roots.
        roots: The first queries, whose probabilities sum to 1.
        max_element_count: The limit on the size of the packed vectors.
        thread_count: The number of threads.
        rng: The random generator.
        report_progress: Takes the lower and the upper bound on the optimum.
    """

    solver: TabularSolver
    roots: Sequence[Root]
    max_element_count: int
    thread_count: int
    rng: np.random.Generator
    report_progress: Callable[[float, float], None]

    def compute_policy(self, budget: ComputeBudget) -> OfflineResult:
        """Search, and then evaluate the result. The evaluations of `budget` are microseconds of estimated work."""
        with ThreadPoolExecutor(self.thread_count) as executor:
            workers = Workers(self.thread_count, executor.map) if self.thread_count > 1 else SINGLE_THREAD
            vectors, upper_bound = self._search_vectors(workers, budget.create_sub_budget(_SEARCH_FRACTION))
            solution = self.solver.replace_vectors(vectors).point_based
            assert solution
            state = SearchState(self.solver.problem, solution, MAX_SEARCH_BYTES, workers)
            fraction = _MAX_EVALUATION_FRACTION / max(1 - budget.progress, _MAX_EVALUATION_FRACTION)
            estimate = evaluate_greedy_policy(state, self.roots, budget.create_sub_budget(fraction), self.rng)
        return OfflineResult(vectors, estimate._replace(mean=min(estimate.mean, upper_bound)), upper_bound)

    def _search_vectors(self, workers: Workers, budget: ComputeBudget) -> tuple[PackedVectors, float]:
        """Return the vectors and the upper bound. Each root is selected in proportion to its weighted gap."""
        assert self.solver.point_based
        state = SearchState(self.solver.problem, self.solver.point_based, MAX_SEARCH_BYTES, workers)
        search = PointBasedSearch(state, self.roots[0].query.step, self.rng)
        probabilities = np.array([root.probability for root in self.roots])
        lower = np.zeros(len(self.roots))
        gaps = np.zeros(len(self.roots))
        is_open = np.ones(len(self.roots), np.bool_)

        def improve_root(index: int, max_trial_count: int) -> None:
            raise_if_cancelled()
            values = search.improve_bounds(self.roots[index].query, budget, max_trial_count)
            lower[index] = values.best_lower
            gaps[index] = values.gap
            is_open[index] = not values.is_exact

        for index in range(len(self.roots)):
            improve_root(index, max_trial_count=0)
        while is_open.any() and not budget.is_exhausted:
            weights = probabilities * gaps * is_open
            improve_root(int(self.rng.choice(len(weights), p=weights / weights.sum())), _TRIALS_PER_ROOT)
            self.report_progress(float(probabilities @ lower), float(probabilities @ (lower + gaps)))
        vectors = PackedVectors.from_solution(state.get_solution(), self.max_element_count)
        return vectors, float(probabilities @ (lower + gaps))
