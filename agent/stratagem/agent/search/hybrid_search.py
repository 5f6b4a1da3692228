"""Search algorithms that find an incumbent by local search, and then try to prove it optimal by branch and bound."""

import math
from collections.abc import Iterator
from typing import override

from stratagem.agent.errors import InvalidInput
from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.search.branch_and_bound import BranchAndBoundTree, can_branch
from stratagem.agent.search.local_search import LocalSearch
from stratagem.agent.search.problem import SEARCH_END_FRACTION
from stratagem.agent.search.relaxation import Relaxation
from stratagem.agent.search.scoring.fidelity import choose_screening_fidelity

_INCUMBENT_FRACTION = 0.1  # Of the search stage, for the local search that precedes a requested proof.
_MIN_NODE_COUNT = 300  # The bounds that must fit the remaining time, for a proof to be attempted.
_FIRST_TRIAL_FRACTION = 0.1  # Of the remaining budget, to measure the speed of a proof.
_TRIAL_GROWTH = 3
_MIN_PROJECTED_PROGRESS = 0.5  # The fraction of the remaining tree that the remaining budget must cover at that speed.


class _ProvingSearch(LocalSearch):
    """A local search that can build a branch-and-bound tree around its incumbent."""

    _tree: BranchAndBoundTree | None = None

    @property
    @override
    def is_complete(self) -> bool:
        return self._tree is not None and self._tree.is_complete

    def _create_tree(self, relaxation: Relaxation, exact_fidelity: Fidelity) -> BranchAndBoundTree:
        """Create the tree, after changing to `exact_fidelity` if the session's scores are approximate."""
        session = self._get_session()
        if session.fidelity.method != "exact":
            session = self._optimizer.switch_fidelity(exact_fidelity)
        self._tree = BranchAndBoundTree(self._problem, session, relaxation)
        return self._tree

    def _explore_tree(self, tree: BranchAndBoundTree, fraction: float) -> Iterator[None]:
        """Explore `tree` for `fraction` of what remains of the search stage."""
        seconds, evaluations = self._get_remaining_budget(SEARCH_END_FRACTION)
        yield from tree.explore_nodes(
            self._problem.budget.create_stage_budget(seconds * fraction, evaluations * fraction)
        )


class HybridSearch(_ProvingSearch):
    """Local search that attempts a proof once, after its first round without improvement.

    The proof runs in trials of increasing length, for as long as its speed projects that it can end in time.
    """

    @override
    def _search_best_plan(self) -> Iterator[None]:
        has_attempted_proof = False
        while True:
            yield from self._run_round()
            if self._stalled_round_count and not has_attempted_proof:
                has_attempted_proof = True
                yield from self._attempt_proof()
            if self.is_complete or self._should_stop():
                return

    def _attempt_proof(self) -> Iterator[None]:
        """Run branch and bound if it applies, until it ends or falls behind."""
        problem = self._problem
        if not (can_branch(problem) and self.relaxation):
            return
        fidelity = choose_screening_fidelity(problem, "exact")
        min_seconds = _MIN_NODE_COUNT * self.relaxation.estimate_bound_seconds(fidelity.sample_count)
        if min_seconds > min(problem.budget.get_remaining_seconds(SEARCH_END_FRACTION), problem.budget.seconds):
            return
        tree = self._create_tree(self.relaxation, fidelity)
        fraction = _FIRST_TRIAL_FRACTION
        while True:
            previous_progress = tree.progress
            yield from self._explore_tree(tree, fraction)
            projected_progress = (tree.progress - previous_progress) / fraction
            is_too_slow = projected_progress < _MIN_PROJECTED_PROGRESS * (1 - previous_progress)
            if tree.is_complete or is_too_slow or fraction == 1:
                return
            fraction = min(1.0, fraction * _TRIAL_GROWTH)


class BranchAndBoundSearch(_ProvingSearch):
    """One short round of local search, and then branch and bound for the rest of the budget.

    `run` raises `InvalidInput` if the mission has no relaxation, or does not allow branching.
    """

    @override
    def _get_rounds_fraction(self) -> float:
        return _INCUMBENT_FRACTION

    @override
    def _allocate_relaxation_seconds(self) -> float:
        return math.inf

    @override
    def _search_best_plan(self) -> Iterator[None]:
        if not (can_branch(self._problem) and self.relaxation):
            message = (
                "branch-and-bound has no upper bound for this mission: it requires exact inference, no evidence that "
                "depends on the plan, and no mandatory action together with resources or `after`; use auto"
            )
            raise InvalidInput(message, ("search",))
        yield from self._run_round()
        tree = self._create_tree(self.relaxation, choose_screening_fidelity(self._problem, "exact"))
        yield from self._explore_tree(tree, 1.0)
