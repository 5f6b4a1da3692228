"""Startup and graceful shutdown of the server, which runs on an asyncio event loop in a background thread."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from threading import Thread
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from stratagem.agent import InvalidInput
from stratagem.agent.warmup import load_kernels
from stratagem.services.grpc_config import CHANNEL_OPTIONS, SERVICES
from stratagem.services.server.authentication import Authenticator
from stratagem.services.server.config import ServerSettings
from stratagem.services.server.dispatcher import Dispatcher
from stratagem.services.server.telemetry import log_event
from stratagem.services.stores import open_store

# After a stop request, a search finishes its current task and evaluates its best plan, on a low-priority thread. That
# time does not shrink with the drain timeout.
_SEARCH_STOP_SECONDS = 10.0
_MIN_STOP_DELAY_SECONDS = 2.0  # Calls with the default time limit finish undisturbed.
_MAX_STOP_DELAY_FRACTION = 0.8  # Of the drain timeout.
_MAX_PORT = 65535
_SERVER_OPTIONS = [*CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)]  # By default two servers would silently share a port.


class _RunningServer(NamedTuple):
    """A started gRPC server, its health service, and the port that it has bound."""

    server: grpc.aio.Server
    health_servicer: health.aio.HealthServicer
    port: int


@contextmanager
def run_server(settings: ServerSettings) -> Iterator[str]:
    """Serve for the duration of the block, then drain the calls in progress.

    Yields:
        The HOST:PORT on which the server listens, with the port that was actually bound.

    Raises:
        InvalidInput: An address, a credentials file or the store is unusable.
        Unavailable: The connection to PostgreSQL failed.
    """
    host, _ = _parse_address(settings.listen, "listen")
    authenticator = Authenticator(settings)
    with ExitStack() as stack:
        store = stack.enter_context(closing(open_store(settings.store)))
        load_kernels()
        loop = stack.enter_context(_run_background_loop())
        dispatcher = stack.enter_context(closing(Dispatcher(settings, authenticator, store)))
        if settings.metrics:
            stack.enter_context(dispatcher.telemetry.serve_metrics(*_parse_address(settings.metrics, "metrics")))
        startup = _start_server(settings.listen, authenticator.load_credentials(), dispatcher)
        running = asyncio.run_coroutine_threadsafe(startup, loop).result()
        try:
            address = f"{host}:{running.port}"
            log_event("listening", {"address": address, "tls": bool(settings.tls_cert)})
            yield address
        finally:
            shutdown = _drain_server(running, dispatcher, settings.drain_seconds)
            asyncio.run_coroutine_threadsafe(shutdown, loop).result()


@contextmanager
def _run_background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Run a new event loop on a new thread for the duration of the block."""
    with closing(asyncio.new_event_loop()) as loop:
        thread = Thread(target=loop.run_forever, name="stratagem-service", daemon=True)
        thread.start()
        try:
            yield loop
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


async def _start_server(
    address: str, credentials: grpc.ServerCredentials | None, dispatcher: Dispatcher
) -> _RunningServer:
    """Bind `address` and start serving, with the health and reflection services."""
    server = grpc.aio.server(interceptors=[dispatcher], options=_SERVER_OPTIONS)
    service_names = [service.full_name for service in SERVICES]
    health_servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    for name in service_names:
        await health_servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        message = f"cannot listen on {address}; choose another port, or 0 for a free one"
        raise InvalidInput(message, ("listen",)) from None
    await server.start()
    return _RunningServer(server, health_servicer, port)


async def _drain_server(running: _RunningServer, dispatcher: Dispatcher, drain_seconds: float) -> None:
    """Reject new calls, and give those in progress `drain_seconds` to finish."""
    log_event("draining", {})
    await running.health_servicer.enter_graceful_shutdown()
    dispatcher.start_draining()
    asyncio.get_running_loop().call_later(_compute_stop_delay(drain_seconds), dispatcher.stop_searches)
    await running.server.stop(drain_seconds)


def _compute_stop_delay(drain_seconds: float) -> float:
    """Return the seconds from the start of draining until searches are asked to return their best plan."""
    delay_seconds = max(drain_seconds - _SEARCH_STOP_SECONDS, _MIN_STOP_DELAY_SECONDS)
    return min(delay_seconds, _MAX_STOP_DELAY_FRACTION * drain_seconds)


def _parse_address(address: str, setting_name: str) -> tuple[str, int]:
    """Split HOST:PORT, or raise `InvalidInput` for the setting that holds it."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > _MAX_PORT:
        raise InvalidInput(f"expected HOST:PORT, such as 127.0.0.1:50051, got {address!r}", (setting_name,))
    return host, int(port)
