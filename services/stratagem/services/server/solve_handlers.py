"""The handlers of `PlannerService.Solve` and `StreamSolve`; planner.proto documents them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

from stratagem.agent import Solution, SolveProgress
from stratagem.services.server.handler import CallContext, CallStyle, Handler, PoolName, ResponseFields
from stratagem.services.server.request_parsing import parse_request_mission, parse_request_settings
from stratagem.v1 import planner_pb2


def _prepare_solve(
    context: CallContext, request: planner_pb2.SolveRequest | planner_pb2.StreamSolveRequest
) -> Callable[..., Solution]:
    """Validate `request`, and return the call of the agent that lacks only `on_progress`."""
    return partial(
        context.agent.solve,
        parse_request_mission(request),
        parse_request_settings(context, request),
        context.token,
        rules=request.rules if request.HasField("rules") else None,
        policy_file=request.policy_file or None,
    )


def _handle_solve(context: CallContext, request: planner_pb2.SolveRequest) -> ResponseFields:
    return {"solution": _prepare_solve(context, request)()}


def _handle_stream_solve(context: CallContext, request: planner_pb2.StreamSolveRequest) -> Iterator[ResponseFields]:
    """Solve on another thread, which inherits this one's priority, and yield its progress and then its result."""
    updates: SimpleQueue[SolveProgress | None] = SimpleQueue()
    solve = partial(_prepare_solve(context, request), on_progress=updates.put)
    executor = ThreadPoolExecutor(1, "solve")
    future = executor.submit(context.token.run, solve)
    future.add_done_callback(lambda _: updates.put(None))
    executor.shutdown(wait=False)
    while progress := updates.get():
        if not context.token.is_stop_requested:  # A cancelled call stays admitted until its computation has ended.
            yield {"progress": progress}
    yield {"solution": future.result()}


SOLVE_HANDLERS = {
    "Solve": Handler(_handle_solve, PoolName.PLANS),
    "StreamSolve": Handler(_handle_stream_solve, PoolName.PLANS, CallStyle.COMPUTED_STREAM),
}
