"""The operations on runs: for each event, update the belief, replan, assign staff, and store the decision.

Runs of one mission often receive the same events. A decision that was proved optimal is therefore memoized under a hash
chain of the mission, the settings and the events, and reused by any run with the same hash.
"""

import hashlib
import logging
import math
import uuid
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stratagem.agent.errors import AlreadyExists, Cancelled, InvalidInput, NotFound, OutOfTurn
from stratagem.agent.execution.action_values import LatestDecision
from stratagem.agent.execution.belief_update import update_belief
from stratagem.agent.execution.decision import compute_decision
from stratagem.agent.execution.decision_assembly import DecisionTrigger
from stratagem.agent.execution.planners.closed_loop import ClosedLoopPlanner
from stratagem.agent.execution.planners.interface import Planner
from stratagem.agent.execution.planners.open_loop import OpenLoopFeedbackPlanner
from stratagem.agent.execution.posterior_export import export_posteriors
from stratagem.agent.execution.run_log import encode_decision
from stratagem.agent.execution.run_repository import RunRepository, RunSnapshot
from stratagem.agent.execution.run_state import RunState
from stratagem.agent.execution.saved_policy import SavedPolicyPlanner, find_covering_policy
from stratagem.agent.execution.staffing.assignment import add_staff_to_decision
from stratagem.agent.execution.staffing.eligibility import remove_ineligible_jobs, validate_eligibility
from stratagem.agent.execution.staffing.protocol import StaffingAdvisor
from stratagem.agent.execution.staffing.reported_staff import extract_selections
from stratagem.agent.execution.tabular_belief_update import update_tabular_belief
from stratagem.agent.execution.tabular_decision import compute_tabular_decision
from stratagem.agent.execution.timeline import Timeline
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.schema.mission import Mission
from stratagem.agent.policy.file_format import POLICY_FILE_PATH
from stratagem.agent.policy.loading import LoadedPolicy
from stratagem.agent.requests import Amendment, Line, PolicyName, Report, Settings
from stratagem.agent.responses import Decision, Run, Update
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cancellation import CancellationToken
from stratagem.agent.runtime.lru_cache import WeightedLruCache
from stratagem.agent.search.planner import compute_initial_belief
from stratagem.agent.storage import Store, validate_log_name
from stratagem.agent.tabular.planner import compute_initial_tabular_belief
from stratagem.agent.tabular.routing import is_tabular, require_general_engine

_MEMO_BYTES = 20 * 2**20
_MAX_MEMOIZED_ENTRY_LENGTH = 4000  # Characters, after compression.
_MAX_MEMOIZED_ONGOING_STEP = 32  # Later events are rarely shared, and one long run would fill the memo.

_logger = logging.getLogger("stratagem")


