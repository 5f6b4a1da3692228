"""The in-memory state of a run between two decisions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stratagem.agent.execution.change_detection import CusumState
from stratagem.agent.execution.event_logs import create_timeline
from stratagem.agent.execution.forecasting import ForecastPrior
from stratagem.agent.execution.planners.interface import WarmStart
from stratagem.agent.execution.planners.preparation import PreparedSolutions, prepare_solutions
from stratagem.agent.execution.planners.risk_allocation import RiskAccount
from stratagem.agent.execution.planners.tabular import prepare_tabular_warm_start
from stratagem.agent.execution.planners.value_function import find_circuit
from stratagem.agent.execution.saved_policy import find_covering_policy, find_mission_policy
from stratagem.agent.execution.timeline import Timeline
from stratagem.agent.execution.timing_calibration import INITIAL_MARGIN_FRACTION, calibrate_timing
from stratagem.agent.inference.belief.filtering import WindowFilter
from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.decomposition.solver import prepare_decomposed_solution
from stratagem.agent.lookahead.rollout.decision_list import shift_policy
from stratagem.agent.lookahead.rollout.rollout_model import get_rollout_model, supports_lookahead
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.ongoing.window import MissionWindow
from stratagem.agent.policy.interface import SavedPolicy
from stratagem.agent.policy.loading import LoadedPolicy
from stratagem.agent.requests import Settings
from stratagem.agent.responses import Decision
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.matching import load_solvers
from stratagem.agent.search.planner import read_start_plans
from stratagem.agent.tabular.routing import is_tabular


@dataclass(frozen=True)
class RunState:
    """Everything that one decision passes to the next. It is immutable, so runs and caches may share it.

    Attributes:
        timeline: The mission with all amendments, and the events so far.
        settings: The run's settings.
        seed_plans: Plan matrices [step, action] for the next search to start from.
        risk_account: The risk that has been allocated to each chance constraint.
        warm_start: The planner's cached work.
        plan_matrix: The plan [step, action] of the latest decision, or None before the first.
        cusum_states: The change detector's statistics that are above 0.
        forecast_prior: The parameters' posterior before the current step's observations, or None to recompute it.
        is_over: Whether the latest decision had no step, because of the horizon or of the mission's `terminal`.
        saved_policy: The policy file that the run started from, if any.
        margin_fraction: The part of the time limit that the next decision reserves, besides its final evaluation.
    """

    timeline: Timeline
    settings: Settings
    seed_plans: Sequence[States]
    risk_account: RiskAccount
    warm_start: WarmStart
    plan_matrix: States | None = None
    cusum_states: Sequence[CusumState] = ()
    forecast_prior: ForecastPrior | None = None
    is_over: bool = False
    saved_policy: LoadedPolicy | None = None
    margin_fraction: float = INITIAL_MARGIN_FRACTION

    @property
    def model(self) -> CompiledMission:
        """The finite mission on which the current step is decided."""
        return self.timeline.model

    @property
    def history(self) -> History:
        """The executed actions, observations and operator overrides, with the filter's checkpoints."""
        return self.timeline.history

    @classmethod
    def create_initial(
        cls, model: CompiledMission, settings: Settings, saved_policy: LoadedPolicy | None = None
    ) -> Self:
        """Return the state before a run's first decision.

        Raises:
            InvalidInput: A plan in `settings.start` does not fit the mission, or its second window is invalid.
        """
        timeline = create_timeline(model)
        policy = find_mission_policy(saved_policy, timeline, settings)
        if model.mission.is_ongoing:  # This fills the caches for the model that the later steps usually share.
            window = MissionWindow.create(model).advance_step(model.actions.make_idle_plan())
            _precompute_model(window.model, settings, policy, window.step_offset)
        seed_plans = read_start_plans(model, settings)
        if policy and policy.initial_plan is not None:
            seed_plans.insert(0, policy.initial_plan)
        return cls(
            timeline=timeline,
            settings=settings,
            seed_plans=seed_plans,
            risk_account=RiskAccount.create_empty(model),
            warm_start=_create_warm_start(timeline, settings, saved_policy),
            saved_policy=saved_policy,
        )

    @classmethod
    def restore_from(
        cls,
        timeline: Timeline,
        settings: Settings,
        decision: Decision,
        cusum_states: Sequence[CusumState],
        saved_policy: LoadedPolicy | None = None,
    ) -> Self:
        """Return the state after a stored `decision`. The filter runs over `timeline` to recompute its checkpoints."""
        budget = settings.start_budget()
        timeline = timeline.update_checkpoints(timeline, None, settings.seed, budget)
        model = timeline.model
        history = timeline.history
        belief = None  # On the tabular engine, the next decision computes the checkpoints.
        if not is_tabular(model, "run", settings):
            rng = np.random.default_rng(settings.seed)
            belief = WindowFilter(model, settings.seed).update_belief(history, budget, rng)
        omitted_step_count = decision.plan.first_step - 1 - history.step_offset
        omitted_steps = model.actions.serialize_plan(history.executed_actions)[:omitted_step_count]
        plan_matrix = model.actions.parse_plan([*omitted_steps, *decision.plan.steps], ())
        plan_matrix[: omitted_step_count + 1] = history.executed_actions[: omitted_step_count + 1]
        return cls(
            timeline=timeline.with_history(belief.history) if belief else timeline,
            settings=settings,
            seed_plans=[plan_matrix],
            risk_account=RiskAccount.restore_from(model, decision),
            warm_start=_create_warm_start(timeline, settings, saved_policy),
            plan_matrix=plan_matrix,
            cusum_states=cusum_states,
            is_over=decision.step is None,
            saved_policy=saved_policy,
        )

    def transfer_to(self, timeline: Timeline) -> Self:
        """Return the state for `timeline`, which has one more event. Plans and risk carry over to its steps."""
        model = timeline.model
        has_advanced = model.mission.is_ongoing and timeline.current_step > self.timeline.current_step
        if model is self.model and not model.mission.is_ongoing:
            return replace(self, timeline=timeline)
        shift = timeline.history.step_offset - self.history.step_offset
        state = replace(
            self,
            timeline=timeline,
            seed_plans=[_transfer_plan(plan_matrix, timeline, shift) for plan_matrix in self.seed_plans],
            plan_matrix=None if self.plan_matrix is None else _transfer_plan(self.plan_matrix, timeline, shift),
        )
        if has_advanced:
            return replace(
                state,
                risk_account=self.risk_account.shift_steps(model, shift),
                warm_start=self._advance_warm_start(timeline, shift),
                # The proposal is for evidence that is now in the checkpoint.
                forecast_prior=self.forecast_prior._replace(proposal=None)
                if self.forecast_prior and model is self.model
                else None,
            )
        if model is self.model:
            return state
        return replace(
            state,
            risk_account=self.risk_account.transfer_to(self.model, model),
            warm_start=_create_warm_start(timeline, self.settings, self.saved_policy),
            forecast_prior=None,
        )

    def prepare_online_planning(self) -> Self:
        """Return the state with the precomputation that a policy file replaced, if that does not cover this step."""
        has_ended = self.history.last_completed_step >= self.model.horizon
        if self.saved_policy is None or has_ended:
            return self
        if find_covering_policy(self.saved_policy, self.timeline, self.settings):
            return self
        usual_fields = _precompute_model(self.model, self.settings, None, self.history.step_offset)._asdict()
        missing_fields = {
            name: usual_fields[name] for name, value in self.warm_start._asdict().items() if value is None
        }
        return replace(self, warm_start=self.warm_start._replace(**missing_fields))

    def _advance_warm_start(self, timeline: Timeline, shift: int) -> WarmStart:
        """Return the warm start for the next window of an ongoing run, whose step indices are lower by `shift`."""
        model = timeline.model
        warm_start = self.warm_start
        if model is self.model:
            policy = warm_start.base_policy
            return warm_start._replace(
                belief_tree=None,
                base_policy=None if policy is None else shift_policy(policy, shift, model.horizon),
                decided_step=max(warm_start.decided_step - shift, 0),
            )
        saved_policy = find_mission_policy(self.saved_policy, timeline, self.settings)
        new_warm_start = _precompute_model(model, self.settings, saved_policy, timeline.history.step_offset)
        factored = new_warm_start.factored_solution
        return new_warm_start._replace(
            factored_solution=factored and factored.select_deeper(warm_start.factored_solution),
            failed_tree_depth=warm_start.failed_tree_depth,
            learner=warm_start.learner,
            comparison_record=warm_start.comparison_record,
            evaluation_slowdown=warm_start.evaluation_slowdown,
            search_slowdown=warm_start.search_slowdown,
        )


