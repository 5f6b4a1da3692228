"""A decision list as a policy: stochastic local search with restarts offline, and rollouts over it in a run.

A run replaces the list's action, or the list, only by one whose gain is significant on new scenarios.
"""

from contextlib import suppress
from math import hypot
from statistics import fmean
from typing import Annotated, Self, override

import numpy as np
from pydantic import Field

from stratagem.agent.errors import InvalidInput
from stratagem.agent.execution.ongoing.truncation import count_effective_steps
from stratagem.agent.execution.planners.interface import PlannerOutput, WarmStart
from stratagem.agent.execution.planners.lookahead_base import DecisionContext, PolicyValue, can_simulate_policies
from stratagem.agent.execution.planners.rollout_valuation import RolloutActionValuer
from stratagem.agent.execution.planners.value_function import find_circuit
from stratagem.agent.inference.sampling.simd import VECTOR_WORDS, WORD_BITS
from stratagem.agent.lookahead.policies.selection import BasePolicySelector
from stratagem.agent.lookahead.policy_improvement import RolloutSearch
from stratagem.agent.lookahead.rollout.bernoulli_pool import SAMPLE_GROUP_COUNT
from stratagem.agent.lookahead.rollout.decision_list import (
    JointMode,
    RuleColumn,
    concatenate_rules,
    convert_plan_to_policy,
    create_rules,
    restrict_to_later_steps,
)
from stratagem.agent.lookahead.rollout.policy_comparison import (
    PROBABLE_Z_SCORE,
    SIGNIFICANT_Z_SCORE,
    estimate_gain,
    estimate_value,
)
from stratagem.agent.lookahead.rollout.rollout_model import get_rollout_model
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.lowering.plan_window import compile_for_plan
from stratagem.agent.policy.interface import PARAMETERS_PATH, MethodResult, SavedPolicy, SolveTask
from stratagem.agent.policy.methods.feature_names import index_features_by_name
from stratagem.agent.policy.methods.first_decision import (
    create_first_context,
    create_rollout_warm_start,
    has_lost_goal,
)
from stratagem.agent.policy.methods.replicates import (
    MIN_REPLICATE_COUNT,
    PRIOR_REPLICATE_COUNT,
    combine_replicate_errors,
)
from stratagem.agent.policy.methods.storable_evaluator import StorableEvaluator
from stratagem.agent.policy.methods.stored_rules import MAX_RULE_COUNT, StoredRule, compile_rules, describe_rules
from stratagem.agent.policy.stored_arrays import make_corrupt_error
from stratagem.agent.requests import PlanStepList
from stratagem.agent.runtime.arrays import Ints, States
from stratagem.agent.runtime.budget import ComputeBudget
from stratagem.agent.search.planner import compute_initial_belief
from stratagem.agent.validation import ValidatedModel

_RULES_PATH = (*PARAMETERS_PATH, "rules")
_BYTES_PER_RULE = 1000

# Fractions of the budget that remains at each point.
_PLAN_SEARCH_FRACTION = 0.15
_POLICY_SEARCH_FRACTION = 0.88
_ROUND_FRACTION = 0.4
_ROUND_COMPARISON_FRACTION = 0.3  # Of what a round's search has left.
_ONLINE_SEARCH_FRACTION = 0.6
_ONLINE_COMPARISON_FRACTION = 0.5
_ONLINE_VALUE_FRACTION = 0.3

# The offline search.
_MAX_SEARCH_PROGRESS = 0.9  # No round starts later.
_MAX_STALLED_ROUND_COUNT = 12
_MIN_SEARCH_STEP_COUNT = 24  # A shorter window of an ongoing mission would favor myopic rules.

# The final evaluation, in batches that each have new particles and parameter samples.
_TAIL_WEIGHT = 1e-3  # An ongoing mission is simulated until the discount factor is below this.
_MAX_BLOCK_COUNT = 256  # Of all batches.
_EPISODES_PER_BLOCK = VECTOR_WORDS * WORD_BITS

# A run, in blocks of scenarios.
_MIN_ONLINE_BLOCK_COUNT = 32  # With fewer, it follows the list without a search.
_ONLINE_Z_SCORE = 2.0


