"""gRPC calls with round-robin failover between replicas, and exponential backoff with jitter.

A call that fails with a transient error is sent to the next replica. After each full round of failures the client
sleeps, until its retry timeout expires. Retries are safe because every write carries an idempotency key. A client that
has never had a response makes only one round, so that a wrong address fails at once.

Requests are given as keyword arguments for `encode_message`, and responses are returned as by `decode_message`.
"""

import random
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import grpc

from stratagem.services.client.credentials import Credentials
from stratagem.services.error_mapping import convert_rpc_error, is_retryable, is_server_response
from stratagem.services.grpc_config import RPCS, Rpc
from stratagem.services.proto_conversion import decode_message, encode_message

_BASE_BACKOFF_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_DOUBLINGS = 10
_MIN_JITTER_FACTOR = 0.5
# A stream that stayed open this long was connected: the time exceeds gRPC's connection timeout.
_ESTABLISHED_STREAM_SECONDS = 30


def generate_request_id() -> str:
    """Return a new idempotency key."""
    return uuid.uuid4().hex


@dataclass
class RetryState:
    """The failures of one request so far.

    Attributes:
        replica_index: The replica of the current attempt.
        failure_count: The number of failed attempts.
        deadline: The `time.monotonic` at which retrying ends. The first failure sets it.
    """

    replica_index: int
    failure_count: int = 0
    deadline: float | None = None