class RunService:
    """Starts, updates and reads the runs in one store. It is thread-safe, and a failed call changes nothing.

    A method that takes the `run_id` of an existing run raises `NotFound` if there is none.

    Args:
        store: The store that holds the runs' logs.
        create_staffing_advisor: Returns the advisor for a run with the given settings. Without it, decisions assign no
            staff.
        max_runs: The quota of stored runs.
        planner: The planner for the policy "replan"; by default a `ClosedLoopPlanner`.
    """

    def __init__(
        self,
        store: Store,
        create_staffing_advisor: Callable[[Settings], StaffingAdvisor] | None = None,
        max_runs: float = math.inf,
        planner: Planner | None = None,
    ) -> None:
        self._repository = RunRepository(store, max_runs)
        self._create_staffing_advisor = create_staffing_advisor
        self._planner_by_policy: dict[PolicyName, Planner] = {
            "replan": planner or ClosedLoopPlanner(),
            "open-loop-feedback": OpenLoopFeedbackPlanner(),
        }
        self._has_custom_planner = planner is not None
        self._memo: WeightedLruCache[bytes, RunSnapshot] = WeightedLruCache(_MEMO_BYTES)

    def start_run(
        self,
        model: CompiledMission,
        settings: Settings,
        run_id: str | None,
        token: CancellationToken,
        saved_policy: LoadedPolicy | None = None,
    ) -> Run:
        """Start a run and make its first decision, or return the existing run of this mission with `run_id`.

        Args:
            model: The mission.
            settings: The settings for all of the run's decisions. An existing run keeps its own.
            run_id: The run's id, or None to generate one.
            token: The request's deadline and cancellation state.
            saved_policy: A policy for `model` to start from. An existing run keeps its own.

        Raises:
            InvalidInput: `settings` asks for open-loop feedback, which cannot use `saved_policy`.
            AlreadyExists: `run_id` belongs to a run of another mission.
            Exhausted: The quota of runs is reached.
            Cancelled: A stop was requested before the decision was complete.
        """
        run_id = run_id or uuid.uuid4().hex
        validate_log_name(run_id, ("run_id",))
        if saved_policy and settings.policy != "replan":
            raise InvalidInput(f"needs the policy replan, got {settings.policy}; omit one of them", POLICY_FILE_PATH)
        if not self._repository.get_version(run_id).length:
            self._repository.reserve_quota()
            advisor = self._get_staffing_advisor(model, settings)
            initial_model = remove_ineligible_jobs(model, advisor) if advisor else model
            policy_digest = saved_policy.digest if saved_policy else ""
            snapshot = RunSnapshot(
                original_model=model,
                instance_id=uuid.uuid4().hex,
                state=RunState.create_initial(initial_model, settings, saved_policy),
                memo_key=(initial_model.digest + policy_digest + settings.model_dump_json()).encode(),
            )
            snapshot, _ = self._advance_snapshot(snapshot, DecisionTrigger(), token)
            self._repository.create_run(run_id, snapshot)
        if self._repository.load_snapshot(run_id).original_model.digest != model.digest:
            raise AlreadyExists(f"{run_id!r} is a run of another mission; choose another id", ("run_id",))
        return self._repository.read_run(run_id)

    def submit_event(self, run_id: str, event: Line, token: CancellationToken) -> Decision:
        """Apply a report or an amendment to a run, and return the next decision.

        Raises:
            InvalidInput: The event does not fit the mission, or reuses a `request_id`.
            OutOfTurn: The event is for a step that it cannot apply to.
            Contradiction: The report contradicts an earlier one.
            ImpossibleObservation: The observations would have probability 0.
            Cancelled: A stop was requested before the decision was complete.
            Conflict: Other writers came first in every attempt.
        """

        def decide_event(snapshot: RunSnapshot) -> tuple[RunSnapshot, Decision]:
            return self._advance_snapshot(snapshot, self._build_trigger(run_id, snapshot, event), token)

        decision, snapshot = self._repository.append_event(run_id, event, decide_event)
        # This includes a repeated request, whose first attempt may have ended just after storing the report.
        if snapshot is not None and isinstance(event, Report) and event.staff:
            self._record_selections(snapshot, event)
        return decision

    def get_run(self, run_id: str) -> Run:
        """Return a run with its latest decision."""
        return self._repository.read_run(run_id)

    def load_latest_decision(self, run_id: str) -> LatestDecision:
        """Return a run's latest decision, with the state and the planner that can repeat it."""
        snapshot = self._repository.load_snapshot(run_id)
        state = snapshot.state
        planner = None if self._uses_tabular_engine(state) else self._create_planner(state)
        return LatestDecision(state, snapshot.read_decision(), snapshot.version.length, planner)

    def get_generation(self, run_id: str) -> int:
        """Return the id of a run's log for `read_updates`, or 0 if there is no such run."""
        return self._repository.get_version(run_id).generation

    def read_updates(self, run_id: str, generation: int, after: int) -> list[Update]:
        """Return the next batch of decisions after the sequence number `after`, from the log with `generation`."""
        return self._repository.read_updates(run_id, generation, after)

    def export_mission(self, run_id: str) -> Mission:
        """Return the run's original mission, with the run's posteriors as its priors."""
        snapshot = self._repository.load_snapshot(run_id)
        state = snapshot.state
        mission = export_posteriors(snapshot.original_model, state.model, state.history, state.settings)
        return mission or snapshot.original_model.mission

    def list_run_ids(self, after: str, max_count: int) -> list[str]:
        """Return the first `max_count` run ids that are greater than `after`, in ascending order."""
        return self._repository.list_run_ids(after, max_count)

    def delete_run(self, run_id: str, request_id: str | None) -> None:
        """Delete a run. A repeated request with the same `request_id` succeeds, and deletes nothing."""
        self._repository.delete_run(run_id, request_id)

    def _build_trigger(self, run_id: str, snapshot: RunSnapshot, event: Line) -> DecisionTrigger:
        """Collect what the decision after `event` needs from earlier decisions."""
        if isinstance(event, Amendment):
            return DecisionTrigger(event, previous_decision=snapshot.read_decision())
        return DecisionTrigger(event, plan_before_correction=self._find_plan_before_correction(run_id, snapshot, event))

    def _find_plan_before_correction(self, run_id: str, snapshot: RunSnapshot, report: Report) -> States | None:
        """Return the plan from before any report on the step whose observations `report` corrects.

        Return None if it corrects none, or if the mission has no chance constraint whose risk must be recharged. An
        ongoing run never recharges it, since its window lacks the earlier steps.
        """
        model = snapshot.state.model
        corrects_observations = report.correct and (report.observed or report.likelihoods)
        is_future_step = report.step > snapshot.state.history.last_completed_step + 1
        if not corrects_observations or not model.objective.constraints or is_future_step or model.mission.is_ongoing:
            return None
        decision = self._repository.find_first_decision(run_id, snapshot.version, report.step)
        steps = decision.plan.steps[: model.horizon]
        steps += [{}] * (model.horizon - len(steps))
        try:
            return model.actions.parse_plan(steps, ())
        except InvalidInput:  # A later amendment has made that plan invalid.
            return None

    def _advance_snapshot(
        self, snapshot: RunSnapshot, trigger: DecisionTrigger, token: CancellationToken
    ) -> tuple[RunSnapshot, Decision]:
        """Return the snapshot after the trigger's event, and its decision. Nothing is stored."""
        state = self._apply_event(snapshot.state, trigger.event)
        advisor = self._get_staffing_advisor(state.model, state.settings)
        budget = state.settings.start_budget(token)
        # An advisor's model can change between two decisions, so a staffed one is never memoized.
        memo_key = None if advisor else _extend_memo_key(snapshot.memo_key, trigger.event)
        memoized = self._memo.get(memo_key) if memo_key else None
        if memoized is None:
            rng = np.random.default_rng([state.settings.seed, snapshot.version.length])
            state, decision = self._compute_decision(state, snapshot.state.timeline, trigger, budget, rng)
        else:
            state = memoized.state
            decision = _reuse_decision(memoized.read_decision(), budget)
        if advisor:
            previous_decision = snapshot.read_decision() if trigger.event else None
            decision = add_staff_to_decision(state, decision, previous_decision, trigger.event, advisor)
            decision = decision.model_copy(update={"seconds": budget.elapsed_seconds})
        if budget.is_stopped:  # A truncated decision would stay in the log, and be the response to a retry.
            raise Cancelled("the request was cancelled before the decision was complete; send it again")

        decision_entry = encode_decision(decision)
        is_late = decision.plan.first_step > _MAX_MEMOIZED_ONGOING_STEP
        if is_late or not _is_proved_optimal(decision) or len(decision_entry.body) > _MAX_MEMOIZED_ENTRY_LENGTH:
            memo_key = None
        next_snapshot = snapshot._replace(state=state, decision_entry=decision_entry, memo_key=memo_key)
        if memo_key and memoized is None:
            self._memo.put(memo_key, next_snapshot, next_snapshot.estimate_bytes_by_object())
        return next_snapshot, decision

    def _apply_event(self, state: RunState, event: Line | None) -> RunState:
        """Return the state, transferred to the timeline with `event`. No inference is run."""
        if event is None:
            return state
        _validate_not_terminated(state, event)
        timeline = state.timeline.apply_event(event)
        mission = timeline.mission
        previous_mission = state.timeline.mission
        if isinstance(event, Amendment) and (mission.roster, mission.jobs) != (
            previous_mission.roster,
            previous_mission.jobs,
        ):
            advisor = self._get_staffing_advisor(timeline.model, state.settings)
            if advisor:
                validate_eligibility(mission, advisor)
        return state.transfer_to(timeline).prepare_online_planning()

    def _compute_decision(
        self,
        state: RunState,
        previous_timeline: Timeline,
        trigger: DecisionTrigger,
        budget: ComputeBudget,
        rng: np.random.Generator,
    ) -> tuple[RunState, Decision]:
        """Update the belief to the timeline of `state`, and run the planner of the run's policy."""
        event = trigger.event
        seed = state.settings.seed
        previous_history = state.history
        if event is not None:
            state = replace(state, timeline=state.timeline.update_checkpoints(previous_timeline, event, seed, budget))
            previous_history = state.timeline.align_history(previous_timeline)
            trigger = trigger._replace(previous_history=previous_history)
        if self._uses_tabular_engine(state):
            if event is None:
                tabular_belief = compute_initial_tabular_belief(state.model)
            else:
                tabular_belief = update_tabular_belief(state.timeline, previous_history, event)
            has_used_policy = find_covering_policy(state.saved_policy, state.timeline, state.settings) is not None
            state, decision = compute_tabular_decision(state, trigger, tabular_belief, budget, rng)
            return state, _add_policy_source(state, decision, has_used_policy=has_used_policy)
        if event is None:
            belief = compute_initial_belief(state.model, rng, budget)
        else:
            belief = update_belief(state.timeline, previous_history, event, seed, budget, rng)
        planner = self._create_planner(state)
        state, decision = compute_decision(state, trigger, belief, planner, budget, rng)
        has_used_policy = isinstance(planner, SavedPolicyPlanner) and planner.has_used_policy
        return state, _add_policy_source(state, decision, has_used_policy=has_used_policy)

    def _create_planner(self, state: RunState) -> Planner:
        """Return the general engine's planner for the current step of `state`."""
        planner = self._planner_by_policy[state.settings.policy]
        policy = find_covering_policy(state.saved_policy, state.timeline, state.settings)
        return SavedPolicyPlanner(policy, planner) if policy else planner

    def _uses_tabular_engine(self, state: RunState) -> bool:
        """Return whether the tabular engine makes the next decision. A custom planner needs the general one."""
        if self._has_custom_planner and state.settings.policy == "replan":
            require_general_engine(state.model, "a custom planner")
            return False
        return is_tabular(state.model, "run", state.settings)

    def _get_staffing_advisor(self, model: CompiledMission, settings: Settings) -> StaffingAdvisor | None:
        """Return the run's advisor, or None if the mission has no roster."""
        if self._create_staffing_advisor is None or not model.mission.roster:
            return None
        return self._create_staffing_advisor(settings)

    def _record_selections(self, snapshot: RunSnapshot, report: Report) -> None:
        """Pass the staff of a stored report to the advisor as training data. Repeating this has no effect."""
        state = snapshot.state
        advisor = self._get_staffing_advisor(state.model, state.settings)
        if advisor is None:
            return
        model, history = state.timeline.locate_step(report.step)
        selections = extract_selections(model, history, report, key_prefix=snapshot.instance_id)
        try:
            advisor.record_selections(state.model.mission, selections)
        except (InvalidInput, NotFound) as error:  # The report is already stored, so the call must not fail.
            _logger.warning("The advisor rejected a run's staff selections: %s", error)


