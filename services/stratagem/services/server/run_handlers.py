"""The handlers of `RunService`. Each validates its request and calls the agent; runs.proto documents them."""

from collections.abc import Iterator
from itertools import islice

from stratagem.agent import Amendment, Decision, InvalidInput, Refusal, Report
from stratagem.agent.requests import parse_run_event
from stratagem.agent.responses import catch_rejection
from stratagem.services.proto_conversion import decode_message
from stratagem.services.server.handler import CallContext, CallStyle, Handler, PoolName, ResponseFields
from stratagem.services.server.request_parsing import (
    compute_idempotency_key,
    parse_request_mission,
    parse_request_settings,
)
from stratagem.v1 import runs_pb2

_DEFAULT_PAGE_SIZE = 100
_MAX_PAGE_SIZE = 1000


def _handle_start_run(context: CallContext, request: runs_pb2.StartRunRequest) -> ResponseFields:
    # A retry derives the same id from the same request, and so joins the run that the first attempt started.
    run_id = request.run_id or compute_idempotency_key(request)
    mission = parse_request_mission(request)
    settings = parse_request_settings(context, request)
    policy_file = request.policy_file or None
    return {"run": context.agent.start_run(mission, settings, run_id, context.token, policy_file=policy_file)}


def _handle_observe(context: CallContext, request: runs_pb2.ObserveRequest) -> ResponseFields:
    return {"decision": _submit_report(context, request)}


def _handle_amend_run(context: CallContext, request: runs_pb2.AmendRunRequest) -> ResponseFields:
    return {"decision": _submit_amendment(context, request)}


def _handle_drive_run(context: CallContext, request: runs_pb2.DriveRunRequest) -> ResponseFields:
    """Respond to one request of the stream. A rejected event becomes a response, so that the stream continues."""
    if request.HasField("amendment"):
        result = catch_rejection(lambda: _submit_amendment(context, request))
    else:
        result = catch_rejection(lambda: _submit_report(context, request))
    return {"refusal": result} if isinstance(result, Refusal) else {"decision": result}


def _submit_report(context: CallContext, request: runs_pb2.ObserveRequest | runs_pb2.DriveRunRequest) -> Decision:
    report = Report.parse(decode_message(request.report))
    return context.agent.observe(request.run_id, report, context.token)


def _submit_amendment(context: CallContext, request: runs_pb2.AmendRunRequest | runs_pb2.DriveRunRequest) -> Decision:
    amendment = Amendment.parse(decode_message(request.amendment))
    return context.agent.amend_run(request.run_id, amendment, context.token)


def _handle_watch_run(context: CallContext, request: runs_pb2.WatchRunRequest) -> Iterator[ResponseFields]:
    """Yield each update, and empty fields for each poll that finds none."""
    for updates in context.agent.poll_run(request.run_id, request.after):
        if not updates:
            yield {}
        for update in updates:
            yield {"update": update}


def _handle_explain_run(context: CallContext, request: runs_pb2.ExplainRunRequest) -> ResponseFields:
    settings = parse_request_settings(context, request)
    return {"explanation": context.agent.explain_run(request.run_id, settings, context.token)}


def _handle_export_mission(context: CallContext, request: runs_pb2.ExportMissionRequest) -> ResponseFields:
    return {"mission": context.agent.export_mission(request.run_id)}


def _handle_refit_mission(context: CallContext, request: runs_pb2.RefitMissionRequest) -> ResponseFields:
    # An event with no branch set decodes to None.
    logs = [[parse_run_event(event or {}) for event in decode_message(log)] for log in request.logs]
    mission = parse_request_mission(request)
    settings = parse_request_settings(context, request)
    return {"mission": context.agent.refit(mission, logs, settings)}


def _handle_get_run(context: CallContext, request: runs_pb2.GetRunRequest) -> ResponseFields:
    return {"run": context.agent.get_run(request.run_id)}


def _handle_list_runs(context: CallContext, request: runs_pb2.ListRunsRequest) -> ResponseFields:
    """Return one page by keyset pagination: a page token is the last id of the previous page."""
    if request.page_size < 0:
        message = f"must be from 1 to {_MAX_PAGE_SIZE}, or 0 for the default, got {request.page_size}"
        raise InvalidInput(message, ("page_size",))
    page_size = min(request.page_size or _DEFAULT_PAGE_SIZE, _MAX_PAGE_SIZE)
    remaining_ids = context.agent.list_runs(after=request.page_token)
    run_ids = list(islice(remaining_ids, page_size))
    has_next_page = next(remaining_ids, None) is not None
    return {"run_ids": run_ids, "next_page_token": run_ids[-1] if has_next_page else ""}


def _handle_delete_run(context: CallContext, request: runs_pb2.DeleteRunRequest) -> ResponseFields:
    context.agent.delete_run(request.run_id, compute_idempotency_key(request))
    return {}


RUN_HANDLERS = {
    "StartRun": Handler(_handle_start_run, PoolName.DECISIONS),
    "Observe": Handler(_handle_observe, PoolName.DECISIONS),
    "AmendRun": Handler(_handle_amend_run, PoolName.DECISIONS),
    "DriveRun": Handler(_handle_drive_run, PoolName.DECISIONS, CallStyle.BIDIRECTIONAL_STREAM),
    "WatchRun": Handler(_handle_watch_run, PoolName.READS, CallStyle.POLLED_STREAM),
    "ExplainRun": Handler(_handle_explain_run, PoolName.PLANS),
    "ExportMission": Handler(_handle_export_mission, PoolName.PLANS),
    "RefitMission": Handler(_handle_refit_mission, PoolName.PLANS),
    "GetRun": Handler(_handle_get_run, PoolName.READS),
    "ListRuns": Handler(_handle_list_runs, PoolName.READS),
    "DeleteRun": Handler(_handle_delete_run, PoolName.READS),
}
