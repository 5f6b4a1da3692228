"""The decision of a fitted value function (see `lookahead.value_learning`): train, search from the root, and report."""

from functools import cached_property
from math import hypot
from typing import override

import numpy as np

from stratagem.agent.execution.planners.action_valuation import ActionEstimates
from stratagem.agent.execution.planners.interface import PlannerOutput
from stratagem.agent.execution.planners.lookahead_base import (
    VALUE_FUNCTION_METHOD,
    DecisionContext,
    LookaheadPlanner,
    PolicyValue,
)
from stratagem.agent.inference.belief.filtering import WindowFilter
from stratagem.agent.lookahead.resolution import has_dominant_weight, list_term_weights
from stratagem.agent.lookahead.rollout.policy_comparison import SIGNIFICANT_Z_SCORE
from stratagem.agent.lookahead.rollout.policy_evaluator import compute_rollout_resolution
from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit, get_circuit
from stratagem.agent.lookahead.value_learning.learner import LearnerState, train_network
from stratagem.agent.lookahead.value_learning.limits import has_only_immediate_options
from stratagem.agent.lookahead.value_learning.root_search import RootSearch
from stratagem.agent.lookahead.value_learning.scenarios import PARTICLE_COUNT
from stratagem.agent.lookahead.value_learning.simulator import BatchSimulator, SimulationProblem
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.runtime.cpu import count_cpus

_MIN_EVALUATION_COUNT = 256  # Under an evaluation limit.
_MAX_VALUE_BATCH_COUNT = 256
_MIN_WEIGHT = 1e-12  # Between these, the squares of returns neither underflow nor overflow in single precision.
_MAX_WEIGHT = 1e12
_RESERVED_BATCH_COUNT = 2  # The time for these is kept for the value and the plan.

# Fractions of the budget that remains at each point of a decision.
_TRAINING_FRACTION = 0.6
_ROOT_SEARCH_FRACTION = 0.9
_HYSTERESIS_FRACTION = 0.3
_COMPLETION_FRACTION = 0.13  # For the open-loop search that completes the plan of a mission with only goals.


def find_circuit(model: CompiledMission) -> CompiledCircuit | None:
    """Return the circuit of a mission whose objective is an expected sum that simulation can resolve, or else None."""
    objective = model.objective
    criterion = objective.criterion
    is_expected_sum = not (objective.is_conjunctive or criterion.is_per_goal or objective.constraints)
    is_risk_neutral = criterion.is_risk_neutral or not model.parameters
    if not (is_expected_sum and is_risk_neutral) or model.actions.scheduled_actions or has_dominant_weight(model):
        return None
    circuit = get_circuit(model) if _fits_single_precision(model) else None
    return circuit if circuit and circuit.candidates else None


def _fits_single_precision(model: CompiledMission) -> bool:
    """Return whether the greatest goal weight, reward range or weighted cost has a magnitude that the kernels suit."""
    max_cost = model.objective.cost_weight * model.actions.choice_table.cost.max(initial=0)
    return bool(_MIN_WEIGHT <= list_term_weights(model.objective).max(initial=max_cost) <= _MAX_WEIGHT)


def can_represent_decision(context: DecisionContext, circuit: CompiledCircuit) -> bool:
    """Return whether the current step has not begun, and every open option is an immediate start."""
    history = context.belief.history
    step = context.current_step
    evidence_nodes = set(np.flatnonzero(history.observations[step] != UNKNOWN).tolist())
    evidence_nodes.update(
        node for evidence_step, node in map(context.model.split_variable, history.likelihoods) if evidence_step == step
    )
    if history.executed_actions[step].any() or not evidence_nodes <= circuit.information.early_nodes:
        return False
    if not (context.has_feasible_choice and has_only_immediate_options(context.constraint_counters)):
        return False
    return not _can_delay_mandatory_action(context)


def _can_delay_mandatory_action(context: DecisionContext) -> bool:
    """Return whether a mandatory action waits for one with a choice of durations, which the policy would overlook."""
    counters = context.constraint_counters
    specs = context.model.actions.specs
    return any(
        len({specs[predecessor].durations[choice] for choice in specs[predecessor].start_choices}) > 1
        for action in set(counters.action[counters.mandatory_options].tolist())
        for predecessor in specs[action].predecessors
        if counters.first_finish_step[predecessor] >= context.current_step
    )


