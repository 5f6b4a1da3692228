"""Cooperative cancellation of a request that runs on another thread."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from threading import Event
from time import perf_counter

from stratagem.agent.errors import Cancelled

# Of the time until the caller's deadline. The rest is for the final evaluation and for sending the response.
_COMPUTE_TIME_FRACTION = 0.7

_current_token: ContextVar[CancellationToken | None] = ContextVar("cancellation_token", default=None)


class CancellationToken:
    """The deadline and cancellation state of one request.

    There are two levels. After `request_stop`, a search returns its incumbent plan. After `cancel`, nobody waits for
    a result, and `raise_if_cancelled` also interrupts work that has no result to return.

    Args:
        timeout_seconds: The time until the caller's deadline, or None without a deadline.
        max_seconds: An upper limit on `available_seconds`, whatever the deadline.
        stop_event: An event whose `set` acts as `request_stop`; by default a new one.
    """

    def __init__(
        self, timeout_seconds: float | None = None, max_seconds: float = math.inf, stop_event: Event | None = None
    ) -> None:
        self._deadline = math.inf if timeout_seconds is None else perf_counter() + timeout_seconds
        self._max_seconds = max_seconds
        self._stop_event = stop_event or Event()
        self._is_cancelled = False

    @property
    def available_seconds(self) -> float:
        """The time that a computation may take from now, so that its response meets the deadline."""
        return min(_COMPUTE_TIME_FRACTION * (self._deadline - perf_counter()), self._max_seconds)

    @property
    def is_stop_requested(self) -> bool:
        """Whether `request_stop` or `cancel` was called."""
        return self._stop_event.is_set()

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel` was called."""
        return self._is_cancelled

    def request_stop(self) -> None:
        """Ask the computation to finish with the best result that it has."""
        self._stop_event.set()

    def cancel(self) -> None:
        """Ask the computation to finish without a result."""
        self._is_cancelled = True
        self.request_stop()

    def wait_for_stop(self, timeout_seconds: float) -> bool:
        """Block until a stop is requested or `timeout_seconds` have passed, and return `is_stop_requested`."""
        return self._stop_event.wait(timeout_seconds)

    def run[Result](self, job: Callable[[], Result]) -> Result:
        """Call `job` with this token as the one that `raise_if_cancelled` checks, and return its result."""
        previous = _current_token.set(self)
        try:
            return job()
        finally:
            _current_token.reset(previous)


type CancelArgument = Event | CancellationToken | None
"""What the `cancel` argument of a public method accepts."""


def convert_to_token(cancel: CancelArgument) -> CancellationToken:
    """Return the token for the `cancel` argument of a public method."""
    if isinstance(cancel, CancellationToken):
        return cancel
    return CancellationToken(stop_event=cancel)


def raise_if_cancelled() -> None:
    """Interrupt long work that has no `ComputeBudget`, such as parsing. Call it only before any state has changed.

    Raises:
        Cancelled: The token of the enclosing `CancellationToken.run` was cancelled.
    """
    token = _current_token.get()
    if token is not None and token.is_cancelled:
        raise Cancelled("the request was cancelled before it changed anything; send it again")
