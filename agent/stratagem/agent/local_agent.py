"""`LocalAgent`, the in-process implementation of the `Agent` protocol."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from threading import Lock
from typing import TYPE_CHECKING, override

from stratagem.agent.errors import InvalidInput, NotFound
from stratagem.agent.execution.planners.interface import Planner
from stratagem.agent.execution.posterior_export import refit_from_logs
from stratagem.agent.execution.run_service import RunService
from stratagem.agent.execution.staffing.protocol import StaffingAdvisor
from stratagem.agent.explanation.messages import Explanation, Inquiry
from stratagem.agent.explanation.run_messages import RunExplanation
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.agent.model.lowering.plan_window import compile_for_plan
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.policy.file_format import PolicyFileArgument
from stratagem.agent.policy.loading import load_policy_file
from stratagem.agent.policy.messages import Solution, SolveProgressCallback
from stratagem.agent.protocol import Agent, send_event, validate_sequence_number
from stratagem.agent.requests import (
    Amendment,
    Line,
    PlanStepList,
    PlanSteps,
    Question,
    Report,
    Requirement,
    Scope,
    Settings,
)
from stratagem.agent.responses import Answer, ContingencyTable, Decision, Plan, Refusal, Run, Update, catch_rejection
from stratagem.agent.runtime.cancellation import CancelArgument, convert_to_token
from stratagem.agent.search.contingencies import build_contingency_table
from stratagem.agent.storage import MemoryStore, Store
from stratagem.agent.tabular.dispatch import dispatch_evaluation, dispatch_search
from stratagem.agent.tabular.routing import require_general_engine
from stratagem.agent.warmup import load_kernels

if TYPE_CHECKING:
    from stratagem.agent.advisor import LocalAdvisors
    from stratagem.agent.formats.networks.bayesian_network import Network

_POLL_INTERVAL_SECONDS = 0.02
_RUN_ID_PAGE_SIZE = 1000


class LocalAgent(Agent):
    """An `Agent` that computes in this process. Threads may share one.

    The methods that compute also take `cancel`, a `threading.Event`. Once it is set, a search returns its incumbent
    plan or policy, and an operation on a run raises `Cancelled` and leaves the run unchanged.

    Args:
        store: The storage for runs and advisors; by default in memory.
        max_runs: The maximum number of runs in the store.
        planner: The online planner for runs whose policy is `replan`; by default `ClosedLoopPlanner`.
    """

    # Methods import the modules that only they need, to keep the start-up of other commands short.

    def __init__(self, store: Store | None = None, max_runs: float = inf, *, planner: Planner | None = None) -> None:
        load_kernels()
        self._store = store or MemoryStore()
        self._runs = RunService(self._store, self._create_staffing_advisor, max_runs, planner)
        self._planner = planner
        self._advisors: LocalAdvisors | None = None
        self._advisors_lock = Lock()

    @property
    def planner(self) -> Planner | None:
        """The `planner` argument, which is None for the default."""
        return self._planner

    @property
    def advisors(self) -> LocalAdvisors:
        """The named advisors in the same store."""
        from stratagem.agent.advisor import LocalAdvisors

        with self._advisors_lock:
            if self._advisors is None:
                self._advisors = LocalAdvisors(self._store)
            return self._advisors

    @override
    def plan(self, mission: Mission, settings: Settings | None = None, cancel: CancelArgument = None) -> Plan:
        token = convert_to_token(cancel)
        return next(dispatch_search(compile_mission(mission), settings or Settings(), token, with_improvements=False))

    @override
    def stream_plans(
        self, mission: Mission, settings: Settings | None = None, cancel: CancelArgument = None
    ) -> Iterator[Plan]:
        token = convert_to_token(cancel)
        return dispatch_search(compile_mission(mission), settings or Settings(), token, with_improvements=True)

    @override
    def evaluate(
        self,
        mission: Mission,
        steps: PlanStepList,
        settings: Settings | None = None,
        requirement: Requirement | None = None,
        cancel: CancelArgument = None,
    ) -> Plan:
        token = convert_to_token(cancel)
        validated_steps = PlanSteps.parse({"steps": steps}).steps
        model = compile_for_plan(mission, len(validated_steps), ("steps",))
        return dispatch_evaluation(model, validated_steps, settings or Settings(), requirement, token)

    @override
    def explain(
        self,
        mission: Mission,
        inquiry: Inquiry | None = None,
        settings: Settings | None = None,
        cancel: CancelArgument = None,
    ) -> Explanation:
        from stratagem.agent.explanation.explainer import explain_plan

        token = convert_to_token(cancel)
        inquiry = inquiry or Inquiry()
        if inquiry.plan:
            model = compile_for_plan(mission, len(inquiry.plan.steps), ("plan", "steps"))
        else:
            model = compile_mission(mission)
        return explain_plan(model, inquiry, settings or Settings(), token)

    @override
    def contingencies(
        self,
        mission: Mission,
        settings: Settings | None = None,
        scope: Scope | None = None,
        cancel: CancelArgument = None,
    ) -> ContingencyTable:
        token = convert_to_token(cancel)
        model = compile_mission(mission)
        require_general_engine(model, "`contingencies`")
        return build_contingency_table(model, settings or Settings(), scope or Scope(), token)

    @override
    def solve(
        self,
        mission: Mission,
        settings: Settings | None = None,
        cancel: CancelArgument = None,
        *,
        rules: int | None = None,
        policy_file: PolicyFileArgument = None,
        on_progress: SolveProgressCallback | None = None,
    ) -> Solution:
        from stratagem.agent.policy.request import solve_mission

        token = convert_to_token(cancel)
        return solve_mission(
            mission, settings or Settings(), token, rules=rules, policy_file=policy_file, on_progress=on_progress
        )

    @override
    def query(
        self,
        network: Network,
        question: Question | None = None,
        settings: Settings | None = None,
        cancel: CancelArgument = None,
    ) -> Answer:
        from stratagem.agent.network_query import query_network

        return query_network(network, question or Question(), settings or Settings(), convert_to_token(cancel))

    @override
    def refit(self, mission: Mission, logs: Iterable[Sequence[Line]], settings: Settings | None = None) -> Mission:
        return refit_from_logs(mission, logs, settings or Settings())

    @override
    def start_run(
        self,
        mission: Mission,
        settings: Settings | None = None,
        run_id: str | None = None,
        cancel: CancelArgument = None,
        *,
        policy_file: PolicyFileArgument = None,
    ) -> Run:
        model = compile_mission(mission)
        saved_policy = load_policy_file(model, policy_file)
        return self._runs.start_run(model, settings or Settings(), run_id, convert_to_token(cancel), saved_policy)

    @override
    def observe(self, run_id: str, report: Report, cancel: CancelArgument = None) -> Decision:
        return self._runs.submit_event(run_id, report, convert_to_token(cancel))

    @override
    def amend_run(self, run_id: str, amendment: Amendment, cancel: CancelArgument = None) -> Decision:
        return self._runs.submit_event(run_id, amendment, convert_to_token(cancel))

    @override
    def drive_run(self, run_id: str, lines: Iterable[Line]) -> Iterator[Decision | Refusal]:
        return (catch_rejection(partial(send_event, self, run_id, event)) for event in lines)

    @override
    def watch_run(self, run_id: str, after: int = 0) -> Iterator[Update]:
        for updates in self.poll_run(run_id, after):
            yield from updates
            if not updates:
                time.sleep(_POLL_INTERVAL_SECONDS)

    def poll_run(self, run_id: str, after: int) -> Iterator[list[Update]]:
        """Yield the new updates of a run, possibly none, at each iteration: `watch_run` without blocking.

        Each iteration reads the store, and so includes what other processes wrote.
        """
        validate_sequence_number(after)
        generation = self._runs.get_generation(run_id)
        run = self.get_run(run_id)
        if after > run.sequence:
            message = f"must be at most the run's sequence number {run.sequence}, got {after}"
            raise InvalidInput(message, ("after",))
        has_ended = run.decision.step is None and after == run.sequence
        with suppress(NotFound):  # The run was deleted.
            while not has_ended:
                updates = self._runs.read_updates(run_id, generation, after)
                yield updates
                if updates:
                    after = updates[-1].sequence
                    has_ended = updates[-1].decision.step is None

    @override
    def explain_run(
        self, run_id: str, settings: Settings | None = None, cancel: CancelArgument = None
    ) -> RunExplanation:
        from stratagem.agent.explanation.run_explainer import explain_decision

        latest = self._runs.load_latest_decision(run_id)
        return explain_decision(latest, settings or Settings(), convert_to_token(cancel))

    @override
    def export_mission(self, run_id: str) -> Mission:
        return self._runs.export_mission(run_id)

    @override
    def get_run(self, run_id: str) -> Run:
        return self._runs.get_run(run_id)

    @override
    def list_runs(self, after: str = "") -> Iterator[str]:
        """Yield the ids of the runs that sort after `after`, in ascending order."""
        while page := self._runs.list_run_ids(after, _RUN_ID_PAGE_SIZE):
            yield from page
            after = page[-1]

    @override
    def delete_run(self, run_id: str, request_id: str | None = None) -> None:
        """Delete a run and its log. A repeated call with the same `request_id` succeeds and changes nothing."""
        self._runs.delete_run(run_id, request_id)

    def _create_staffing_advisor(self, settings: Settings) -> StaffingAdvisor:
        """Return the adapter through which a run with a roster uses the advisor that `settings` names."""
        from stratagem.agent.advisor.staffing_adapter import RosterStaffingAdvisor

        return RosterStaffingAdvisor(self.advisors, settings.advisor)
