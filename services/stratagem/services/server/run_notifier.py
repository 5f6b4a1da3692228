"""In-process publish-subscribe that wakes the `WatchRun` streams of a run when this server has written to it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class RunNotifier:
    """Events by tenant and run id. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self._events_by_run: dict[tuple[str, str], set[asyncio.Event]] = defaultdict(set)

    @contextmanager
    def subscribe_to_run(self, tenant: str, run_id: str) -> Iterator[asyncio.Event]:
        """Return an event that each notification sets for the duration of the block. The subscriber clears it."""
        event = asyncio.Event()
        events = self._events_by_run[tenant, run_id]
        events.add(event)
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._events_by_run[tenant, run_id]

    def notify_run(self, tenant: str, run_id: str) -> None:
        """Wake the subscribers of one run."""
        for event in self._events_by_run.get((tenant, run_id), ()):
            event.set()

    def notify_all(self) -> None:
        """Wake every subscriber."""
        for tenant, run_id in self._events_by_run:
            self.notify_run(tenant, run_id)