class DecisionListParameters(ValidatedModel):
    """The data of a `DecisionListPolicy`."""

    rules: Annotated[list[StoredRule], Field(max_length=MAX_RULE_COUNT, fail_fast=True)] = []
    """The rules, in order of priority."""
    schedules: PlanStepList = []
    """A plan with only the actions that have `schedules`; empty if there are none."""


class DecisionListPolicy(SavedPolicy):
    """A decision list over observations and past actions, with a fixed schedule for each action that has `schedules`.

    Raises:
        InvalidInput: `parameters` does not fit `model`.
    """

    method = "decision-list"

    def __init__(self, model: CompiledMission, parameters: DecisionListParameters) -> None:
        self._model = model
        self._parameters = parameters
        self._rules = compile_rules(model, parameters.rules, _RULES_PATH)
        schedules = parameters.schedules
        self._schedules = model.actions.parse_plan(schedules, (*PARAMETERS_PATH, "schedules")) if schedules else None

    @classmethod
    @override
    def optimize_policy(cls, task: SolveTask, previous: Self | None, budget: ComputeBudget) -> MethodResult | None:
        model = task.model
        context = create_first_context(task, budget)
        if not (can_simulate_policies(context.belief) and context.has_feasible_choice):
            return None
        if previous:
            plan_matrix = context.seed_plan if previous.initial_plan is None else previous.initial_plan
        elif has_lost_goal(context):
            return None
        else:
            plan_matrix = context.search_baseline(_PLAN_SEARCH_FRACTION).plan_matrix
        step_count = count_effective_steps(model.mission.discount, _TAIL_WEIGHT) if model.mission.is_ongoing else 0
        evaluation_context = _lengthen_window(task, context, step_count)
        search_context = _lengthen_window(task, context, min(step_count, _MIN_SEARCH_STEP_COUNT))
        search_model = search_context.model
        start_policy = (
            compile_rules(search_model, previous.serialize_parameters().rules, _RULES_PATH) if previous else None
        )
        search_budget = budget.create_sub_budget(_POLICY_SEARCH_FRACTION)
        rules = _search_policy(task, search_context, _pad_plan(search_model, plan_matrix), start_policy, search_budget)
        scheduled_plan = plan_matrix * np.isin(np.arange(plan_matrix.shape[1]), model.actions.scheduled_actions)
        schedules = model.actions.serialize_plan(scheduled_plan) if scheduled_plan.any() else []
        policy = cls(model, DecisionListParameters(rules=describe_rules(search_model, rules), schedules=schedules))
        return _evaluate_policy(policy, evaluation_context, _pad_plan(evaluation_context.model, scheduled_plan), budget)

    @classmethod
    @override
    def parse(cls, model: CompiledMission, parameters: object) -> Self:
        validated = DecisionListParameters.parse(parameters, PARAMETERS_PATH)
        if create_rollout_warm_start(model).rollout_model is None:
            raise make_corrupt_error("the mission does not support decision lists", PARAMETERS_PATH)
        if model.mission.is_ongoing and any(rule.first_step > 1 or rule.last_step for rule in validated.rules):
            raise make_corrupt_error("must apply at all steps of an ongoing mission", _RULES_PATH)
        return cls(model, validated)

    @override
    def serialize_parameters(self) -> DecisionListParameters:
        return self._parameters

    @property
    @override
    def byte_count(self) -> int:
        return _BYTES_PER_RULE * len(self._rules)

    @property
    @override
    def initial_plan(self) -> States | None:
        return self._schedules

    @override
    def create_warm_start(self, model: CompiledMission, step_offset: int) -> WarmStart | None:
        rules = self._compile_for_window(model)
        if rules is None:
            return None
        circuit = find_circuit(model) if model.parameters else None  # For online planning after a refit.
        return WarmStart(base_policy=rules, rollout_model=get_rollout_model(model), circuit=circuit)

    @override
    def select_action(self, context: DecisionContext) -> PlannerOutput | None:
        policy = context.warm_start.base_policy
        if policy is None:
            policy = self._compile_for_window(context.model)
        if policy is None or has_lost_goal(context) or not can_simulate_policies(context.belief):
            return None
        return _decide_by_rules(context, policy)

    def _compile_for_window(self, model: CompiledMission) -> Ints | None:
        """Return the decision list for `model`, or None if that is a window without one of its features."""
        if model is self._model:
            return self._rules
        if create_rollout_warm_start(model).rollout_model is None:
            return None
        try:
            return compile_rules(model, self._parameters.rules, _RULES_PATH)
        except InvalidInput:
            return None