def _transfer_plan(plan_matrix: States, timeline: Timeline, shift: int) -> States:
    """Return a plan without its first `shift` steps, truncated or padded with idle steps to the timeline's model."""
    model = timeline.model
    plan_matrix = np.concatenate((plan_matrix[shift:], model.actions.make_idle_plan()))[: model.horizon + 1]
    if model.mission.is_ongoing:  # Its checkpoint replaces these steps, so a deviation in them cannot be evaluated.
        earlier_steps = slice(timeline.history.last_completed_step)
        plan_matrix[earlier_steps] = timeline.history.executed_actions[earlier_steps]
    return plan_matrix


def _create_warm_start(timeline: Timeline, settings: Settings, saved_policy: LoadedPolicy | None) -> WarmStart:
    """Return the result of `_precompute_model`, with the measured speed of a decision's stages."""
    model = timeline.model
    policy = find_mission_policy(saved_policy, timeline, settings)
    warm_start = _precompute_model(model, settings, policy, timeline.history.step_offset)
    budget = settings.start_budget()
    if not budget.is_timed or is_tabular(model, "run", settings):
        return warm_start
    timing = calibrate_timing(model, budget.seconds, settings.method)
    return warm_start._replace(evaluation_slowdown=timing.evaluation_slowdown, search_slowdown=timing.search_slowdown)


def _precompute_model(
    model: CompiledMission, settings: Settings, policy: SavedPolicy | None, step_offset: int
) -> WarmStart:
    """Do a mission's one-time precomputation, so that no decision's time limit pays for it. A `policy` replaces it."""
    if model.mission.roster:
        load_solvers()
    warm_start = policy.create_warm_start(model, step_offset) if policy else None
    if warm_start is not None:
        return warm_start
    if is_tabular(model, "run", settings):
        return prepare_tabular_warm_start(model, settings)
    rollout_model = None
    solutions = PreparedSolutions()
    if settings.policy == "replan":
        rollout_model = get_rollout_model(model) if supports_lookahead(model) else None
        solutions = prepare_solutions(model, settings.start_budget().nominal_seconds)
    circuit = find_circuit(model) if rollout_model else None
    decomposed = prepare_decomposed_solution(model) if rollout_model and not any(solutions) else None
    return WarmStart(
        rollout_model=rollout_model,
        circuit=circuit,
        flat_solution=solutions.flat,
        factored_solution=solutions.factored,
        decomposed_solution=decomposed,
    )