class Connection:
    """Channels to the replicas of one service. Threads may share it.

    Args:
        addresses: HOST:PORT addresses, separated by commas.
        credentials: The token and TLS configuration for all replicas.
        retry_timeout_seconds: The time for which one request is retried after its first failure.
    """

    def __init__(self, addresses: str, credentials: Credentials, retry_timeout_seconds: float) -> None:
        self._metadata = credentials.build_metadata()
        self._addresses = [address.strip() for address in addresses.split(",")]
        self._channels = [credentials.create_channel(address) for address in self._addresses]
        self._retry_timeout_seconds = retry_timeout_seconds
        self._replica_index = 0
        self._has_received_response = False
        self._stubs: dict[tuple[int, str], Any] = {}

    def close(self) -> None:
        """Close all channels."""
        for channel in self._channels:
            channel.close()

    def call_unary(self, rpc_name: str, /, **fields: object) -> Any:
        """Send one request, with retries, and return its response. A `request_id` field is filled in.

        Raises:
            StratagemError: The server rejected the request, or the retries ran out.
        """
        rpc = RPCS[rpc_name]
        if "request_id" in rpc.request_type.DESCRIPTOR.fields_by_name:
            fields["request_id"] = generate_request_id()
        request = encode_message(rpc.request_type, **fields)
        retry_state = self.create_retry_state()
        while True:
            try:
                response = self._get_stub(rpc)(request, metadata=self._metadata)
            except grpc.RpcError as rpc_error:
                self.prepare_retry(rpc_error, retry_state)
            else:
                self._has_received_response = True
                return decode_message(response)

    def call_streaming(self, rpc_name: str, get_fields: Callable[[], dict[str, object]]) -> Iterator[Any]:
        """Yield the responses of a server stream, and reopen it after a transient error.

        Args:
            rpc_name: The method.
            get_fields: Returns the request's fields. It is called for each attempt, so it can advance a cursor.

        Raises:
            StratagemError: The server rejected the request, or the retries ran out.
        """
        rpc = RPCS[rpc_name]
        retry_state = self.create_retry_state()
        while True:
            start_time = time.monotonic()
            try:
                for response in self.open_stream(rpc, encode_message(rpc.request_type, **get_fields())):
                    retry_state = self.create_retry_state()
                    yield response
            except grpc.RpcError as rpc_error:
                # After a long idle period this is a new outage, which gets the full retry timeout.
                if time.monotonic() - start_time > _ESTABLISHED_STREAM_SECONDS:
                    retry_state = self.create_retry_state()
                self.prepare_retry(rpc_error, retry_state)
            else:
                return

    def open_stream(self, rpc: Rpc, request: Any) -> Iterator[Any]:
        """Start one attempt at a streaming call, and return its responses. Closing the iterator cancels the call.

        Args:
            rpc: The method.
            request: The request message or, for a bidirectional stream, an iterator of them.

        Returns:
            An iterator that raises `grpc.RpcError` if the call fails.
        """
        return self._decode_responses(self._get_stub(rpc)(request, metadata=self._metadata))

    def create_retry_state(self) -> RetryState:
        """Return the state of a request that has not failed yet."""
        return RetryState(self._replica_index)

    def prepare_retry(self, rpc_error: grpc.RpcError, state: RetryState) -> None:
        """Record a failed attempt in `state`, switch to the next replica, and back off after each full round.

        Raises:
            StratagemError: The converted `rpc_error`, if it is permanent or the retries have run out.
        """
        state.failure_count += 1
        if state.deadline is None:
            state.deadline = time.monotonic() + self._retry_timeout_seconds
        if is_server_response(rpc_error):
            self._has_received_response = True
        error = convert_rpc_error(rpc_error, self._addresses[state.replica_index])
        replica_count = len(self._addresses)
        has_untried_replica = state.failure_count < replica_count
        may_wait = self._has_received_response and time.monotonic() < state.deadline
        if not (is_retryable(error) and (has_untried_replica or may_wait)):
            raise error from None

        state.replica_index = (state.replica_index + 1) % replica_count
        self._replica_index = state.replica_index
        if state.failure_count % replica_count == 0:
            time.sleep(_sample_backoff_seconds(state.failure_count // replica_count))

    def _decode_responses(self, call: Any) -> Iterator[Any]:
        """Yield the decoded responses of a streaming call, and cancel it if the reader stops early."""
        try:
            for response in call:
                self._has_received_response = True
                yield decode_message(response)
        finally:
            call.cancel()

    def _get_stub(self, rpc: Rpc) -> Any:
        """Return the callable for `rpc` on the current replica."""
        replica_index = self._replica_index
        key = (replica_index, rpc.name)
        if key not in self._stubs:
            self._stubs[key] = _create_stub(self._channels[replica_index], rpc)
        return self._stubs[key]


class BidirectionalStream:
    """A bidirectional call with one response for each request, which reopens itself after a transient error.

    Only one request is in flight at a time, so a failure leaves exactly one to resend.
    """

    def __init__(self, connection: Connection, rpc_name: str) -> None:
        self._connection = connection
        self._rpc = RPCS[rpc_name]
        self._requests = SimpleQueue[Any]()  # None ends the stream.
        self._responses: Iterator[Any] | None = None

    def send_request(self, **fields: object) -> Any:
        """Send one request, with retries, and return its response.

        Raises:
            StratagemError: The server ended the stream with a permanent error, or the retries ran out.
        """
        request = encode_message(self._rpc.request_type, **fields)
        retry_state = self._connection.create_retry_state()
        while True:
            if self._responses is None:
                self._requests = SimpleQueue()
                self._responses = self._connection.open_stream(self._rpc, iter(self._requests.get, None))
            self._requests.put(request)
            try:
                return next(self._responses)
            except grpc.RpcError as rpc_error:
                self.close()
                self._connection.prepare_retry(rpc_error, retry_state)

    def close(self) -> None:
        """End the current call, if there is one."""
        self._requests.put(None)
        self._responses = None


def _create_stub(channel: grpc.Channel, rpc: Rpc) -> Any:
    """Return the callable that sends `rpc` on `channel`."""
    arguments = (rpc.path, rpc.request_type.SerializeToString, rpc.response_type.FromString)
    if rpc.streams_requests:
        return channel.stream_stream(*arguments)
    if rpc.streams_responses:
        return channel.unary_stream(*arguments)
    return channel.unary_unary(*arguments)


def _sample_backoff_seconds(round_count: int) -> float:
    """Return the pause after `round_count` rounds in which every replica failed."""
    seconds = min(_BASE_BACKOFF_SECONDS * 2.0 ** min(round_count, _MAX_BACKOFF_DOUBLINGS), _MAX_BACKOFF_SECONDS)
    return random.uniform(_MIN_JITTER_FACTOR, 1) * seconds
