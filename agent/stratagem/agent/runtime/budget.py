"""Hierarchical compute budgets: when an anytime algorithm must stop.

A budget ends after a wall-clock time, after a number of evaluations (plans scored or blocks of rollouts), or on
cancellation. An *untimed* budget has only an evaluation limit. Its decisions never read the clock, so a seed gives the
same result on every machine; its `seconds` then only sizes work through the cost model's estimates.
"""

import math
from copy import copy
from threading import Event
from time import perf_counter

from stratagem.agent.runtime.cancellation import CancellationToken

DEFAULT_SECONDS = 1.0
_MIN_REQUEST_SECONDS = 1e-3  # Granted even after the caller's deadline.
_MIN_SUB_BUDGET_SECONDS = 1e-6
_MAX_TASK_SECONDS = 10.0  # For a task that cannot be interrupted.
# Where few moves are feasible, few attempts lead to an evaluation, so the attempts must also exhaust the budget.
_ATTEMPTS_PER_EVALUATION = 8
_NEXT_EVALUATION_WEIGHT = 0.999  # Makes `progress` reach 1 as soon as less than one evaluation remains.


class ComputeBudget:
    """The time and evaluations that one request, or one stage of it, may use. Its clock starts at construction.

    One thread uses a budget. Each worker thread gets its own from `create_stage_budget`.

    Args:
        seconds: The time limit. It defaults to `DEFAULT_SECONDS`, unless `max_evaluations` is given.
        max_evaluations: The evaluation limit, or None for none.
        token: The request's cancellation token, whose deadline shortens `seconds`.
        includes_final_evaluation: Whether this budget also pays for evaluating the resulting plan.
    """

    def __init__(
        self,
        seconds: float | None = None,
        max_evaluations: float | None = None,
        token: CancellationToken | None = None,
        *,
        includes_final_evaluation: bool = True,
    ) -> None:
        self._start_time = perf_counter()
        self._token = token or CancellationToken()
        self._is_timed = seconds is not None or max_evaluations is None
        self._nominal_seconds = seconds or DEFAULT_SECONDS
        available_seconds = max(self._token.available_seconds, _MIN_REQUEST_SECONDS)
        self._seconds = min(self._nominal_seconds, available_seconds)
        # An untimed budget ignores `seconds`, but it must still end before the caller's deadline.
        self._stop_time = math.inf if self._is_timed else self._start_time + available_seconds
        self._stop_events: tuple[Event, ...] = ()
        self._max_evaluations = max_evaluations or math.inf
        self._evaluation_count = 0
        self._attempt_count = 0
        self._reserved_seconds = 0.0
        self._includes_final_evaluation = includes_final_evaluation
        self._parent: ComputeBudget | None = None

    @property
    def token(self) -> CancellationToken:
        """The request's cancellation token."""
        return self._token

    @property
    def is_timed(self) -> bool:
        """Whether the clock ends this budget."""
        return self._is_timed

    @property
    def seconds(self) -> float:
        """The total time. It is finite in an untimed budget too, where it only sizes work."""
        return self._seconds

    @property
    def nominal_seconds(self) -> float:
        """The request's time limit before its deadline shortened it, for choices that a replay must reproduce."""
        return self._nominal_seconds

    @property
    def elapsed_seconds(self) -> float:
        """The wall-clock time since construction."""
        return perf_counter() - self._start_time

    @property
    def reserved_seconds(self) -> float:
        """The time that `reserve_seconds` withholds from the search."""
        return self._reserved_seconds

    @property
    def includes_final_evaluation(self) -> bool:
        """Whether the final evaluation of the resulting plan is paid from this budget."""
        return self._includes_final_evaluation

    @property
    def max_evaluations(self) -> float:
        """The evaluation limit, which may be infinite."""
        return self._max_evaluations

    @property
    def evaluation_count(self) -> int:
        """The evaluations recorded on this budget and on its sub-budgets."""
        return self._evaluation_count

    @property
    def is_stopped(self) -> bool:
        """Whether a stop was requested, or an untimed budget has reached the caller's deadline."""
        if self._token.is_stop_requested or perf_counter() > self._stop_time:
            return True
        return any(map(Event.is_set, self._stop_events))

    @property
    def progress(self) -> float:
        """The fraction used of the time or of the evaluations, whichever is larger. It is 1 or more at the end."""
        if self.is_stopped or self._max_evaluations < 1:
            return 1.0
        work = max(self._evaluation_count + _NEXT_EVALUATION_WEIGHT, self._attempt_count / _ATTEMPTS_PER_EVALUATION)
        time_fraction = self.elapsed_seconds / self._seconds if self._is_timed else 0.0
        return max(time_fraction, work / self._max_evaluations)

    @property
    def is_exhausted(self) -> bool:
        """Whether the time or the evaluations are used up, or the budget is stopped."""
        return self.progress >= 1

    def record_evaluations(self, count: int) -> None:
        """Charge `count` evaluations to this budget, and to those that it is a sub-budget of."""
        self._evaluation_count += count
        if self._parent is not None:
            self._parent.record_evaluations(count)

    def record_attempts(self, count: int) -> None:
        """Charge `count` attempted moves, feasible or not, to the `progress` of this budget alone."""
        self._attempt_count += count

    def reserve_seconds(self, seconds: float) -> None:
        """Withhold `seconds` from `get_remaining_seconds` for a slow final evaluation, replacing any earlier amount."""
        self._reserved_seconds = seconds

    def get_remaining_evaluations(self, fraction: float = 1.0) -> float:
        """Return the evaluations that remain until `fraction` of the limit is used."""
        return max(0.0, self._max_evaluations * fraction - self._evaluation_count)

    def get_remaining_seconds(self, fraction: float = 1.0) -> float:
        """Return the time until `fraction` of the unreserved time is used: 0 if stopped, else infinite if untimed."""
        if self.is_stopped:
            return 0.0
        if not self._is_timed:
            return math.inf
        return max(0.0, fraction * (self._seconds - self._reserved_seconds) - self.elapsed_seconds)

    def is_past_time_fraction(self, fraction: float) -> bool:
        """Return whether `fraction` of the unreserved time is used, or the budget is stopped."""
        return self.get_remaining_seconds(fraction) == 0

    def allocate_seconds(self, fraction: float) -> float:
        """Return the time for a task that cannot be interrupted: `fraction` of the total, or 0 if stopped."""
        if self.is_stopped:
            return 0.0
        return min(fraction * self._seconds, _MAX_TASK_SECONDS)

    def estimate_max_evaluations(self, seconds_per_plan: float, fraction: float) -> float:
        """Return how many plans fit both in `fraction` of the total time and in the remaining evaluations."""
        affordable_count = fraction * self._seconds / seconds_per_plan if self._is_timed else math.inf
        return min(self.get_remaining_evaluations(), affordable_count)

    def create_sub_budget(
        self, fraction: float, *, overhead_seconds: float = 0.0, min_evaluations: float = 0.0
    ) -> ComputeBudget:
        """Return a budget for `fraction` of what remains. Its evaluations are charged to this one too.

        Args:
            fraction: The fraction of the remaining time and of the remaining evaluations.
            overhead_seconds: Time to subtract, for work that follows the end of the sub-budget.
            min_evaluations: A lower limit on the sub-budget's evaluations.
        """
        seconds = fraction * self._seconds
        if self._is_timed:
            seconds = fraction * self.get_remaining_seconds() - overhead_seconds
        max_evaluations = max(fraction * self.get_remaining_evaluations(), min_evaluations)
        sub_budget = copy(self)
        sub_budget._reset_limits(seconds, max_evaluations, parent=self)  # noqa: SLF001
        return sub_budget

    def create_stage_budget(
        self, seconds: float, max_evaluations: float, stop_event: Event | None = None
    ) -> ComputeBudget:
        """Return a budget with the given limits that stops with this one, but counts its evaluations separately.

        It suits a worker thread, or a stage whose evaluations have another unit.

        Args:
            seconds: The time limit. An untimed budget ignores it.
            max_evaluations: The evaluation limit, which may be infinite.
            stop_event: An event that stops the new budget without stopping this one.
        """
        stage_budget = copy(self)
        stage_budget._reset_limits(seconds if self._is_timed else self._seconds, max_evaluations, None, stop_event)  # noqa: SLF001
        return stage_budget

    def _reset_limits(
        self, seconds: float, max_evaluations: float, parent: ComputeBudget | None, stop_event: Event | None = None
    ) -> None:
        """Turn a copy of a budget into an unused one with the given limits."""
        self._start_time = perf_counter()
        self._seconds = max(seconds, _MIN_SUB_BUDGET_SECONDS)
        self._max_evaluations = max_evaluations
        self._evaluation_count = 0
        self._attempt_count = 0
        self._reserved_seconds = 0.0
        self._includes_final_evaluation = False
        self._parent = parent
        if stop_event is not None:
            self._stop_events += (stop_event,)
