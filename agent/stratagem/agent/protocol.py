"""The `Agent` protocol, which `LocalAgent` implements in process and `stratagem.services.Client` over gRPC."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from stratagem.agent.errors import InvalidInput
from stratagem.agent.explanation.messages import Explanation, Inquiry
from stratagem.agent.explanation.run_messages import RunExplanation
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.policy.file_format import PolicyFileArgument
from stratagem.agent.policy.messages import Solution, SolveProgressCallback
from stratagem.agent.requests import Amendment, Line, PlanStepList, Question, Report, Requirement, Scope, Settings
from stratagem.agent.responses import Answer, ContingencyTable, Decision, Plan, Refusal, Run, Update

if TYPE_CHECKING:
    from stratagem.agent.formats.networks.bayesian_network import Network

_MAX_SEQUENCE_NUMBER = 2**63 - 1  # That of a signed 64-bit column.


class Agent(Protocol):
    """The operations on missions, networks and runs.

    Every method reports failure by a `StratagemError`, and has then changed nothing. Any method raises `InvalidInput`
    for an invalid argument, and `NotFound` for an unknown `run_id`. `settings=None` means `Settings()`.
    """

    def plan(self, mission: Mission, settings: Settings | None = None) -> Plan:
        """Return the best open-loop plan that the search finds within the compute budget of `settings`.

        Raises:
            Infeasible: No plan was found that satisfies the mission's limits and constraints.
        """

    def stream_plans(self, mission: Mission, settings: Settings | None = None) -> Iterator[Plan]:
        """Yield each new incumbent of the search, and last the result of `plan`. Closing the iterator cancels it."""

    def evaluate(
        self,
        mission: Mission,
        steps: PlanStepList,
        settings: Settings | None = None,
        requirement: Requirement | None = None,
    ) -> Plan:
        """Return the evaluation of a given plan. Limits that it violates are listed in `Plan.violated`.

        Args:
            mission: The mission.
            steps: For each step, the state of each action that is not idle.
            settings: The compute budget and the inference method.
            requirement: A threshold to test the plan's value against.
        """

    def explain(
        self, mission: Mission, inquiry: Inquiry | None = None, settings: Settings | None = None
    ) -> Explanation:
        """Analyze the best plan, or the one in `inquiry`. The compute budget applies to each analysis separately."""

    def contingencies(
        self, mission: Mission, settings: Settings | None = None, scope: Scope | None = None
    ) -> ContingencyTable:
        """Return the best plan for each probable combination of events. The compute budget applies to each plan."""

    def solve(
        self,
        mission: Mission,
        settings: Settings | None = None,
        *,
        rules: int | None = None,
        policy_file: PolicyFileArgument = None,
        on_progress: SolveProgressCallback | None = None,
    ) -> Solution:
        """Optimize a closed-loop policy offline, and return it with its value.

        Args:
            mission: The mission.
            settings: The budget of the whole job, by default 10 seconds; the seed; and the cores.
            rules: If given, the result also has a decision list of at most this many rules, with its own value.
            policy_file: A policy to continue from: `Solution.policy_file`, or the path of a file.
            on_progress: Called with the progress at intervals, on the calling thread.
        """

    def query(self, network: Network, question: Question | None = None, settings: Settings | None = None) -> Answer:
        """Return posterior marginals of a Bayesian network, given evidence and interventions."""

    def refit(self, mission: Mission, logs: Iterable[Sequence[Line]], settings: Settings | None = None) -> Mission:
        """Return the mission with its priors replaced by the posteriors given `logs`.

        Args:
            mission: The mission.
            logs: The reports and amendments of each past run, the oldest run first.
            settings: The compute budget and the seed.
        """

    def start_run(
        self,
        mission: Mission,
        settings: Settings | None = None,
        run_id: str | None = None,
        *,
        policy_file: PolicyFileArgument = None,
    ) -> Run:
        """Start a run and return it with its first decision.

        Args:
            mission: The mission.
            settings: They apply to every decision of the run.
            run_id: By default a new id. If a run of the same mission already has it, that run is returned.
            policy_file: A policy to start from: `Solution.policy_file`, or the path of a file that `solve` wrote.

        Raises:
            AlreadyExists: A run of another mission has `run_id`.
        """

    def observe(self, run_id: str, report: Report) -> Decision:
        """Apply a report to a run, and return the new decision.

        Raises:
            OutOfTurn: The report is for a future step, or completes a step a second time.
            Contradiction: It contradicts an earlier report, and `correct` is not set.
            ImpossibleObservation: It has probability 0, and `override` is not set.
        """

    def amend_run(self, run_id: str, amendment: Amendment) -> Decision:
        """Apply an operator's amendment to a run, and return the new decision."""

    def drive_run(self, run_id: str, lines: Iterable[Line]) -> Iterator[Decision | Refusal]:
        """Apply reports and amendments in order, yielding a response for each. A `Refusal` does not end the stream."""

    def watch_run(self, run_id: str, after: int = 0) -> Iterator[Update]:
        """Yield each decision after the sequence number `after`, blocking until the run ends or is deleted."""

    def explain_run(self, run_id: str, settings: Settings | None = None) -> RunExplanation:
        """Return the expected value of each candidate action at a run's current step. The run does not change.

        Args:
            run_id: The run's id.
            settings: Its `seconds` and `evaluations` limit the evaluation of the candidates; by default the run's do.
        """

    def export_mission(self, run_id: str) -> Mission:
        """Return the mission that a run started with, with its priors replaced by the run's current posteriors."""

    def get_run(self, run_id: str) -> Run:
        """Return a run with its latest decision."""

    def list_runs(self) -> Iterator[str]:
        """Yield the ids of all runs, in ascending order."""

    def delete_run(self, run_id: str) -> None:
        """Delete a run and its log."""


def send_event(agent: Agent, run_id: str, event: Line) -> Decision:
    """Apply a report or an amendment to a run, and return the new decision."""
    if isinstance(event, Amendment):
        return agent.amend_run(run_id, event)
    return agent.observe(run_id, event)


def validate_sequence_number(after: int) -> None:
    """Raise `InvalidInput` unless `after` is a valid argument of `Agent.watch_run`."""
    if not 0 <= after <= _MAX_SEQUENCE_NUMBER:
        raise InvalidInput(
            f"must be from 0 to {_MAX_SEQUENCE_NUMBER}, got {after}; give the last sequence number received, or 0",
            ("after",),
        )
