"""Bounded thread pools with admission control (the bulkhead pattern).

Each kind of call has a pool of its own, so that a backlog of one kind cannot delay the others. A pool whose threads and
queue are full rejects further calls at once.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Condition, get_native_id
from time import monotonic

from stratagem.agent.errors import Overloaded
from stratagem.agent.runtime.cancellation import CancellationToken

_MAX_ADMITTED_BYTES = 256 * 2**20  # The total size of the requests in one limiter.
_LOW_PRIORITY_NICENESS = 10
_LEASE_SECONDS = 0.01


class ConcurrencyLimiter:
    """Limits the number and total size of concurrent calls. Only the event loop's thread may admit calls.

    Args:
        name: The kind of call, as a plural noun, for metrics and errors.
        max_call_count: The maximum number of calls that are admitted at a time.
    """

    def __init__(self, name: str, max_call_count: int) -> None:
        self.name = name
        self._max_call_count = max_call_count
        self._call_count = 0
        self._byte_count = 0

    def get_call_count(self) -> int:
        """Return the number of admitted calls, whether running or queued."""
        return self._call_count

    @contextmanager
    def admit_call(self, request_bytes: int = 0) -> Iterator[None]:
        """Count one call with a request of `request_bytes` for the duration of the block.

        Raises:
            Overloaded: The call would exceed either limit.
        """
        if self._call_count >= self._max_call_count or self._byte_count + request_bytes > _MAX_ADMITTED_BYTES:
            raise Overloaded(f"the server is at its limit of concurrent {self.name}; retry later")
        self._call_count += 1
        self._byte_count += request_bytes
        try:
            yield
        finally:
            self._call_count -= 1
            self._byte_count -= request_bytes


class WorkerPool(ConcurrencyLimiter):
    """A thread pool that admits as many calls as it has threads and queue slots.

    Args:
        name: The kind of call, as a plural noun, for metrics, errors and thread names.
        thread_count: The maximum number of running calls.
        queue_length: The maximum number of waiting calls.
        is_low_priority: Whether the operating system should prefer other threads to this pool's.
    """

    def __init__(self, name: str, thread_count: int, queue_length: int, is_low_priority: bool = False) -> None:
        super().__init__(name, thread_count + queue_length)
        initializer = _lower_thread_priority if is_low_priority else None
        self._executor = ThreadPoolExecutor(thread_count, name, initializer)
        self._lease = _ExpiringLock(_LEASE_SECONDS)

    async def run_job[Result](self, job: Callable[[], Result], token: CancellationToken) -> Result:
        """Run `job` on a worker thread under `token`, and return its result.

        A thread cannot be interrupted. If the awaiting task is cancelled, this cancels `token` and waits for the job
        to end, so that the call stays admitted for as long as it uses a thread.
        """
        future = self._executor.submit(self._run_under_lease, job, token)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            token.cancel()
            if not future.cancel():
                with suppress(Exception):
                    await asyncio.wrap_future(future)
            raise

    def close(self) -> None:
        """Discard the queued jobs, and wait for the running ones."""
        self._executor.shutdown(cancel_futures=True)

    def _run_under_lease[Result](self, job: Callable[[], Result], token: CancellationToken) -> Result:
        """Run short jobs one at a time, which is faster than letting them contend for the GIL. Long ones overlap."""
        expiry_time = self._lease.acquire_lease()
        try:
            return token.run(job)
        finally:
            self._lease.release_lease(expiry_time)


class _ExpiringLock:
    """A lease: a mutex that its holder loses after `lease_seconds`, even without releasing it."""

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._condition = Condition()
        self._expiry_time = 0.0

    def acquire_lease(self) -> float:
        """Wait until the current lease ends, take a new one, and return its expiry time, which identifies it."""
        with self._condition:
            while (remaining_seconds := self._expiry_time - monotonic()) > 0:
                self._condition.wait(remaining_seconds)
            self._expiry_time = monotonic() + self._lease_seconds
            return self._expiry_time

    def release_lease(self, expiry_time: float) -> None:
        """End the lease with `expiry_time`, unless another has replaced it."""
        with self._condition:
            if self._expiry_time == expiry_time:
                self._expiry_time = 0.0
                self._condition.notify()


def _lower_thread_priority() -> None:
    """Lower the calling thread's priority on Linux. On other systems a priority applies to the entire process."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, get_native_id(), _LOW_PRIORITY_NICENESS)
