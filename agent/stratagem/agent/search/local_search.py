"""Local search with restarts of geometrically increasing length.

Each round runs the chains of a `MultiStartOptimizer`. The first round is short, so that a search that is stopped early
has a good plan. The rounds end when the budget is spent, or after two in a row without improvement.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import override

from stratagem.agent.runtime.arrays import States
from stratagem.agent.search.algorithm import InitialPlans, SearchAlgorithm
from stratagem.agent.search.multistart import MultiStartOptimizer
from stratagem.agent.search.problem import (
    BOUND_TIME_FRACTION,
    FINAL_EVALUATION_TIME_FRACTION,
    SEARCH_END_FRACTION,
    SearchProblem,
)
from stratagem.agent.search.redundant_actions import remove_redundant_actions
from stratagem.agent.search.relaxation import Relaxation, build_relaxation
from stratagem.agent.search.scoring.fidelity import choose_heuristic_fidelity
from stratagem.agent.search.scoring.session import ScoringSession

# The length of a round, in moves of each chain.
_FULL_MOVES_PER_OPTION = 150
_MIN_MOVES_PER_OPTION = 3
_MIN_OPTION_COUNT = 10
_FIRST_ROUND_SECONDS = 0.4
_ROUND_GROWTH = 3
_EARLY_ROUND_GROWTH = 8  # While the rounds are shorter than a full one.
_MAX_DIVERSIFICATION_MOVES_PER_OPTION = _FULL_MOVES_PER_OPTION * _ROUND_GROWTH**2
_MIN_DIVERSIFICATION_EVALUATIONS = 4  # For each chain.

# The stopping rules.
_MAX_STALLED_ROUNDS = 2
_MIN_IMPROVEMENT = 1e-9
_MIN_REMAINING_TIME_FRACTION = 0.1  # Of the time limit, to start another round.

# The end of the rounds.
_BEST_PLAN_FRACTION = 0.5  # Of the search stage, if alternatives are requested too.
_RARE_OUTCOME_END_FRACTION = 0.55  # Of the time limit, if importance sampling must follow.
_UNREACHABLE_END_FRACTION = 0.2  # Of the time limit, for `stop_if_unreachable`.

_MAX_RESERVE_DIVISOR = 3  # A slow final evaluation may reserve up to a third of the remaining time.


class LocalSearch(SearchAlgorithm):
    """Rounds of annealing and hill climbing, followed by a search for alternatives and by backward elimination.

    A subclass can put other work between the rounds by overriding `_search_best_plan`.

    Args:
        problem: The search problem.
        initial_plans: The plans to start from, of which at least one must be feasible.
    """

    def __init__(self, problem: SearchProblem, initial_plans: InitialPlans) -> None:
        _reserve_final_evaluation_time(problem)
        self._problem = problem
        self._optimizer = MultiStartOptimizer(problem, initial_plans.feasible)
        self._stop_if_unreachable = problem.stop_if_unreachable and problem.objective.requires_all_goals_reachable
        self._planned_end_fraction = SEARCH_END_FRACTION * self._get_rounds_fraction()
        if problem.has_tight_bounds and _needs_refinement(problem):
            self._planned_end_fraction = min(self._planned_end_fraction, _RARE_OUTCOME_END_FRACTION)
        self._end_fraction = self._planned_end_fraction

        option_count = max(sum(problem.space.option_counts) - problem.space.gene_count, _MIN_OPTION_COUNT)
        self._full_move_count = float(_FULL_MOVES_PER_OPTION * option_count)
        short_move_count = max(
            _MIN_MOVES_PER_OPTION * option_count, _FIRST_ROUND_SECONDS / self._optimizer.move_seconds
        )
        self._move_count = min(self._full_move_count, short_move_count)
        self._has_allocated_all = False  # Whether the last round was given all the remaining budget.
        self._best_violation = math.inf
        self._best_score = -math.inf
        self._stalled_round_count = 0

    @property
    @override
    def session(self) -> ScoringSession | None:
        return self._optimizer.session

    @property
    @override
    def incumbent(self) -> States:
        return self._optimizer.incumbent

    @property
    @override
    def is_complete(self) -> bool:
        return False

    @cached_property
    @override
    def relaxation(self) -> Relaxation | None:
        if self._problem.settings.method not in ("auto", "exact"):
            return None
        return build_relaxation(self._problem, self._allocate_relaxation_seconds())

    @override
    def run(self) -> Iterator[None]:
        yield from self._search_best_plan()
        if self.is_complete:
            return
        yield from self._search_alternatives()
        if self._optimizer.uses_hill_climbing:
            yield from remove_redundant_actions(self._problem, self._get_session())

    def _get_rounds_fraction(self) -> float:
        """Return the fraction of the search stage that the rounds may use."""
        return _BEST_PLAN_FRACTION if self._problem.settings.top > 1 else 1.0

    def _allocate_relaxation_seconds(self) -> float:
        """Return the time limit for building the relaxation."""
        return self._problem.budget.allocate_seconds(BOUND_TIME_FRACTION)

    def _search_best_plan(self) -> Iterator[None]:
        """Run rounds until a stopping rule holds."""
        while True:
            yield from self._run_round()
            if self._should_stop():
                return

    def _get_session(self) -> ScoringSession:
        """Return the session, which exists after the first round."""
        assert self._optimizer.session
        return self._optimizer.session

    def _get_remaining_budget(self, end_fraction: float) -> tuple[float, float]:
        """Return the seconds and the evaluations until `end_fraction`. The search stage has all the evaluations."""
        budget = self._problem.budget
        evaluation_fraction = end_fraction / SEARCH_END_FRACTION
        return budget.get_remaining_seconds(end_fraction), budget.get_remaining_evaluations(evaluation_fraction)

    def _run_round(self) -> Iterator[None]:
        """Run one round, and update the length of the next one and the state of the stopping rules."""
        optimizer = self._optimizer
        seconds, evaluations = self._get_remaining_budget(self._end_fraction)
        affordable_move_count = min(seconds / optimizer.move_seconds, evaluations / optimizer.chain_count)
        growth = _ROUND_GROWTH if self._move_count >= self._full_move_count else _EARLY_ROUND_GROWTH
        # A round takes all that remains unless the next one fits as well.
        self._has_allocated_all = affordable_move_count < (1 + growth) * self._move_count
        fraction = 1.0 if self._has_allocated_all else self._move_count / affordable_move_count
        yield from optimizer.run_round(seconds * fraction, evaluations * fraction, self._stop_if_unreachable)
        self._move_count *= growth
        self._record_improvement()
        self._end_fraction = self._choose_end_fraction()

    def _record_improvement(self) -> None:
        """Compare the incumbent with that of the earlier rounds, and update the count of stalled rounds."""
        archive = self._get_session().archive
        if archive.is_empty:
            return
        scores = archive.select_best().scores
        violation = scores.violation.item()
        score = scores.score.item()
        has_better_score = violation == self._best_violation and score - _MIN_IMPROVEMENT > self._best_score
        if violation < self._best_violation or has_better_score:
            self._best_violation = violation
            self._best_score = score
            self._stalled_round_count = 0
        else:
            self._stalled_round_count += 1

    def _choose_end_fraction(self) -> float:
        """Return the fraction of the budget at which the rounds end, given what they have found."""
        scorer = self._get_session().scorer
        end_fraction = self._planned_end_fraction
        has_rare_success = self._problem.objective.is_conjunctive and self._optimizer.is_success_rare
        if has_rare_success or scorer.refinement_seconds > 0:
            end_fraction = min(end_fraction, _RARE_OUTCOME_END_FRACTION)
        if self._stop_if_unreachable and not scorer.has_seen_success:
            end_fraction = min(end_fraction, _UNREACHABLE_END_FRACTION)
        return end_fraction

    def _should_stop(self) -> bool:
        """Return whether the rounds have stalled, or the remaining budget is too small for another."""
        seconds, evaluations = self._get_remaining_budget(self._end_fraction)
        is_out_of_time = seconds < _MIN_REMAINING_TIME_FRACTION * self._problem.budget.seconds
        is_out_of_evaluations = self._has_allocated_all and evaluations < math.inf
        return is_out_of_time or is_out_of_evaluations or self._stalled_round_count >= _MAX_STALLED_ROUNDS

    def _search_alternatives(self) -> Iterator[None]:
        """Run diversification rounds, in which each chain seeks one more of the requested plans."""
        optimizer = self._optimizer
        archive = self._get_session().archive
        max_move_count = _MAX_DIVERSIFICATION_MOVES_PER_OPTION * sum(self._problem.space.option_counts)
        known_counts = range(1, self._problem.settings.top, optimizer.chain_count)
        for round_index, known_count in enumerate(known_counts):
            seconds, evaluations = self._get_remaining_budget(SEARCH_END_FRACTION)
            if (
                archive.is_empty
                or not seconds
                or evaluations <= _MIN_DIVERSIFICATION_EVALUATIONS * optimizer.chain_count
            ):
                return
            affordable_move_count = min(seconds / optimizer.move_seconds, evaluations)
            fraction = min(1 / (len(known_counts) - round_index), max_move_count / affordable_move_count)
            known_plans = archive.select_best(known_count).plans
            yield from optimizer.run_diversification_round(known_plans, seconds * fraction, evaluations * fraction)


def _reserve_final_evaluation_time(problem: SearchProblem) -> None:
    """Withhold time from the search if the final evaluation of a large mission needs more than its usual fraction."""
    budget = problem.budget
    if not budget.includes_final_evaluation:
        return
    required_seconds = problem.engine.estimate_min_evaluation_seconds(len(problem.objective.predicates))
    missing_seconds = max(required_seconds - FINAL_EVALUATION_TIME_FRACTION * budget.seconds, 0.0)
    remaining_seconds = max(budget.seconds - budget.elapsed_seconds, 0.0)
    budget.reserve_seconds(min(missing_seconds, remaining_seconds / _MAX_RESERVE_DIVISOR))


def _needs_refinement(problem: SearchProblem) -> bool:
    """Test on the cheapest plan whether the constraints will need importance sampling."""
    scorer = problem.create_scorer(choose_heuristic_fidelity(problem))
    scorer.score_plans(problem.space.decode_plans(problem.space.cheapest_plan_batch))
    return scorer.refinement_seconds > 0
