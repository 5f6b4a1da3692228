"""The objective function of a search stage: scores plans, charges them to the budget, and archives the best."""

from stratagem.agent.inference.fidelity import Fidelity
from stratagem.agent.inference.mean_field import LANE_COUNT
from stratagem.agent.runtime.arrays import States
from stratagem.agent.search.problem import SEARCH_END_FRACTION, SearchProblem
from stratagem.agent.search.scoring.score_table import ScoredPlans, concatenate_scored_plans

_BATCH_SECONDS = 0.003  # Between two checks of the budget.
_MAX_BATCH_ELEMENTS = 2**21  # Of the plan matrices and the outputs together.
_MAX_BATCH_SIZE = 4096
_MIN_SUCCESS_COUNT = 20  # With fewer successful scenarios, the ranking of plans is mostly noise.


class ScoringSession:
    """One scorer with the archive of its best plans, for a part of the search's budget.

    Args:
        problem: The search problem, whose budget is charged.
        fidelity: The inference method and the sample counts.
        end_fraction: The fraction of the budget at which the session is over.

    Attributes:
        fidelity: The constructor's argument.
        scorer: The scorer. Calling it directly bypasses the budget and the archive.
        archive: The best plans so far.
        batch_size: The number of plans that are scored between two checks of the budget.
    """

    def __init__(self, problem: SearchProblem, fidelity: Fidelity, end_fraction: float) -> None:
        self._problem = problem
        self._end_fraction = end_fraction
        self.fidelity = fidelity
        self.scorer = problem.create_scorer(fidelity)
        self.archive = problem.create_archive()
        self.batch_size = _choose_batch_size(problem, fidelity)

    @property
    def is_over(self) -> bool:
        """Whether the session's time or evaluations are used up."""
        return self._problem.budget.is_past_time_fraction(self._end_fraction) or self._remaining_evaluations < 1

    @property
    def incumbent(self) -> States | None:
        """The best plan [gene] so far; None if the archive is empty."""
        return None if self.archive.is_empty else self.archive.select_best().plans.ravel()

    def extend_until(self, end_fraction: float) -> None:
        """Move the end of the session to `end_fraction` of the budget."""
        self._end_fraction = end_fraction

    def score_plans(self, plans: States, *, ignores_time: bool = False) -> ScoredPlans:
        """Score and archive `plans` [plan, gene] in order until the session is over, and at least the first.

        Args:
            plans: One or more feasible plans.
            ignores_time: Whether to score them in one batch, so that only the evaluation limit can cut them short.

        Returns:
            The plans that were scored, which are a prefix of `plans`.
        """
        max_batch_size = len(plans) if ignores_time else self.batch_size
        batches: list[ScoredPlans] = []
        scored_count = 0
        while not batches or (scored_count < len(plans) and not self.is_over):
            batch_size = int(max(1, min(max_batch_size, self._remaining_evaluations)))
            batch = plans[scored_count : scored_count + batch_size]
            self._problem.budget.record_evaluations(len(batch))
            batches.append(ScoredPlans(batch, self.scorer.score_plans(self._problem.space.decode_plans(batch))))
            scored_count += len(batch)
        scored_plans = concatenate_scored_plans(batches)
        self.archive.add_plans(scored_plans)
        return scored_plans

    def is_success_too_rare(self, success_probability: float) -> bool:
        """Return whether too few of the session's scenarios would meet all goals to rank plans by them."""
        scenario_count = self.scorer.evaluator.scenario_count
        if not scenario_count or not self._problem.objective.is_conjunctive:
            return False
        return bool(success_probability * scenario_count < _MIN_SUCCESS_COUNT)

    @property
    def _remaining_evaluations(self) -> float:
        """The evaluations left. The stages after the search need time but no evaluations, so it may use them all."""
        fraction = self._end_fraction if self._end_fraction < SEARCH_END_FRACTION else 1.0
        return self._problem.budget.get_remaining_evaluations(fraction)


def _choose_batch_size(problem: SearchProblem, fidelity: Fidelity) -> int:
    """Return the largest batch that fits the limits on time and memory, but enough to fill the SIMD lanes."""
    output_elements = len(problem.query.constant) * fidelity.sample_count * fidelity.words_per_sample
    batch_size = min(
        _BATCH_SECONDS / problem.estimate_plan_seconds(fidelity),
        _MAX_BATCH_ELEMENTS / (output_elements + problem.space.plan_matrix_size),
        _MAX_BATCH_SIZE,
    )
    min_batch_size = LANE_COUNT // fidelity.sample_count if fidelity.method == "factored" else 1
    return max(int(batch_size), min_batch_size, 1)