def _add_policy_source(state: RunState, decision: Decision, *, has_used_policy: bool) -> Decision:
    """Return `decision` with its `policy_source`, if the run has a policy file and has not ended."""
    if state.saved_policy is None or decision.step is None:
        return decision
    return decision.model_copy(update={"policy_source": "saved" if has_used_policy else "online"})


def _validate_not_terminated(state: RunState, event: Line) -> None:
    """Reject a report on a step after the one at which the mission's `terminal` has ended the run."""
    last_step = state.timeline.current_step - 1
    has_later_step = state.history.last_completed_step < state.model.horizon
    if state.is_over and has_later_step and isinstance(event, Report) and event.step > last_step:
        message = f"`terminal` ended the run after step {last_step}, got {event.step}"
        raise OutOfTurn(f"{message}; report on that step or an earlier one", ("step",))


def _extend_memo_key(memo_key: bytes | None, event: Line | None) -> bytes | None:
    """Return the next link of the hash chain, or None if the chain has ended."""
    if memo_key is None:
        return None
    event_json = event.model_dump_json(exclude={"request_id", "what_if"}) if event else ""
    return hashlib.sha256(memo_key + event_json.encode()).digest()


def _reuse_decision(decision: Decision, budget: ComputeBudget) -> Decision:
    """Return a memoized decision with the computation times of this request."""
    plan = decision.plan.model_copy(update={"seconds": budget.elapsed_seconds})
    return decision.model_copy(update={"plan": plan, "seconds": budget.elapsed_seconds})


def _is_proved_optimal(decision: Decision) -> bool:
    """Return whether more computation could not improve `decision`."""
    return decision.plan.optimal and (decision.lookahead is None or decision.lookahead.method == "exact")
