"""Repeats a run's latest decision without storing it, to evaluate actions other than the advised one.

The repetition starts from the run's state alone, so it also works in a process that has no warm start. All values that
leave this module are in the units of `Decision.lookahead.value`.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple, override

import numpy as np

from stratagem.agent.execution.decision import compute_decision
from stratagem.agent.execution.decision_assembly import DecisionTrigger
from stratagem.agent.execution.planners.action_valuation import ActionEstimates
from stratagem.agent.execution.planners.interface import Planner, PlannerInput, PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext, PolicyValue
from stratagem.agent.execution.planners.open_loop import OpenLoopFeedbackPlanner
from stratagem.agent.execution.planners.tabular import TabularPlanner
from stratagem.agent.execution.planners.tabular_legality import find_doubtful_conditions
from stratagem.agent.execution.run_state import RunState
from stratagem.agent.execution.run_values import RunValueConverter
from stratagem.agent.execution.saved_policy import SavedPolicyPlanner
from stratagem.agent.execution.step_conditions import StepConditions
from stratagem.agent.execution.tabular_decision import compute_tabular_decision
from stratagem.agent.inference.belief.checkpoint import RewardTotals
from stratagem.agent.inference.belief.completed_rewards import compute_completed_rewards, has_completed_rewards
from stratagem.agent.inference.belief.filtering import WindowFilter
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.action_set import InapplicableSteps
from stratagem.agent.responses import Decision
from stratagem.agent.runtime.arrays import States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.tabular.filtering import compute_tabular_belief
from stratagem.agent.tabular.open_loop_problem import OpenLoopRequest

_COMPLETED_REWARD_TIME_FRACTION = 0.06


class LatestDecision(NamedTuple):
    """A run's latest decision, with all that is needed to repeat it.

    Attributes:
        state: The run's state after the decision.
        decision: The stored decision.
        sequence: The length of the run's log.
        planner: The run's planner; None on the tabular engine.
    """

    state: RunState
    decision: Decision
    sequence: int
    planner: Planner | None


class RepeatedDecision(ABC):
    """A decision that has been made again, on one of the two engines.

    Attributes:
        history: The run's history, without the pins that the planner ignores because they are illegal.
        inapplicable_steps: The steps at which each action cannot start.
        is_closed_loop: Whether the planner estimated the value of a closed-loop policy.
    """

    history: History
    inapplicable_steps: InapplicableSteps
    is_closed_loop: bool

    def __init__(self, latest: LatestDecision, rng: np.random.Generator) -> None:
        self._state = latest.state
        self._decision = latest.decision
        self._step = latest.state.history.last_completed_step + 1
        self._rng = rng

    @abstractmethod
    def evaluate_actions(self, candidates: States, budget: ComputeBudget) -> ActionEstimates | None:
        """Return the planner's values of `candidates` [candidate, action], or None if it has no `ActionValuer`."""

    @abstractmethod
    def is_legal(self, choices: States, budget: ComputeBudget) -> bool:
        """Return whether the joint action `choices` [action] is legal in every possible state."""

    @abstractmethod
    def _decide_under_pins(self, history: History, state: RunState, budget: ComputeBudget) -> Decision:
        """Return the decision for `history`, by open-loop feedback unless `is_closed_loop`."""

    def decide_with_action(self, choices: States, budget: ComputeBudget) -> Decision:
        """Return the decision that the run would make if the joint action `choices` [action] were pinned."""
        history = self._state.history
        pins = {(self._step, action): choice for action, choice in enumerate(choices.tolist())}
        pinned_history = replace(history, pinned_choices={**history.pinned_choices, **pins})
        state = replace(self._state, settings=self._state.settings.model_copy(update={"change_penalty": 0.0}))
        return self._decide_under_pins(pinned_history, state, budget)

    def _convert_to_run_values(self, estimates: ActionEstimates, totals: RewardTotals | None) -> ActionEstimates:
        """Return the values of the whole run, given the completed steps' reward `totals`."""
        converter = RunValueConverter.create(self._state.model, self._step, totals, self._decision.plan)
        if converter is None:
            return estimates
        return estimates.transform_values(converter.scale, converter.completed_value, converter.completed_stderr)


class _RecordingPlanner:
    """An `OnlinePlanner` that keeps the input and the output of each call to another."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.calls: list[tuple[PlannerInput, PlannerOutput]] = []

    def select_action(self, planner_input: PlannerInput, budget: ComputeBudget, warm_start: WarmStart) -> PlannerOutput:
        """Return the other planner's output."""
        output = self._planner.select_action(planner_input, budget, warm_start)
        self.calls.append((planner_input, output))
        return output


