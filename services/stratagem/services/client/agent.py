"""`Client`: the `Agent` protocol over gRPC."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Self, override

from stratagem.agent import (
    Agent,
    Amendment,
    Answer,
    ContingencyTable,
    Decision,
    Explanation,
    Inquiry,
    Line,
    Mission,
    Plan,
    PlanSteps,
    Question,
    Refusal,
    Report,
    Requirement,
    Run,
    RunExplanation,
    Scope,
    Settings,
    Update,
)
from stratagem.agent.formats.networks.bayesian_network import Network
from stratagem.agent.formats.networks.network_io import serialize_network
from stratagem.agent.policy.file_format import PolicyFileArgument, read_policy_file
from stratagem.agent.policy.messages import Solution, SolveProgress, SolveProgressCallback, validate_rule_count
from stratagem.agent.protocol import validate_sequence_number
from stratagem.agent.requests import PlanStepList
from stratagem.services.client.advisors import RemoteAdvisors
from stratagem.services.client.connection import BidirectionalStream, Connection, generate_request_id
from stratagem.services.client.credentials import Credentials


class Client(Agent):
    """An `Agent` that calls a server. Threads may share it, and it is a context manager.

    It raises the same errors as `LocalAgent`, and `Unavailable` if it cannot reach a server.

    Args:
        address: The server's HOST:PORT, or those of several replicas separated by commas.
        credentials: The token and TLS configuration; by default `Credentials.from_environment()`.
        patience: The retry timeout in seconds: how long a call is retried after its first transient error.

    Attributes:
        advisors: The server's advisors, as an implementation of `Advisors`.
    """

    def __init__(self, address: str, credentials: Credentials | None = None, patience: float = 30) -> None:
        credentials = credentials or Credentials.from_environment()
        self._connection = Connection(address, credentials, retry_timeout_seconds=patience)
        self.advisors = RemoteAdvisors(self._connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to all replicas."""
        self._connection.close()

    @override
    def plan(self, mission: Mission, settings: Settings | None = None) -> Plan:
        response = self._connection.call_unary("Plan", mission=mission, settings=settings)
        return Plan.model_validate(response["plan"])

    @override
    def stream_plans(self, mission: Mission, settings: Settings | None = None) -> Iterator[Plan]:
        for response in self._connection.call_streaming(
            "StreamPlans", lambda: {"mission": mission, "settings": settings}
        ):
            yield Plan.model_validate(response["plan"])

    @override
    def evaluate(
        self,
        mission: Mission,
        steps: PlanStepList,
        settings: Settings | None = None,
        requirement: Requirement | None = None,
    ) -> Plan:
        steps = PlanSteps.parse({"steps": steps}).steps
        response = self._connection.call_unary(
            "Evaluate", mission=mission, settings=settings, steps=steps, requirement=requirement
        )
        return Plan.model_validate(response["plan"])

    @override
    def explain(
        self, mission: Mission, inquiry: Inquiry | None = None, settings: Settings | None = None
    ) -> Explanation:
        response = self._connection.call_unary("Explain", mission=mission, inquiry=inquiry, settings=settings)
        return Explanation.model_validate(response["explanation"])

    @override
    def contingencies(
        self, mission: Mission, settings: Settings | None = None, scope: Scope | None = None
    ) -> ContingencyTable:
        response = self._connection.call_unary("PlanContingencies", mission=mission, settings=settings, scope=scope)
        return ContingencyTable.model_validate(response["table"])

    @override
    def solve(
        self,
        mission: Mission,
        settings: Settings | None = None,
        *,
        rules: int | None = None,
        policy_file: PolicyFileArgument = None,
        on_progress: SolveProgressCallback | None = None,
    ) -> Solution:
        if rules is not None:
            validate_rule_count(rules)
        content = read_policy_file(policy_file)
        fields: dict[str, object] = {"mission": mission, "settings": settings, "rules": rules, "policy_file": content}
        if on_progress is None:
            return Solution.model_validate(self._connection.call_unary("Solve", **fields)["solution"])
        for response in self._connection.call_streaming("StreamSolve", lambda: fields):
            if "progress" in response:
                on_progress(SolveProgress.model_validate(response["progress"]))
        return Solution.model_validate(response["solution"])

    @override
    def query(self, network: Network, question: Question | None = None, settings: Settings | None = None) -> Answer:
        content = serialize_network(network, "network.xdsl")
        answer = self._connection.call_unary("Query", network=content, question=question, settings=settings)["answer"]
        # Protobuf maps are unordered, so restore the network's order of variables and states.
        marginals = {
            name: {state: answer["marginals"][name][state] for state in variable.states}
            for name, variable in network.variables.items()
            if name in answer["marginals"]
        }
        return Answer.model_validate(answer | {"marginals": marginals})

    @override
    def refit(self, mission: Mission, logs: Iterable[Sequence[Line]], settings: Settings | None = None) -> Mission:
        response = self._connection.call_unary("RefitMission", mission=mission, settings=settings, logs=logs)
        return Mission.parse(response["mission"])

    @override
    def start_run(
        self,
        mission: Mission,
        settings: Settings | None = None,
        run_id: str | None = None,
        *,
        policy_file: PolicyFileArgument = None,
    ) -> Run:
        content = read_policy_file(policy_file)
        response = self._connection.call_unary(
            "StartRun", mission=mission, settings=settings, run_id=run_id, policy_file=content
        )
        return Run.model_validate(response["run"])

    @override
    def observe(self, run_id: str, report: Report) -> Decision:
        response = self._connection.call_unary("Observe", run_id=run_id, report=_add_request_id(report))
        return Decision.model_validate(response["decision"])

    @override
    def amend_run(self, run_id: str, amendment: Amendment) -> Decision:
        response = self._connection.call_unary("AmendRun", run_id=run_id, amendment=_add_request_id(amendment))
        return Decision.model_validate(response["decision"])

    @override
    def drive_run(self, run_id: str, lines: Iterable[Line]) -> Iterator[Decision | Refusal]:
        with closing(BidirectionalStream(self._connection, "DriveRun")) as stream:
            for event in lines:
                if isinstance(event, Report):
                    response = stream.send_request(run_id=run_id, report=_add_request_id(event))
                else:
                    response = stream.send_request(run_id=run_id, amendment=_add_request_id(event))
                if "refusal" in response:
                    yield Refusal.model_validate(response["refusal"])
                else:
                    yield Decision.model_validate(response["decision"])

    @override
    def watch_run(self, run_id: str, after: int = 0) -> Iterator[Update]:
        validate_sequence_number(after)
        fields: dict[str, object] = {"run_id": run_id, "after": after}
        for response in self._connection.call_streaming("WatchRun", lambda: fields):
            update = Update.model_validate(response["update"])
            fields["after"] = update.sequence  # A reopened stream resumes here.
            yield update

    @override
    def explain_run(self, run_id: str, settings: Settings | None = None) -> RunExplanation:
        response = self._connection.call_unary("ExplainRun", run_id=run_id, settings=settings)
        return RunExplanation.model_validate(response["explanation"])

    @override
    def export_mission(self, run_id: str) -> Mission:
        return Mission.parse(self._connection.call_unary("ExportMission", run_id=run_id)["mission"])

    @override
    def get_run(self, run_id: str) -> Run:
        return Run.model_validate(self._connection.call_unary("GetRun", run_id=run_id)["run"])

    @override
    def list_runs(self) -> Iterator[str]:
        page_token = ""
        while True:
            page = self._connection.call_unary("ListRuns", page_token=page_token)
            yield from page.get("run_ids", ())
            page_token = page["next_page_token"]
            if not page_token:
                return

    @override
    def delete_run(self, run_id: str) -> None:
        self._connection.call_unary("DeleteRun", run_id=run_id)


def _add_request_id[Event: (Report, Amendment)](event: Event) -> Event:
    """Return `event` with an idempotency key, unless it has one or stores nothing."""
    if event.request_id or event.what_if:
        return event
    return event.model_copy(update={"request_id": generate_request_id()})
