"""Generated gRPC stubs for the session's server."""

import grpc
import pytest

from stratagem.v1 import planner_pb2_grpc, runs_pb2_grpc


@pytest.fixture(scope="session")
def channel(address):
    with grpc.insecure_channel(address) as open_channel:
        yield open_channel


@pytest.fixture
def planner_stub(channel):
    return planner_pb2_grpc.PlannerServiceStub(channel)


@pytest.fixture
def run_stub(channel):
    return runs_pb2_grpc.RunServiceStub(channel)
