"""Ranking and selection by racing: evaluates a search's contenders on ever larger independent samples.

Each round scores the contenders on common random numbers, and eliminates those whose paired difference from the best is
significant. The race also bounds the *regret*: how much higher than the best estimate the true score of any plan that
the search has scored may be.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.fidelity import MAX_SAMPLE_COUNT, Fidelity
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.problem import CLEANUP_END_FRACTION, SELECTION_END_FRACTION, SearchProblem
from stratagem.agent.search.scoring.archive import PlanArchive
from stratagem.agent.search.scoring.score_table import ScoredPlans, find_least_violating, find_possibly_compliant
from stratagem.agent.search.scoring.session import ScoringSession

OPTIMALITY_Z_SCORE = 4.0
"""A plan counts as optimal if its regret is within the tolerance plus this many standard errors."""

_MIN_OPTIMALITY_SAMPLE_COUNT = 1024  # With fewer samples, the regret must be within the tolerance alone.
_NEGLIGIBLE_TOLERANCE_FRACTION = 0.5  # A paired error below this fraction of the tolerance ends the race.

# The size of a round.
_SAMPLE_GROWTH = 8  # From one round to the next.
_MIN_SAMPLE_GROWTH = 3  # A round that grows less is not worth its time.
_MIN_ROUND_SAMPLE_COUNT = 64
_MAX_TIMED_SAMPLE_COUNT = 2**17
_MIN_RACE_SIZE = 2

# The time of a round, which is only an estimate, and which cannot be interrupted.
_REMAINING_TIME_FRACTION = 0.5
_UNTIMED_ROUND_FRACTION = (SELECTION_END_FRACTION - CLEANUP_END_FRACTION) / 2  # Of the nominal time.
_MAX_ROUND_SECONDS = 1.0

# Rounds in which rare terms need importance sampling.
_UNTIMED_REFINEMENT_FRACTION = 0.2  # Of the nominal time.
_REFINEMENT_SAMPLING_FRACTION = 0.25  # Of a normal round's time, for the plain samples.
_REFINEMENT_SAFETY_FACTOR = 2.0  # On the estimated time for each plan.
_MIN_REFINED_PLAN_COUNT = 3  # The best plan under each estimate of the violation.


class Selection(NamedTuple):
    """The result of a race.

    Attributes:
        archive: The plans of the last round, with their scores in it.
        regret: An upper confidence limit on how far the score of any scored plan exceeds the best estimate.
        stderr: The standard error of the best score under exact inference; otherwise 0.
        is_resolved: Whether `regret` is within the tolerance and the error of a large sample.
    """

    archive: PlanArchive
    regret: float
    stderr: float
    is_resolved: bool


class _RoundSize(NamedTuple):
    """The fidelity of a round, the number of contenders that it scores, and its total time in seconds."""

    fidelity: Fidelity
    plan_count: int
    seconds: float


def race_contenders(problem: SearchProblem, session: ScoringSession) -> Selection:
    """Select the best plans of `session`, whose archive must not be empty.

    The race ends when the scores are exact, the time is spent, one contender is left, the errors are negligible, no
    clearly larger round fits the time, or a round finds that all contenders contradict the evidence.
    """
    if session.scorer.is_exact:
        return Selection(session.archive, regret=0.0, stderr=0.0, is_resolved=True)
    race = _Race(problem, session)
    while race.run_round():
        pass
    return race.summarize_result()


class _Race:
    """The state of a race, which begins with the scores of the search itself."""

    def __init__(self, problem: SearchProblem, session: ScoringSession) -> None:
        self._problem = problem
        self._archive = session.archive
        self._fidelity = session.fidelity
        self._scorer = session.scorer
        self._round_count = 0
        # The regret from plans that left the race without losing a comparison.
        self._unraced_regret = self._compute_regret(self._archive.max_discarded_score)

    def run_round(self) -> bool:
        """Run the next round, and return True; or return False if the race has ended."""
        problem = self._problem
        if self._scorer.is_exact or problem.budget.is_past_time_fraction(SELECTION_END_FRACTION):
            return False
        contenders = self._archive.select_contenders()
        if len(contenders) == 1 or self._has_negligible_error():
            return False
        if self._round_count == 0:
            problem.fit_tilts(contenders)
            if problem.budget.is_past_time_fraction(SELECTION_END_FRACTION):
                return False
        size = _choose_round_size(problem, self._fidelity, len(contenders), self._scorer.refinement_seconds)
        if size is None:
            return False

        self._round_count += 1
        self._fidelity = size.fidelity
        self._scorer = problem.create_scorer(size.fidelity, size.seconds / size.plan_count)
        raced_plans = contenders[: size.plan_count]
        archive = problem.create_archive()
        scores = self._scorer.score_against_best(problem.space.decode_plans(raced_plans))
        archive.add_plans(ScoredPlans(raced_plans, scores))
        if archive.is_empty:
            return False
        if size.plan_count < len(contenders):
            max_omitted_score = self._archive.get_scores(contenders[size.plan_count :]).max_score.max()
            self._unraced_regret = max(self._unraced_regret, self._compute_regret(max_omitted_score))
        self._archive = archive
        return True

    def summarize_result(self) -> Selection:
        """Return the selection, with the regret and whether that leaves the choice resolved."""
        winner = self._archive.select_best(is_pessimistic=True)
        stderr = 0.0
        if self._fidelity.method == "exact":
            stderr = self._scorer.estimate_score_stderr(self._problem.space.decode_plans(winner.plans))
        max_regret = self._problem.objective.tolerance
        if self._fidelity.sample_count >= _MIN_OPTIMALITY_SAMPLE_COUNT:
            max_regret += OPTIMALITY_Z_SCORE * stderr

        raced_regret = self._compute_regret(self._find_max_challenger_score())
        is_race_resolved = raced_regret <= max_regret or self._has_negligible_error()
        is_resolved = self._unraced_regret <= max_regret and is_race_resolved
        has_won_tie = winner.scores.tie_margin[0] > 0  # As the cheaper plan, perhaps with a lower score.
        if has_won_tie:
            raced_regret = max(raced_regret, self._find_best_score() - winner.scores.min_score[0])
        return Selection(self._archive, max(self._unraced_regret, raced_regret), stderr, is_resolved)

    def _find_best_score(self) -> float:
        """Return the highest estimate among the plans that meet the constraints most surely."""
        scores = self._archive.entries.scores
        return float(scores.score[find_least_violating(scores.max_violation)].max())

    def _compute_regret(self, max_score: float) -> float:
        """Return how far the upper confidence limit `max_score` exceeds the best estimate; 0 if it does not."""
        best_score = self._find_best_score()
        return max_score - best_score if max_score > best_score else 0.0

    def _find_max_challenger_score(self) -> float:
        """Return the highest upper limit among the plans, other than the best, that may meet the constraints."""
        scores = self._archive.entries.scores
        is_challenger = find_possibly_compliant(scores, scores) & (scores.score != self._find_best_score())
        return float(scores.max_score[is_challenger].max(initial=-np.inf))

    def _has_negligible_error(self) -> bool:
        """Return whether a round has left no uncertainty in the violations, and only negligible paired errors."""
        if self._round_count == 0:
            return False
        scores = self._archive.get_scores(self._archive.select_contenders())
        if (scores.max_violation > scores.min_violation + ROUNDING_TOLERANCE).any():
            return False
        max_error = _NEGLIGIBLE_TOLERANCE_FRACTION * self._problem.objective.tolerance
        return bool((scores.tie_margin >= -max_error).all())


def _choose_round_size(
    problem: SearchProblem, previous: Fidelity, contender_count: int, refinement_seconds: float
) -> _RoundSize | None:
    """Return a round that is clearly more accurate than the last, halving the contenders until one fits; or None.

    Args:
        problem: The search problem.
        previous: The fidelity of the last round.
        contender_count: The number of plans to compare, if all fit.
        refinement_seconds: The minimum time for the rare terms of one plan; 0 if there are none.
    """
    budget = problem.budget
    top_count = problem.settings.top
    total_seconds = _allocate_round_seconds(budget)
    sampling_seconds = total_seconds
    plan_count = contender_count
    if refinement_seconds:
        sampling_seconds *= _REFINEMENT_SAMPLING_FRACTION
        total_seconds = _allocate_refinement_seconds(budget, sampling_seconds)
        affordable_count = int(total_seconds / (_REFINEMENT_SAFETY_FACTOR * refinement_seconds))
        plan_count = min(plan_count, max(affordable_count, _MIN_REFINED_PLAN_COUNT, top_count))

    # After Monte Carlo, the few contenders may afford exact inference if the settings allow it.
    method = problem.settings.method if previous.method == "sampled" else previous.method
    max_sample_count = min(
        max(previous.sample_count * _SAMPLE_GROWTH, _MIN_ROUND_SAMPLE_COUNT),
        _MAX_TIMED_SAMPLE_COUNT if budget.is_timed else MAX_SAMPLE_COUNT,
    )
    can_grow = previous.sample_count * _MIN_SAMPLE_GROWTH <= max_sample_count
    while True:
        fidelity = problem.choose_fidelity(sampling_seconds, method, max_sample_count, plan_count)
        if _is_clearly_more_accurate(fidelity, previous):
            return _RoundSize(fidelity, plan_count, total_seconds)
        plan_count //= 2
        if not can_grow or plan_count < max(top_count, _MIN_RACE_SIZE):
            return None


def _allocate_round_seconds(budget: ComputeBudget) -> float:
    """Return the time for a round without importance sampling."""
    if not budget.is_timed:
        return budget.allocate_seconds(_UNTIMED_ROUND_FRACTION)
    return min(budget.get_remaining_seconds(SELECTION_END_FRACTION) * _REMAINING_TIME_FRACTION, _MAX_ROUND_SECONDS)


def _allocate_refinement_seconds(budget: ComputeBudget, sampling_seconds: float) -> float:
    """Return the time for importance sampling in a round whose plain samples take `sampling_seconds`."""
    if not budget.is_timed:
        return budget.allocate_seconds(_UNTIMED_REFINEMENT_FRACTION)
    return min(budget.get_remaining_seconds(SELECTION_END_FRACTION) - sampling_seconds, _MAX_ROUND_SECONDS)


def _is_clearly_more_accurate(fidelity: Fidelity, previous: Fidelity) -> bool:
    """Return whether `fidelity` removes a source of error of `previous`, or has several times its samples."""
    is_quadrature = fidelity.moment_order > 0
    if is_quadrature or (fidelity.method == "exact" and previous.method == "sampled"):
        return True
    word_count = fidelity.sample_count * fidelity.words_per_sample
    return word_count >= _MIN_SAMPLE_GROWTH * previous.sample_count * previous.words_per_sample
