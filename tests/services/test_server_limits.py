"""Admission control and quotas: a saturated server rejects the excess, and keeps serving other calls."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from stratagem.agent import Exhausted, InvalidInput, Overloaded, Report, Settings
from stratagem.services import Client
from stratagem.v1 import planner_pb2, planner_pb2_grpc
from tests.support.environment import start_server
from tests.support.grpc_requests import ENDLESS_SEARCH_FIELDS


@pytest.fixture
def small_server(tmp_path):
    with start_server(tmp_path / "runs.db", max_plans=1, max_queue=0, max_runs=1, max_streams=1) as address:
        yield address


@pytest.fixture
def client_without_retries(small_server):
    with Client(small_server, patience=0) as client:
        yield client


@pytest.fixture
def blocking_call(small_server):
    """A call that occupies the only thread for plans, until it is cancelled."""
    with grpc.insecure_channel(small_server) as channel:
        request = planner_pb2.StreamPlansRequest(**ENDLESS_SEARCH_FIELDS)
        call = planner_pb2_grpc.PlannerServiceStub(channel).StreamPlans(request)
        next(call)
        yield call
        call.cancel()


@pytest.mark.usefixtures("blocking_call")
def test_full_plan_pool_rejects_only_plans(small_server, client_without_retries, seaport):
    with pytest.raises(Overloaded):
        client_without_retries.plan(seaport)
    run = client_without_retries.start_run(seaport)
    assert client_without_retries.observe(run.id, Report(step=1, done={})).step == 2
    with grpc.insecure_channel(small_server) as channel:
        request = health_pb2.HealthCheckRequest(service="stratagem.v1.RunService")
        assert health_pb2_grpc.HealthStub(channel).Check(request).status == health_pb2.HealthCheckResponse.SERVING


def test_client_retries_until_the_pool_is_free(small_server, blocking_call, seaport):
    with ThreadPoolExecutor(1) as executor, Client(small_server) as client:
        future = executor.submit(client.plan, seaport)
        blocking_call.cancel()
        assert future.result().optimal


def test_run_quota_is_enforced(client_without_retries, seaport):
    client_without_retries.start_run(seaport)
    with pytest.raises(Exhausted, match="delete some"):
        client_without_retries.start_run(seaport)


def test_stream_limit_is_enforced(client_without_retries, seaport):
    run = client_without_retries.start_run(seaport)
    with closing(client_without_retries.watch_run(run.id)) as updates:
        next(updates)
        with pytest.raises(Overloaded):
            next(client_without_retries.watch_run(run.id))


def test_time_limit_above_the_servers_maximum_is_rejected(client, seaport):
    with pytest.raises(InvalidInput, match="must be at most 3600"):
        client.start_run(seaport, Settings(seconds=4000))
