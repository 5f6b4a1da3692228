"""Server and worker processes under crashes, a full disk and shutdown."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack
from itertools import islice
from urllib.request import ProxyHandler, build_opener

import grpc
import pytest

from crash_recovery import run_crash_test
from harness import start_server_process
from stratagem.agent import Exhausted, Report, Settings
from stratagem.services import Client, Credentials
from stratagem.simulations import simulate
from stratagem.v1 import planner_pb2, planner_pb2_grpc, runs_pb2, runs_pb2_grpc
from tests.support.environment import CLI_COMMAND, start_server
from tests.support.grpc_requests import ENDLESS_SEARCH_FIELDS

REPORTS = [
    Report(step=1, observed={"aircraft": True, "beach_losses": True}, done={}, override=True),
    Report(step=1, likelihoods={"boats": {"true": 3, "false": 1}}),
    Report(step=2, done={}, override=True),
    Report(step=3, done={}, override=True),
    Report(step=4, observed={"heavy_losses": True}, done={}, override=True),
    Report(step=5, done={}, override=True),
]
SECRET_TOKEN = "a-very-secret-token"
SECRET_RUN_ID = "a-secret-run"


@pytest.mark.slow
def test_crashes_neither_lose_nor_duplicate_a_write(tmp_path):
    write_count, errors = run_crash_test(str(tmp_path / "runs.db"), 2)
    assert write_count > 10
    assert errors == []


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
@pytest.mark.slow
def test_run_and_watcher_fail_over_when_a_replica_is_killed(request, tmp_path, agent, seaport, database):
    store = request.getfixturevalue("postgres") if database == "postgres" else str(tmp_path / "runs.db")
    settings = Settings(seed=3, evaluations=1000)
    with (
        start_server_process(store) as (process, first_address),
        start_server(store) as second_address,
        Client(f"{first_address},{second_address}") as client,
    ):
        client.start_run(seaport, settings, "landing")
        decision_stream = client.drive_run("landing", REPORTS)
        update_stream = client.watch_run("landing")
        decisions = list(islice(decision_stream, 2))
        updates = list(islice(update_stream, 3))
        process.kill()
        process.wait()
        decisions += decision_stream
        updates += update_stream
    assert [update.decision for update in updates[1:]] == decisions
    expected_decisions = agent.drive_run(agent.start_run(seaport, settings).id, REPORTS)
    for decision, expected in zip(decisions, expected_decisions, strict=True):
        assert (decision.belief, decision.parameters) == (expected.belief, expected.parameters)


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit exists only on Linux")
@pytest.mark.slow
def test_server_recovers_from_a_full_disk(tmp_path, seaport):
    with start_server_process(str(tmp_path / "runs.db")) as (process, address), Client(address) as client:
        client.start_run(seaport, run_id="a")
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
        stored_count = 0
        with pytest.raises(Exhausted, match="disk"):
            while stored_count < 1000:
                client.observe("a", Report(step=1))
                stored_count += 1
        assert client.get_run("a").sequence == 2 + 2 * stored_count
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        assert client.observe("a", Report(step=1, done={})).step == 2


@pytest.mark.slow
def test_sigterm_drains_calls_and_telemetry_holds_no_secret(tmp_path, seaport, monkeypatch):
    # One test makes both claims, because they need the same server process from start to exit.
    (tmp_path / "tokens").write_text(f"north {SECRET_TOKEN}")
    monkeypatch.setenv("STRATAGEM_TOKENS", str(tmp_path / "tokens"))
    flags = f"--listen 127.0.0.1:0 --store {tmp_path}/a.db --metrics 127.0.0.1:0 --drain-seconds 12 --log-level debug"
    command = [*CLI_COMMAND, "serve", *flags.split()]
    with ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        address = process.stdout.readline().split()[-1]
        metrics_address = json.loads(process.stderr.readline())["address"]
        with Client(address, Credentials(SECRET_TOKEN)) as client:
            client.start_run(seaport, run_id=SECRET_RUN_ID)
        metrics = build_opener(ProxyHandler({})).open(f"http://{metrics_address}/metrics").read().decode()

        channel = stack.enter_context(grpc.insecure_channel(address))
        metadata = Credentials(SECRET_TOKEN).build_metadata()
        plan_request = planner_pb2.StreamPlansRequest(**ENDLESS_SEARCH_FIELDS)
        plan_stream = planner_pb2_grpc.PlannerServiceStub(channel).StreamPlans(plan_request, metadata=metadata)
        watch_request = runs_pb2.WatchRunRequest(run_id=SECRET_RUN_ID)
        update_stream = runs_pb2_grpc.RunServiceStub(channel).WatchRun(watch_request, metadata=metadata)
        next(plan_stream)
        next(update_stream)
        process.terminate()
        with pytest.raises(grpc.RpcError, match="shutting down"):
            next(update_stream)
        assert list(plan_stream)[-1].plan.over_time  # Only the final plan has this field.
        assert process.wait() == 0
        log = process.stderr.read()
    assert 'stratagem_calls_total{code="OK",method="StartRun"} 1.0' in metrics
    assert 'stratagem_admitted{kind="plans"} 0.0' in metrics
    assert [json.loads(line)["event"] for line in log.splitlines()] == ["listening", "call", "draining", "call", "call"]
    assert "secret" not in log + metrics


@pytest.mark.slow
def test_cluster_that_loses_a_worker_gives_the_result_of_one_machine(agent, seaport):
    from distributed import LocalCluster

    options = {"settings": Settings(evaluations=12, seed=4), "against": ["fixed"]}
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        worker_pid = cluster.workers[0].pid

        def kill_worker_once(episode_index, _):
            if episode_index == 0:
                os.kill(worker_pid, signal.SIGKILL)

        result = simulate(agent, seaport, 40, on_episode=kill_worker_once, cluster=cluster.scheduler_address, **options)
    expected = simulate(agent, seaport, 40, **options)
    assert (result.mean, result.against) == (expected.mean, expected.against)
