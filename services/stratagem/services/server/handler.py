"""The interface between the dispatcher and the functions that implement the RPCs.

A handler takes a `CallContext` and the request message, and runs on a worker thread. It returns the response's fields
by proto name or, for a server stream, an iterator of them. It reports an error by raising a `StratagemError`.
"""

from collections.abc import Callable, Mapping
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from stratagem.agent import LocalAgent
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.services.server.config import ServerSettings

ResponseFields = Mapping[str, object]


class PoolName(StrEnum):
    """The worker pools. The values are labels of the metric `stratagem_admitted`."""

    PLANS = "plans"
    """Long computations, at a low priority."""
    DECISIONS = "decisions"
    """Latency-sensitive computations."""
    READS = "reads"
    """Store accesses without computation."""


class CallStyle(Enum):
    """How the dispatcher drives a handler."""

    UNARY = auto()
    """One response for one request."""
    COMPUTED_STREAM = auto()
    """The handler returns an iterator, and occupies its pool until that ends."""
    POLLED_STREAM = auto()
    """The handler returns an iterator that yields empty fields while it has no update. Waiting needs no thread."""
    BIDIRECTIONAL_STREAM = auto()
    """The handler is called as a unary one, for each request of the stream."""


class CallContext(NamedTuple):
    """What a handler gets besides its request.

    Attributes:
        agent: The agent of the caller's tenant.
        token: The call's deadline and cancellation state.
        settings: The server's configuration.
    """

    agent: LocalAgent
    token: CancellationToken
    settings: ServerSettings


class Handler(NamedTuple):
    """The implementation of one RPC, with the pool that runs it."""

    function: Callable[[CallContext, Any], Any]
    pool: PoolName
    style: CallStyle = CallStyle.UNARY
