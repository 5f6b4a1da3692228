"""Splits the moves of an annealing stage into kernel calls that are short enough to stop in time."""

from collections.abc import Iterator
from time import perf_counter
from typing import NamedTuple

from stratagem.agent.runtime.budget import ComputeBudget

_BATCHES_PER_STAGE = 24  # Unless the limits below give more or fewer.
_MIN_BATCH_SECONDS = 0.0007
_MAX_BATCH_SECONDS = 0.008
_FIRST_TIMED_BATCH_SIZE = 8
_MAX_UNTIMED_BATCH_SIZE = 2000
_MAX_BATCH_GROWTH = 6
_MAX_BATCH_FRACTION = 0.2


class MoveBatch(NamedTuple):
    """One kernel call.

    Attributes:
        attempt_count: The number of moves to attempt.
        progress: The fraction of the stage's budget that is used before the call.
        fraction: The estimated fraction of the stage's budget that the call will use.
    """

    attempt_count: int
    progress: float
    fraction: float


def iterate_move_batches(budget: ComputeBudget) -> Iterator[MoveBatch]:
    """Yield batches until `budget` is exhausted. The caller runs each one, and records its evaluations.

    Under a timed budget, the size of a batch adapts to the time that the last one took. Otherwise the sizes do not
    depend on the clock.
    """
    batch_size: float = _FIRST_TIMED_BATCH_SIZE if budget.is_timed else _MAX_UNTIMED_BATCH_SIZE
    time_fraction = 0.0
    while (progress := budget.progress) < 1:
        max_size = min(budget.max_evaluations / _BATCHES_PER_STAGE, budget.get_remaining_evaluations())
        attempt_count = max(1, int(min(batch_size, max_size)))
        fraction = min(max(time_fraction, attempt_count / budget.max_evaluations), _MAX_BATCH_FRACTION)
        start_time = perf_counter()
        yield MoveBatch(attempt_count, progress, fraction)
        budget.record_attempts(attempt_count)
        if budget.is_timed:
            elapsed_seconds = perf_counter() - start_time
            target_seconds = min(
                max(budget.seconds / _BATCHES_PER_STAGE, _MIN_BATCH_SECONDS),
                _MAX_BATCH_SECONDS,
                budget.get_remaining_seconds(),
            )
            growth = min(target_seconds / elapsed_seconds, _MAX_BATCH_GROWTH)
            batch_size = attempt_count * growth
            time_fraction = elapsed_seconds * growth / budget.seconds