def _search_policy(
    task: SolveTask, context: DecisionContext, plan_matrix: States, policy: Ints | None, budget: ComputeBudget
) -> Ints:
    """Improve `policy` or else the plan, in rounds that alternate between a restart and a continuation.

    Each round has new particles, so that the result does not fit one sample of the parameters.
    """
    plan_policy = convert_plan_to_policy(context.constraint_counters, context.plan_space.find_options(plan_matrix))
    is_restart = policy is None
    policy = plan_policy if policy is None else policy
    stalled_round_count = 0
    while True:
        evaluator = StorableEvaluator(context, plan_matrix, is_offline=True)
        policy = concatenate_rules(evaluator.project_policy(policy))
        if budget.progress >= _MAX_SEARCH_PROGRESS or stalled_round_count >= _MAX_STALLED_ROUND_COUNT:
            return policy
        round_budget = budget.create_sub_budget(min(_ROUND_FRACTION / (1 - budget.progress), 1.0))
        selector = BasePolicySelector(evaluator, plan_policy, task.rng)
        candidate = selector.select_policy(None if is_restart else policy, round_budget)
        gain = estimate_gain(evaluator, candidate, policy, round_budget.create_sub_budget(_ROUND_COMPARISON_FRACTION))
        stalled_round_count += 1
        if gain.exceeds_z_score(PROBABLE_Z_SCORE):
            policy = candidate
        if gain.exceeds_z_score(SIGNIFICANT_Z_SCORE):
            stalled_round_count = 0
        is_restart = not is_restart
        task.report_progress(evaluator.estimate_value(policy, 1, budget).mean, None)


def _lengthen_window(task: SolveTask, context: DecisionContext, step_count: int) -> DecisionContext:
    """Return the first decision of a window of up to `step_count` steps, or `context` if no longer one is usable."""
    model = task.model
    feature_names = index_features_by_name(model).keys()
    while step_count > model.horizon:
        with suppress(InvalidInput):
            long_model = compile_for_plan(model.mission, step_count)
            is_supported = create_rollout_warm_start(long_model).rollout_model is not None
            if is_supported and index_features_by_name(long_model).keys() == feature_names:
                belief = compute_initial_belief(long_model, task.rng, context.budget)
                return create_first_context(task, context.budget, belief)
        step_count //= 2
    return context


def _pad_plan(model: CompiledMission, plan_matrix: States) -> States:
    """Return `plan_matrix` [step, action] with idle steps up to the horizon of `model`."""
    padded_plan = model.actions.make_idle_plan()
    padded_plan[: len(plan_matrix)] = plan_matrix
    return padded_plan


def _evaluate_policy(
    policy: DecisionListPolicy, context: DecisionContext, plan_matrix: States, budget: ComputeBudget
) -> MethodResult:
    """Return `policy` with its value on new scenarios of `context`, with the schedules of `plan_matrix`."""
    model = context.model
    rules = compile_rules(model, policy.serialize_parameters().rules, _RULES_PATH)
    evaluator = StorableEvaluator(context, plan_matrix, is_offline=True)
    total_block_count = _count_evaluation_blocks(evaluator, budget)
    has_many_batches = model.parameters and total_block_count >= PRIOR_REPLICATE_COUNT * SAMPLE_GROUP_COUNT
    batch_count = PRIOR_REPLICATE_COUNT if has_many_batches else MIN_REPLICATE_COUNT
    block_count = total_block_count // batch_count
    estimates = [evaluator.estimate_value(rules, block_count, budget)]
    while len(estimates) < batch_count and budget.get_remaining_seconds():
        evaluator = StorableEvaluator(context, plan_matrix, is_offline=True)
        estimates.append(evaluator.estimate_value(rules, block_count, budget))
    return MethodResult(
        policy,
        mean=fmean(estimate.mean for estimate in estimates),
        stderr=hypot(combine_replicate_errors(estimates), evaluator.resolution),
        episode_count=len(estimates) * block_count * _EPISODES_PER_BLOCK,
        step_count=model.horizon if model.mission.is_ongoing else None,
    )


