"""The gRPC interceptor that serves every call: authentication, admission control, dispatch to a thread, telemetry.

The dispatcher runs on the asyncio event loop, and handlers run on worker threads. Messages pass the loop as bytes, so a
large request is deserialized only after it has been admitted, and without blocking the loop.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any, override

import grpc
from google.protobuf.message import DecodeError

from stratagem.agent import Exhausted, InvalidInput, LocalAgent, StratagemError, Unauthenticated, Unavailable
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.services.error_mapping import convert_error_to_status
from stratagem.services.grpc_config import MAX_MESSAGE_BYTES, RPCS, Rpc
from stratagem.services.proto_conversion import encode_message
from stratagem.services.server.advisor_handlers import ADVISOR_HANDLERS
from stratagem.services.server.authentication import Authenticator
from stratagem.services.server.config import ServerSettings
from stratagem.services.server.handler import CallContext, CallStyle, PoolName, ResponseFields
from stratagem.services.server.planner_handlers import PLANNER_HANDLERS
from stratagem.services.server.run_handlers import RUN_HANDLERS
from stratagem.services.server.run_notifier import RunNotifier
from stratagem.services.server.solve_handlers import SOLVE_HANDLERS
from stratagem.services.server.telemetry import Telemetry
from stratagem.services.server.worker_pools import ConcurrencyLimiter, WorkerPool
from stratagem.services.stores.sql import SqlStore

type GrpcContext = grpc.aio.ServicerContext[Any, Any]

_HANDLERS = PLANNER_HANDLERS | SOLVE_HANDLERS | RUN_HANDLERS | ADVISOR_HANDLERS
_RPC_BY_PATH = {rpc.path: rpc for rpc in RPCS.values()}
_HEALTH_PATH_PREFIX = "/grpc.health.v1.Health/"
_UNKNOWN_METHOD_LABEL = "other"  # Callers must not be able to create metric labels.
_READ_THREAD_COUNT = 4
_MIN_READ_QUEUE_LENGTH = 1024
_POLL_INTERVAL_SECONDS = 0.5  # For the writes of other replicas. This server's writes wake a watcher at once.

_logger = logging.getLogger("stratagem")


class Dispatcher(grpc.aio.ServerInterceptor):
    """Serves all of Stratagem's RPCs, with one `LocalAgent` for each tenant.

    Attributes:
        telemetry: The metrics of the calls that it has served.
    """

    def __init__(self, settings: ServerSettings, authenticator: Authenticator, store: SqlStore) -> None:
        self._settings = settings
        self._authenticator = authenticator
        self._store = store
        pools = [
            WorkerPool(PoolName.PLANS, settings.max_plans, settings.max_queue, is_low_priority=True),
            WorkerPool(PoolName.DECISIONS, settings.max_decisions, settings.max_queue),
            WorkerPool(PoolName.READS, _READ_THREAD_COUNT, max(settings.max_queue, _MIN_READ_QUEUE_LENGTH)),
        ]
        self._pool_by_name = {pool.name: pool for pool in pools}
        self._stream_limiter = ConcurrencyLimiter("streams", settings.max_streams)
        self.telemetry = Telemetry([*pools, self._stream_limiter])
        self._agent_by_tenant: dict[str, LocalAgent] = {}
        self._run_notifier = RunNotifier()
        self._active_tokens: set[CancellationToken] = set()
        self._drain_event = asyncio.Event()

    @override
    async def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        """Authenticate a call before its message is read, and return the gRPC handler that serves it.

        Health checks and, once authenticated, reflection are left to `continuation`.
        """
        if details.method.startswith(_HEALTH_PATH_PREFIX):
            return await continuation(details)
        rpc = _RPC_BY_PATH.get(details.method)
        try:
            header_tenant = self._authenticator.authenticate_headers(details.invocation_metadata)
        except Unauthenticated as error:
            method = rpc.name if rpc else _UNKNOWN_METHOD_LABEL
            return grpc.stream_stream_rpc_method_handler(partial(self._reject_call, method, error))
        if rpc is None:
            return await continuation(details)
        match _HANDLERS[rpc.name].style:
            case CallStyle.UNARY:
                return grpc.unary_unary_rpc_method_handler(partial(self._serve_unary, rpc, header_tenant))
            case CallStyle.COMPUTED_STREAM:
                return grpc.unary_stream_rpc_method_handler(partial(self._serve_computed_stream, rpc, header_tenant))
            case CallStyle.POLLED_STREAM:
                return grpc.unary_stream_rpc_method_handler(partial(self._serve_polled_stream, rpc, header_tenant))
            case CallStyle.BIDIRECTIONAL_STREAM:
                return grpc.stream_stream_rpc_method_handler(partial(self._serve_bidirectional, rpc, header_tenant))

    def start_draining(self) -> None:
        """End the idle streams with `Unavailable`, so that their clients fail over to another replica."""
        self._drain_event.set()
        self._run_notifier.notify_all()

    def stop_searches(self) -> None:
        """Ask every call in progress to finish with the best result that it has."""
        for token in self._active_tokens:
            token.request_stop()

    def close(self) -> None:
        """Wait for the worker threads, and stop the advisors' background training."""
        for pool in self._pool_by_name.values():
            pool.close()
        for agent in self._agent_by_tenant.values():
            agent.advisors.close()

    async def _reject_call(self, method: str, error: StratagemError, _requests: Any, context: GrpcContext) -> None:
        """Fail a call with `error`, without reading its requests."""
        async with self._track_call(method, "", context):
            raise error

    async def _serve_unary(self, rpc: Rpc, header_tenant: str, request_data: bytes, context: GrpcContext) -> bytes:
        """Serve a `CallStyle.UNARY` call."""
        async with self._track_call(rpc.name, header_tenant, context) as tenant:
            return await self._compute_response(rpc, tenant, request_data, context)

    async def _serve_bidirectional(self, rpc: Rpc, header_tenant: str, _requests: Any, context: GrpcContext) -> None:
        """Serve a `CallStyle.BIDIRECTIONAL_STREAM` call, until the client ends its stream."""
        async with self._track_call(rpc.name, header_tenant, context) as tenant:
            with self._stream_limiter.admit_call():
                while isinstance(request_data := await self._wait_unless_draining(context.read()), bytes):
                    await context.write(await self._compute_response(rpc, tenant, request_data, context))

    async def _serve_computed_stream(
        self, rpc: Rpc, header_tenant: str, request_data: bytes, context: GrpcContext
    ) -> None:
        """Serve a `CallStyle.COMPUTED_STREAM` call."""
        handler = _HANDLERS[rpc.name]
        pool = self._pool_by_name[handler.pool]
        async with self._track_call(rpc.name, header_tenant, context) as tenant:
            with pool.admit_call(len(request_data)), self._open_call_context(tenant, context) as call:
                responses = await pool.run_job(
                    lambda: handler.function(call, _deserialize_request(rpc, request_data)), call.token
                )
                read_response = partial(_serialize_next_response, rpc, responses)
                try:
                    while (response_data := await pool.run_job(read_response, call.token)) is not None:
                        await context.write(response_data)
                finally:
                    call.token.request_stop()  # A search's other threads keep running between two responses.

    async def _serve_polled_stream(
        self, rpc: Rpc, header_tenant: str, request_data: bytes, context: GrpcContext
    ) -> None:
        """Serve a `CallStyle.POLLED_STREAM` call, whose request has a `run_id`."""
        handler = _HANDLERS[rpc.name]
        pool = self._pool_by_name[handler.pool]
        async with self._track_call(rpc.name, header_tenant, context) as tenant:
            request = _deserialize_request(rpc, request_data)
            with (
                self._stream_limiter.admit_call(len(request_data)),
                self._open_call_context(tenant, context) as call,
                self._run_notifier.subscribe_to_run(tenant, request.run_id) as update_event,
            ):
                read_response = partial(_serialize_next_response, rpc, handler.function(call, request))
                while (response_data := await pool.run_job(read_response, call.token)) is not None:
                    if response_data:
                        await context.write(response_data)
                    else:
                        await self._wait_for_update(update_event)

    async def _compute_response(self, rpc: Rpc, tenant: str, request_data: bytes, context: GrpcContext) -> bytes:
        """Run the handler for one request in its pool, then wake the watchers of the run that the request names."""
        handler = _HANDLERS[rpc.name]
        pool = self._pool_by_name[handler.pool]

        def handle_request(call: CallContext) -> tuple[bytes, str]:
            request = _deserialize_request(rpc, request_data)
            return _serialize_response(rpc, handler.function(call, request)), getattr(request, "run_id", "")

        with pool.admit_call(len(request_data)), self._open_call_context(tenant, context) as call:
            response_data, run_id = await pool.run_job(partial(handle_request, call), call.token)
        self._run_notifier.notify_run(tenant, run_id)
        return response_data

    async def _wait_for_update(self, update_event: asyncio.Event) -> None:
        """Wait for a notification or for the poll interval, and raise `Unavailable` if the server is draining."""
        with suppress(TimeoutError):
            await asyncio.wait_for(update_event.wait(), _POLL_INTERVAL_SECONDS)
        update_event.clear()
        if self._drain_event.is_set():
            raise _make_shutdown_error()

    async def _wait_unless_draining(self, awaitable: Awaitable[object]) -> object:
        """Return the result of `awaitable`, or raise `Unavailable` if the server starts draining first."""
        result_task = asyncio.ensure_future(awaitable)
        drain_task = asyncio.ensure_future(self._drain_event.wait())
        try:
            await asyncio.wait((result_task, drain_task), return_when=asyncio.FIRST_COMPLETED)
            if not result_task.done():
                raise _make_shutdown_error()
            return result_task.result()
        finally:
            result_task.cancel()
            drain_task.cancel()

    @contextmanager
    def _open_call_context(self, tenant: str, context: GrpcContext) -> Iterator[CallContext]:
        """Provide a handler's context, whose token `stop_searches` can reach for the duration of the block."""
        if tenant not in self._agent_by_tenant:
            self._agent_by_tenant[tenant] = LocalAgent(self._store.for_tenant(tenant), self._settings.max_runs)
        token = CancellationToken(context.time_remaining(), self._settings.max_seconds)
        self._active_tokens.add(token)
        try:
            yield CallContext(self._agent_by_tenant[tenant], token, self._settings)
        finally:
            self._active_tokens.remove(token)

    @asynccontextmanager
    async def _track_call(self, method: str, header_tenant: str, context: GrpcContext) -> AsyncIterator[str]:
        """Provide the caller's tenant, record the call's outcome, and convert an error in the block to a status.

        An unexpected exception is logged, and the caller learns nothing about it.
        """
        start_time = perf_counter()
        tenant = header_tenant
        status_code = grpc.StatusCode.CANCELLED  # Stays if the client disconnects.
        error_status = None
        try:
            tenant = self._authenticator.resolve_tenant(header_tenant, context)
            yield tenant
            status_code = grpc.StatusCode.OK
        except StratagemError as error:
            error_status = convert_error_to_status(error)
        except Exception:
            if not context.done():  # Otherwise a write failed only because the client has disconnected.
                _logger.exception("A call failed")
                error_status = convert_error_to_status(StratagemError("internal server error; see the server's log"))
        finally:
            if error_status:
                status_code = error_status.code
            self.telemetry.record_call(method, tenant, status_code.name, perf_counter() - start_time)
        if error_status:
            await context.abort(error_status.code, error_status.details, error_status.trailing_metadata)


def _make_shutdown_error() -> Unavailable:
    return Unavailable("the server is shutting down; retry on another replica, or after it has restarted")


def _deserialize_request(rpc: Rpc, data: bytes) -> Any:
    """Parse a request message, or raise `InvalidInput`."""
    try:
        return rpc.request_type.FromString(data)
    except DecodeError:
        message = f"the request is not a valid {rpc.request_type.DESCRIPTOR.name}; generate it from the .proto files"
        raise InvalidInput(message) from None


def _serialize_response(rpc: Rpc, fields: ResponseFields) -> bytes:
    """Serialize a response message, or raise `Exhausted` if it is too large to send."""
    data: bytes = encode_message(rpc.response_type, **fields).SerializeToString()
    if len(data) > MAX_MESSAGE_BYTES:
        raise Exhausted(f"the response has {len(data):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}; request less")
    return data


def _serialize_next_response(rpc: Rpc, responses: Iterator[ResponseFields]) -> bytes | None:
    """Advance a handler's iterator. Return None at its end, and no bytes for a response without fields."""
    fields = next(responses, None)
    return None if fields is None else _serialize_response(rpc, fields)
