"""`Solve` and `StreamSolve` on a real server: progress, deadlines, cancellation and limits."""

import grpc
import pytest

from stratagem.agent import InvalidInput, Overloaded, Settings
from stratagem.services import Client
from stratagem.v1 import plan_pb2, planner_pb2, planner_pb2_grpc, runs_pb2
from tests.support.environment import PROJECT_ROOT, start_server
from tests.support.lookahead_missions import WAITING

LONG_SOLVE_FIELDS = {
    "mission_text": (PROJECT_ROOT / "simulations/missions/depot.yaml").read_text(),
    "settings": plan_pb2.Settings(seconds=3000, cores=1),
}


def test_policy_from_solve_starts_a_run(planner_stub, run_stub):
    solution = planner_stub.Solve(planner_pb2.SolveRequest(mission_text=WAITING)).solution
    run = run_stub.StartRun(runs_pb2.StartRunRequest(mission_text=WAITING, policy_file=solution.policy_file)).run
    assert run.decision.policy_source == "saved"


def test_client_receives_progress_before_the_solution(client, seaport):
    updates = []
    solution = client.solve(seaport, on_progress=updates.append)
    assert [update.method for update in updates][:1] == [solution.method]


def test_policy_file_is_never_read_as_a_path(run_stub, client, seaport, tmp_path):
    path = tmp_path / "policy.json"
    client.solve(seaport).save(path)
    with pytest.raises(grpc.RpcError, match="is not valid JSON"):
        run_stub.StartRun(runs_pb2.StartRunRequest(mission_text=WAITING, policy_file=bytes(path)))


def test_time_limit_above_the_servers_maximum_is_rejected(client, seaport):
    with pytest.raises(InvalidInput, match="must be at most 3600"):
        client.solve(seaport, Settings(seconds=4000))


def test_stream_reports_an_invalid_request(client, seaport):
    with pytest.raises(InvalidInput, match="is not a policy file"):
        client.solve(seaport, policy_file=b"{}", on_progress=print)


@pytest.mark.slow
def test_deadline_shortens_the_time_limit(planner_stub):
    assert planner_stub.Solve(planner_pb2.SolveRequest(**LONG_SOLVE_FIELDS), timeout=5).solution.policy_file


@pytest.mark.slow
def test_solve_occupies_the_plan_pool_until_it_is_cancelled(tmp_path, seaport):
    with (
        start_server(tmp_path / "runs.db", max_plans=1, max_queue=0) as address,
        grpc.insecure_channel(address) as channel,
    ):
        call = planner_pb2_grpc.PlannerServiceStub(channel).StreamSolve(
            planner_pb2.StreamSolveRequest(**LONG_SOLVE_FIELDS)
        )
        next(call)
        with Client(address, patience=0) as client, pytest.raises(Overloaded):
            client.solve(seaport)
        call.cancel()
        with Client(address) as client:
            assert client.solve(seaport).method == "belief-tree"
