"""A `grpc.aio` server that returns each request unchanged: the baseline for the latency of any call."""

import asyncio
from typing import Any

import grpc


async def _echo_request(request: bytes, _context: Any) -> bytes:
    return request


async def _run_server() -> None:
    server = grpc.aio.server()
    handlers: dict[str, Any] = {"Echo": grpc.unary_unary_rpc_method_handler(_echo_request)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_run_server())