def _count_evaluation_blocks(evaluator: StorableEvaluator, budget: ComputeBudget) -> int:
    """Return the blocks of the final evaluation: a power of 2, so that no batch favors a sample group."""
    if not budget.is_timed:
        return _MAX_BLOCK_COUNT
    affordable_count = budget.get_remaining_seconds() / evaluator.estimate_block_seconds()
    return 1 << (int(np.clip(affordable_count, MIN_REPLICATE_COUNT, _MAX_BLOCK_COUNT)).bit_length() - 1)


def _decide_by_rules(context: DecisionContext, policy: Ints) -> PlannerOutput | None:
    """Return the decision of `policy` or of a significantly better one. Return None if no choice is feasible."""
    if not context.has_feasible_choice:
        return None if context.plan_space.option_counts else context.plan_open_loop()
    evaluator = StorableEvaluator(context, context.seed_plan, is_offline=False)
    budget = context.budget.create_stage_budget(context.budget.get_remaining_seconds(), context.budget.max_evaluations)
    can_estimate_value = evaluator.count_affordable_blocks(budget) >= 1
    acting_policy = policy
    if evaluator.count_affordable_blocks(budget) >= _MIN_ONLINE_BLOCK_COUNT:
        acting_policy, policy = _improve_policy(context, evaluator, policy, budget)
    context.update_warm_start(context.warm_start._replace(base_policy=policy, belief_tree=None))
    plan_matrix = context.plan_space.decode_options(evaluator.find_majority_options(acting_policy, evaluator.horizon))
    value_budget = budget.create_sub_budget(_ONLINE_VALUE_FRACTION)
    value = estimate_value(evaluator, acting_policy, value_budget) if can_estimate_value else None
    output = context.evaluate_candidate(context.create_candidate(plan_matrix, []))
    later_rules = restrict_to_later_steps(acting_policy, context.current_step)
    output = output._replace(action_valuer=RolloutActionValuer(context, evaluator, later_rules))
    policy_value = None if value is None else PolicyValue(value.mean, hypot(value.stderr, evaluator.resolution))
    is_unplanned = not np.array_equal(plan_matrix[context.current_step], context.seed_plan[context.current_step])
    return context.add_lookahead_summary(output, "rollouts", policy_value, overrules=is_unplanned)


def _improve_policy(
    context: DecisionContext, evaluator: StorableEvaluator, policy: Ints, budget: ComputeBudget
) -> tuple[Ints, Ints]:
    """Return the decision list to follow now, and the one to keep for later decisions. By default both are `policy`."""
    step = context.current_step
    planner_input = context.planner_input
    nominal_plan = evaluator.find_majority_options(policy, evaluator.horizon)
    search = RolloutSearch(evaluator, nominal_plan, planner_input.settings.change_penalty, False, planner_input.rng)
    result = search.select_root_action(policy, budget.create_sub_budget(_ONLINE_SEARCH_FRACTION))
    root_rules = create_rules(
        evaluator.counters.ground_action[result.root_action], step, step, joint_mode=JointMode.PLANNED
    )
    candidate = concatenate_rules(evaluator.project_policy(np.concatenate((root_rules, result.base_policy))))
    gain = estimate_gain(evaluator, candidate, policy, budget.create_sub_budget(_ONLINE_COMPARISON_FRACTION))
    if not gain.exceeds_z_score(_ONLINE_Z_SCORE, evaluator.resolution):
        return policy, policy
    if context.model.mission.is_ongoing:  # The new rules may be better only up to the end of the window.
        return candidate, policy
    # The root action is unconditional, so another report on this step must start from the previous rules again.
    current_rules = policy[(policy[:, RuleColumn.FIRST_STEP] <= step) & (policy[:, RuleColumn.LAST_STEP] >= step)]
    current_rules[:, RuleColumn.LAST_STEP] = current_rules[:, RuleColumn.LAST_STEP].clip(max=step)
    return candidate, concatenate_rules(evaluator.project_policy(np.concatenate((current_rules, result.base_policy))))
