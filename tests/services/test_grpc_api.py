"""The service as a gRPC client sees it: results, statuses, deadlines and cancellation."""

import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_status import rpc_status
from pytest import approx

from stratagem.agent import LocalAgent, Refusal, Report, Requirement, Settings, StratagemError, Unavailable
from stratagem.services import Client
from stratagem.v1 import planner_pb2, planner_pb2_grpc, runs_pb2, runs_pb2_grpc
from tests.support.environment import CLI_COMMAND, start_server
from tests.support.grpc_requests import CAMPAIGN_HORIZON, CAMPAIGN_TEXT, ENDLESS_SEARCH_FIELDS, SEAPORT_TEXT
from tests.support.runs import dump_without_timings

GOALS = {"goals": [{"node": "win"}]}
DEADLINE_SECONDS = 5  # The response gets 30% of it, which must suffice on a loaded machine.


def test_client_and_local_agent_give_equal_results(agent, client, seaport):
    settings = Settings(evaluations=1000, seed=7, top=2)

    def compute_results(tested_agent):
        run = tested_agent.start_run(seaport, settings)
        results = [
            tested_agent.plan(seaport, settings),
            tested_agent.evaluate(seaport, [{}, {}, {}, {}, {"advance": True}], settings, Requirement(level=0)),
            tested_agent.observe(run.id, Report(step=1, observed={"heavy_losses": True}, done={})),
        ]
        return [dump_without_timings(result) for result in results]

    assert compute_results(client) == compute_results(agent)


def test_mission_can_be_sent_as_text(planner_stub):
    response = planner_stub.Plan(planner_pb2.PlanRequest(mission_text=SEAPORT_TEXT))
    assert response.plan.value.mean == approx(0.8864, abs=1e-4)


def test_mission_can_be_sent_as_messages(planner_stub):
    rules = [{"if": {"dig": {"values": ["true"]}}, "p": {"prior": {"beta": [3, 1]}}}, {"p": {"known": 0}}]
    mission = {"actions": {"dig": {}}, "effects": {"hole": {"rules": rules}}, "goals": [{"node": "hole"}]}
    plan = planner_stub.Plan(planner_pb2.PlanRequest(mission=mission)).plan
    assert (dict(plan.steps[0].values), plan.value.mean) == ({"dig": "true"}, approx(0.75, abs=1e-3))


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize(
    ("fields", "code", "field_path"),
    [
        ({}, "INVALID_ARGUMENT", "mission"),
        ({"mission": {}}, "INVALID_ARGUMENT", "goals"),
        ({"mission": {"events": {"win": {"p": {"known": math.nan}}}, **GOALS}}, "INVALID_ARGUMENT", "events.win.p"),
        ({"mission": {"events": {"win": {"p": {}}}, **GOALS}}, "INVALID_ARGUMENT", "events.win.p"),
        ({"mission": {"horizon": 0, **GOALS}}, "INVALID_ARGUMENT", "horizon"),
        ({"mission": {"actions": {"work": {}}, "rewards": {"wage": "wrok"}}}, "INVALID_ARGUMENT", "rewards.wage"),
        (
            {"mission_text": SEAPORT_TEXT.replace("tanks, stop", "tnks, stop")},
            "INVALID_ARGUMENT",
            "effects.tank_threat.parents[1]",
        ),
        ({"mission_text": SEAPORT_TEXT, "settings": {"seconds": -1}}, "INVALID_ARGUMENT", "settings.seconds"),
        ({"mission_text": SEAPORT_TEXT, "settings": {"method": "é" * 50_000}}, "INVALID_ARGUMENT", "settings.method"),
        (
            {"mission_text": SEAPORT_TEXT + "constraints: [{node: port_taken, min: 1}]"},
            "FAILED_PRECONDITION",
            "constraints[0]",
        ),
    ],
)
def test_error_has_a_status_code_and_a_field_path(planner_stub, fields, code, field_path, is_streaming):
    with pytest.raises(grpc.RpcError) as error_info:
        if is_streaming:
            list(planner_stub.StreamPlans(planner_pb2.StreamPlansRequest(**fields)))
        else:
            planner_stub.Plan(planner_pb2.PlanRequest(**fields))
    assert error_info.value.code().name == code
    assert field_path in error_info.value.details()
    bad_request = error_details_pb2.BadRequest()
    assert rpc_status.from_call(error_info.value).details[1].Unpack(bad_request)
    assert bad_request.field_violations[0].field == field_path


def test_error_about_a_very_long_name_fits_the_trailer(planner_stub):
    with pytest.raises(grpc.RpcError) as error_info:
        planner_stub.Plan(planner_pb2.PlanRequest(mission={"events": {"雨" * 20_000: {}}, **GOALS}))
    assert error_info.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_unexpected_exception_reveals_nothing_to_the_caller(client, monkeypatch):
    def fail_with_details(*_):
        raise FileNotFoundError("internal details")

    monkeypatch.setattr(LocalAgent, "get_run", fail_with_details)
    with pytest.raises(StratagemError, match=r"^internal server error; see the server's log$"):
        client.get_run("a")