def create_learning_budget(context: DecisionContext, fraction: float) -> ComputeBudget:
    """Return `fraction` of the decision's remaining time, with its own count of the decision's evaluations."""
    budget = context.budget
    evaluation_count = max(budget.max_evaluations, _MIN_EVALUATION_COUNT)
    return budget.create_stage_budget(fraction * budget.get_remaining_seconds(), evaluation_count)


def create_simulator(context: DecisionContext, circuit: CompiledCircuit) -> BatchSimulator:
    """Return a simulator from the decision's belief, with new particles."""
    planner_input = context.planner_input
    belief_updater = WindowFilter(context.model, planner_input.settings.seed)
    particles = belief_updater.sample_states(context.belief, PARTICLE_COUNT, planner_input.rng)
    history = context.belief.history
    return BatchSimulator(SimulationProblem(context.model, circuit, history, particles, context.constraint_counters))


class ValueFunctionPlanner(LookaheadPlanner):
    """An `OnlinePlanner` that uses a fitted value function wherever one applies, and otherwise open-loop feedback."""

    @override
    def plan_closed_loop(self, context: DecisionContext) -> PlannerOutput:
        circuit = context.warm_start.circuit
        if circuit and can_represent_decision(context, circuit):
            return ValueFunctionDecision(context, circuit).compute_output()
        return context.plan_open_loop()