class GeneralRepeatedDecision(RepeatedDecision):
    """A repeated decision on the general engine.

    Attributes:
        planner_input: The decision problem as the planner received it.
    """

    def __init__(
        self, latest: LatestDecision, planner: Planner, budget: ComputeBudget, rng: np.random.Generator
    ) -> None:
        super().__init__(latest, rng)
        state = latest.state
        belief = WindowFilter(state.model, state.settings.seed).update_belief(state.history, budget, rng)
        assert belief is not None
        recorder = _RecordingPlanner(planner)
        compute_decision(state, DecisionTrigger(), belief, recorder, budget, rng)
        self.planner_input, self._output = recorder.calls[-1]
        self.history = self.planner_input.belief.history
        self.inapplicable_steps = self.planner_input.belief.inapplicable_steps
        self.is_closed_loop = self._output.lookahead is not None and self._output.lookahead.value is not None
        self._belief = belief
        if isinstance(planner, SavedPolicyPlanner):  # A saved policy does not cover a step with pins.
            planner = planner.fallback
        self._planner = planner if self.is_closed_loop else OpenLoopFeedbackPlanner()

    @override
    def evaluate_actions(self, candidates: States, budget: ComputeBudget) -> ActionEstimates | None:
        output = self._output
        if output.action_valuer is None:
            return None
        totals = None
        if has_completed_rewards(self._state.model):
            seconds = budget.allocate_seconds(_COMPLETED_REWARD_TIME_FRACTION)
            totals = compute_completed_rewards(self._belief, seconds, self._rng)
        # The summary of a policy whose value is 0 holds what the completed steps add to any value.
        context = DecisionContext(self.planner_input, budget, output.warm_start)
        completed = context.add_lookahead_summary(output, "", PolicyValue(0.0, 0.0), overrules=False).lookahead
        assert completed is not None
        assert completed.value is not None
        estimates = output.action_valuer(candidates, budget).transform_values(1.0, completed.value, completed.stderr)
        return self._convert_to_run_values(estimates, totals)

    @override
    def is_legal(self, choices: States, budget: ComputeBudget) -> bool:
        model = self._state.model
        conditions = [item for item in model.legality.conditions if item.is_joint] if model.legality else []
        if not conditions:  # `history` and `inapplicable_steps` exclude the choices that fail their own condition.
            return True
        step_conditions = StepConditions(model, self.history, self._step, budget, self._rng)
        return not step_conditions.find_doubtful_conditions(choices, conditions)

    @override
    def _decide_under_pins(self, history: History, state: RunState, budget: ComputeBudget) -> Decision:
        belief = replace(self._belief, history=history)
        return compute_decision(state, DecisionTrigger(), belief, self._planner, budget, self._rng)[1]


class TabularRepeatedDecision(RepeatedDecision):
    """A repeated decision on the tabular engine."""

    def __init__(self, latest: LatestDecision, budget: ComputeBudget, rng: np.random.Generator) -> None:
        super().__init__(latest, rng)
        state = latest.state
        belief = compute_tabular_belief(state.model, state.history)
        assert belief is not None
        request = OpenLoopRequest(state.seed_plans, state.plan_matrix, state.settings.change_penalty)
        planner = TabularPlanner(belief, state.model.objective.start_at(self._step), request, budget, rng)
        self._choice = planner.select_action(state.warm_start)
        self._belief = belief
        self.history = state.history
        self.inapplicable_steps = {}
        self.is_closed_loop = self._choice.lookahead is not None and self._choice.lookahead.value is not None

    @override
    def evaluate_actions(self, candidates: States, budget: ComputeBudget) -> ActionEstimates | None:
        if self._choice.action_valuer is None:
            return None
        rewards = self._belief.totals.rewards
        totals = RewardTotals(rewards, np.zeros_like(rewards)) if has_completed_rewards(self._state.model) else None
        return self._convert_to_run_values(self._choice.action_valuer(candidates, budget), totals)

    @override
    def is_legal(self, choices: States, budget: ComputeBudget) -> bool:
        return not find_doubtful_conditions(self._belief, choices)

    @override
    def _decide_under_pins(self, history: History, state: RunState, budget: ComputeBudget) -> Decision:
        if not self.is_closed_loop:
            state = replace(state, warm_start=state.warm_start._replace(flat_solution=None, factored_solution=None))
        belief = replace(self._belief, history=history)
        return compute_tabular_decision(state, DecisionTrigger(), belief, budget, self._rng)[1]


def repeat_decision(latest: LatestDecision, budget: ComputeBudget, rng: np.random.Generator) -> RepeatedDecision:
    """Make the latest decision of a run that has not ended again, within `budget`."""
    if latest.planner is None:
        return TabularRepeatedDecision(latest, budget, rng)
    return GeneralRepeatedDecision(latest, latest.planner, budget, rng)
