"""Makes the set-up of a method, which has no intermediate result, end on a request to stop."""

from collections.abc import Callable
from time import perf_counter
from typing import override

from stratagem.agent.errors import Cancelled
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import CancellationToken, raise_if_cancelled

_MIN_SET_UP_SECONDS = 0.25  # A shorter set-up always completes, so that a small mission keeps its exact method.


class _SetUpToken(CancellationToken):
    """A token that is cancelled if `parent` is or, after `_MIN_SET_UP_SECONDS`, if `parent` has a stop request."""

    def __init__(self, parent: CancellationToken) -> None:
        super().__init__()
        self._parent = parent
        self._earliest_stop_time = perf_counter() + _MIN_SET_UP_SECONDS

    @property
    @override
    def is_cancelled(self) -> bool:
        parent = self._parent
        return parent.is_cancelled or (parent.is_stop_requested and perf_counter() >= self._earliest_stop_time)


def run_set_up[Result](job: Callable[[], Result], budget: ComputeBudget) -> Result | None:
    """Return the result of `job`, or None if a stop request on `budget` interrupted it at a `raise_if_cancelled`."""
    try:
        return _SetUpToken(budget.token).run(job)
    except Cancelled:
        raise_if_cancelled()
        return None