class ValueFunctionDecision:
    """One decision, for which `can_represent_decision` holds.

    Attributes:
        learner: What has been learned so far. It is also in the context's warm start.
    """

    def __init__(self, context: DecisionContext, circuit: CompiledCircuit) -> None:
        self._context = context
        self._rng = context.planner_input.rng
        self._simulator = create_simulator(context, circuit)
        learner = context.warm_start.learner
        if learner is None or learner.feature_names != circuit.features.names:
            learner = LearnerState.create_initial(self._simulator, self._rng)
        self.learner = learner
        self._actions: Bools | None = None  # [step from the current one, candidate] of a typical episode.

    def compute_output(self) -> PlannerOutput:
        """Train, select the action and evaluate it with all of the remaining budget, and return the decision."""
        context = self._context
        searches_plan = self._should_search_plan
        budget = create_learning_budget(
            context, 1 - searches_plan * context.adjust_search_fraction(_COMPLETION_FRACTION)
        )
        self.train(budget, _TRAINING_FRACTION)
        value = self.select_action(budget, _ROOT_SEARCH_FRACTION)
        return self.build_output(value)

    def train(self, budget: ComputeBudget, fraction: float) -> None:
        """Continue the training from the current belief, with `fraction` of `budget`."""
        budget = self._create_stage_budget(budget, fraction)
        thread_count = self._context.planner_input.settings.cores or count_cpus()
        self.learner = train_network(self.learner, self._simulator, budget, self._rng, min(thread_count, count_cpus()))
        self._context.update_warm_start(self._context.warm_start._replace(learner=self.learner, belief_tree=None))

    def select_action(self, budget: ComputeBudget, search_fraction: float) -> PolicyValue | None:
        """Select the current action with `search_fraction` of `budget`, and return its value if the rest suffices."""
        simulator = self._simulator
        network = self.learner.network
        search = RootSearch(simulator, network, budget, self._rng)
        search_budget = self._create_stage_budget(budget, search_fraction)
        action = self._search_action(search, search_budget) if search_fraction else search.greedy_action
        self._actions = action[None]
        if simulator.count_affordable_batches(budget, simulator.horizon) < 1:
            return None
        value, _ = simulator.estimate_value((network, action), budget, self._rng, _MAX_VALUE_BATCH_COUNT)
        self._actions = simulator.find_typical_actions(simulator.horizon)
        return PolicyValue(
            value.mean, hypot(value.stderr, compute_rollout_resolution(self._context.belief, self._context.objective))
        )

    def build_output(self, value: PolicyValue | None) -> PlannerOutput:
        """Return the decision for the selected action, whose `value` is given. Its plan is a typical episode."""
        assert self._actions is not None
        context = self._context
        step = context.current_step
        options = self._simulator.simulation.limits.options[step : step + len(self._actions)][self._actions]
        plan_matrix = context.plan_space.decode_options(options)
        planned_matrix = context.baseline.plan_matrix if context.baseline else context.seed_plan
        overrules = not np.array_equal(plan_matrix[step], planned_matrix[step])
        if context.baseline and not overrules:
            candidate = context.baseline
        elif self._should_search_plan:
            candidate = context.complete_plan(plan_matrix, [])
        else:
            candidate = context.create_candidate(plan_matrix, [])
        output = context.evaluate_candidate(candidate)
        output = output._replace(action_valuer=self._evaluate_actions)
        return context.add_lookahead_summary(output, VALUE_FUNCTION_METHOD, value, overrules=overrules)

    @cached_property
    def _should_search_plan(self) -> bool:
        """Whether the mission has only goals, whose probabilities under the plan its users read."""
        model = self._context.model
        return model.objective.rewards.is_empty and not model.mission.is_ongoing and self._context.has_time_to_search

    def _create_stage_budget(self, budget: ComputeBudget, fraction: float) -> ComputeBudget:
        """Return `fraction` of what remains of `budget`, less the time for the policy's final evaluation."""
        batch_seconds = self._simulator.estimate_batch_seconds(self._simulator.horizon)
        return budget.create_sub_budget(fraction, overhead_seconds=fraction * _RESERVED_BATCH_COUNT * batch_seconds)

    def _find_candidates(self, choices: States) -> Bools:
        """Return the joint actions [..., candidate] for `choices` [..., action]. They omit the irrelevant actions."""
        actions, candidate_choices = np.array(self._simulator.problem.circuit.candidates).T
        is_started: Bools = choices[..., actions] == candidate_choices
        return is_started

    def _search_action(self, search: RootSearch, budget: ComputeBudget) -> Bools:
        """Return the best action that is found, unless its gain does not justify a change of the previous plan."""
        context = self._context
        previous_plan = context.planner_input.previous_plan
        change_penalty = context.planner_input.settings.change_penalty
        was_recommended = context.warm_start.decided_step == context.current_step
        if previous_plan is None or not (change_penalty or was_recommended):
            return search.select_action(budget)
        planned_action = self._find_candidates(previous_plan[context.current_step])
        action = search.select_action(budget.create_sub_budget(1 - _HYSTERESIS_FRACTION))
        change_count = int((action != planned_action).sum())
        if not change_count or not search.is_feasible(planned_action, budget):
            return action
        gain = search.estimate_gain(action, planned_action, budget)
        z_score = SIGNIFICANT_Z_SCORE if was_recommended else 0.0
        return (
            action if gain is None or gain.exceeds_z_score(z_score, change_penalty * change_count) else planned_action
        )

    def _evaluate_actions(self, candidates: States, budget: ComputeBudget, /) -> ActionEstimates:
        """Return the true returns of `candidates` [candidate, action] under the greedy policy, as an `ActionValuer`."""
        simulator = self._simulator
        network = self.learner.network
        search = RootSearch(simulator, network, budget, self._rng)
        actions = self._find_candidates(candidates)
        indices = search.rank_actions(actions, kept_count=2)
        indices = indices[: max(int(simulator.count_affordable_batches(budget, simulator.horizon) / 2), 2)]
        indices = [index for index in indices if search.is_feasible(actions[index], budget)]
        means, stderrs, difference_stderrs = np.full((3, len(candidates)), np.nan)
        if 0 not in indices:
            return ActionEstimates(VALUE_FUNCTION_METHOD, means, stderrs, difference_stderrs)
        policies = [(network, actions[index]) for index in indices]
        returns = simulator.sample_common_returns(policies, budget, self._rng, _MAX_VALUE_BATCH_COUNT)
        values = simulator.summarize_samples(returns)
        means[indices] = values.mean
        stderrs[indices] = values.stderr
        difference_stderrs[indices] = simulator.summarize_samples(returns - returns[0]).stderr
        return ActionEstimates(VALUE_FUNCTION_METHOD, means, stderrs, difference_stderrs, is_lower_bound=True)