def test_stream_continues_after_a_malformed_report(run_stub):
    run_id = run_stub.StartRun(runs_pb2.StartRunRequest(mission_text=SEAPORT_TEXT)).run.id
    reports = [{}, {"step": -1}, {"step": 1, "done": {}}]
    *rejections, last_response = run_stub.DriveRun(
        runs_pb2.DriveRunRequest(run_id=run_id, report=report) for report in reports
    )
    assert [response.refusal.code for response in rejections] == ["INVALID_ARGUMENT"] * 2
    assert last_response.decision.step == 2


def test_only_one_concurrent_writer_completes_a_step(client, seaport):
    run_id = client.start_run(seaport).id

    def complete_step(_):
        return next(client.drive_run(run_id, [Report(step=1, done={})]))

    with ThreadPoolExecutor(6) as executor:
        responses = list(executor.map(complete_step, range(6)))
    assert [response.code for response in responses if isinstance(response, Refusal)] == ["OUT_OF_TURN"] * 5
    assert client.get_run(run_id).sequence == 4


def test_repeated_start_request_starts_one_run(run_stub):
    first_id, repeated_id, other_id = (
        run_stub.StartRun(runs_pb2.StartRunRequest(mission_text=SEAPORT_TEXT, request_id=request_id)).run.id
        for request_id in ("a", "a", "b")
    )
    assert first_id == repeated_id != other_id


def test_runs_are_listed_in_pages(run_stub):
    run_ids = [f"~page-{index}" for index in range(5)]
    for run_id in run_ids:
        run_stub.StartRun(runs_pb2.StartRunRequest(mission_text=SEAPORT_TEXT, run_id=run_id))
    first_page = run_stub.ListRuns(runs_pb2.ListRunsRequest(page_size=3, page_token="~"))
    last_page = run_stub.ListRuns(runs_pb2.ListRunsRequest(page_size=3, page_token=first_page.next_page_token))
    assert [*first_page.run_ids, *last_page.run_ids] == run_ids
    assert last_page.next_page_token == ""


def test_reflection_lists_every_service(channel):
    services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert {f"stratagem.v1.{name}Service" for name in ("Planner", "Run", "Advisor")} < set(services)


def test_deadline_shortens_a_time_limit(planner_stub, monkeypatch):
    budgets = []
    start_budget = Settings.start_budget

    def record_budget(settings, token=None):
        budgets.append(start_budget(settings, token))
        return budgets[-1]

    monkeypatch.setattr(Settings, "start_budget", record_budget)
    # The mission is small enough to enumerate, so the search ends long before either limit.
    planner_stub.Plan(planner_pb2.PlanRequest(mission_text=SEAPORT_TEXT, settings={"seconds": 3600}), timeout=100)

    assert 0 < max(budget.seconds for budget in budgets if budget.nominal_seconds == 3600) < 100


@pytest.mark.slow
def test_deadline_stops_a_search_under_an_evaluation_limit(planner_stub):
    request = planner_pb2.PlanRequest(mission_text=CAMPAIGN_TEXT, settings={"evaluations": 10**11})
    assert planner_stub.Plan(request, timeout=DEADLINE_SECONDS).plan.value.mean > 0


@pytest.mark.slow
def test_cancelled_calls_stop_their_searches_and_start_no_run(tmp_path, monkeypatch):
    start_event = Event()
    start_run = LocalAgent.start_run

    def signal_and_start_run(*arguments, **keywords):
        start_event.set()
        return start_run(*arguments, **keywords)

    monkeypatch.setattr(LocalAgent, "start_run", signal_and_start_run)
    # Leaving the block waits for the worker threads, so a search that continued would hang this test.
    with start_server(tmp_path / "runs.db") as address, grpc.insecure_channel(address) as channel:
        run_stub = runs_pb2_grpc.RunServiceStub(channel)
        planner_stub = planner_pb2_grpc.PlannerServiceStub(channel)
        start_future = run_stub.StartRun.future(runs_pb2.StartRunRequest(**ENDLESS_SEARCH_FIELDS))
        plan_stream = planner_stub.StreamPlans(planner_pb2.StreamPlansRequest(**ENDLESS_SEARCH_FIELDS))
        assert len(next(plan_stream).plan.steps) == CAMPAIGN_HORIZON
        assert start_event.wait(timeout=30)
        assert plan_stream.cancel()
        assert start_future.cancel()
    with start_server(tmp_path / "runs.db") as address, Client(address) as client:
        assert list(client.list_runs()) == []


def test_unreachable_server_raises_unavailable(seaport, closed_address):
    with Client(closed_address) as client, pytest.raises(Unavailable, match="stratagem serve"):
        client.plan(seaport)


@pytest.mark.slow
def test_run_command_joins_a_run_on_a_server(address):
    def run_command(line):
        """Return the step of each decision that the command prints."""
        command = [*CLI_COMMAND, "run", "seaport", "--server", address, "--id", "joined"]
        output = subprocess.run(command, input=line, capture_output=True, text=True, check=True).stdout
        return [json.loads(output_line)["step"] for output_line in output.splitlines()]

    assert run_command('{"step": 1, "done": {}}') == [1, 2]
    assert run_command('{"step": 2, "done": {}}') == [2, 3]
