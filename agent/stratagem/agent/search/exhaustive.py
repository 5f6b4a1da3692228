"""Exhaustive search: scores every feasible plan in depth-first order.

Successive plans differ only in their late steps, so incremental inference makes each one cheap.
"""

from collections.abc import Generator, Iterator
from itertools import accumulate
from typing import override

from stratagem.agent.inference.fidelity import MEAN_SAMPLE_COUNT, Fidelity
from stratagem.agent.runtime.arrays import States
from stratagem.agent.search.algorithm import SearchAlgorithm
from stratagem.agent.search.problem import CLEANUP_END_FRACTION, SearchProblem
from stratagem.agent.search.scoring.session import ScoringSession

_PROJECTION_TIME_FRACTION = 0.25  # Of the time limit, when the measured speed is projected to the end.
_MIN_FALLBACK_SECONDS = 0.05  # With less time left, another algorithm would do no better.
_COUNTING_BATCH_SIZE = 1024


class ExhaustiveSearch(SearchAlgorithm):
    """Scores all plans at `fidelity`, and again by mean-field inference if success is too rare for its scenarios.

    A prefix of the depth-first order can be arbitrarily poor. If the cost model has underestimated the time, a search
    that was selected automatically therefore aborts while another algorithm can still use the remainder.

    Attributes:
        is_aborted: Whether it stopped early, because its measured speed cannot cover all plans in time.
    """

    def __init__(self, problem: SearchProblem, fidelity: Fidelity) -> None:
        self._problem = problem
        self._session = ScoringSession(problem, fidelity, CLEANUP_END_FRACTION)
        self._is_complete = False
        self.is_aborted = False

    @property
    @override
    def session(self) -> ScoringSession:
        return self._session

    @property
    @override
    def incumbent(self) -> States | None:
        return self._session.incumbent

    @property
    @override
    def is_complete(self) -> bool:
        return self._is_complete

    @property
    @override
    def relaxation(self) -> None:
        return None

    @override
    def run(self) -> Iterator[None]:
        session = self._session
        self._is_complete = yield from self._score_all_plans(session)
        if not self._is_complete or session.is_over or session.archive.is_empty:
            return
        if session.is_success_too_rare(session.archive.entries.scores.mean.max()):
            fidelity = Fidelity("factored", MEAN_SAMPLE_COUNT)
            mean_field_session = ScoringSession(self._problem, fidelity, CLEANUP_END_FRACTION)
            is_complete = yield from self._score_all_plans(mean_field_session)
            if is_complete:
                self._session = mean_field_session

    def _score_all_plans(self, session: ScoringSession) -> Generator[None, None, bool]:
        """Score plans until `session` is over, yielding after each batch. Return whether all were scored."""
        budget = self._problem.budget
        can_abort = budget.is_timed and self._problem.settings.search == "auto" and session is self._session
        start_seconds = budget.elapsed_seconds
        scored_count = 0
        batches = self._problem.space.iterate_feasible_plans(session.batch_size)
        for plans in batches:
            if len(plans) and len(session.score_plans(plans).plans) < len(plans):
                return False
            scored_count += len(plans)
            yield
            if session.is_over:
                # If the last plan used up the budget, at most one empty batch of backtracking remains.
                return not len(next(batches, ())) and next(batches, None) is None
            if can_abort and scored_count and budget.is_past_time_fraction(_PROJECTION_TIME_FRACTION):
                can_abort = False
                self.is_aborted = self._should_abort(scored_count, budget.elapsed_seconds - start_seconds)
                if self.is_aborted:
                    return False
        return True

    def _should_abort(self, scored_count: int, scoring_seconds: float) -> bool:
        """Return whether the plans after the first `scored_count` will not fit the time, at the speed so far."""
        remaining_seconds = self._problem.budget.get_remaining_seconds(CLEANUP_END_FRACTION)
        if remaining_seconds < _MIN_FALLBACK_SECONDS:
            return False
        max_plan_count = scored_count * (1 + remaining_seconds / scoring_seconds)
        space = self._problem.space
        if space.combination_count <= max_plan_count:
            return False
        plan_counts = accumulate(map(len, space.iterate_feasible_plans(_COUNTING_BATCH_SIZE)))
        return any(plan_count > max_plan_count for plan_count in plan_counts)
