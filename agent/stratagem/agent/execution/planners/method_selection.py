"""Online algorithm selection between the fitted value function and the rollouts of decision lists.

In a *comparison*, both get a part of one decision's time, and the one whose policy has the higher simulated value acts.
The winner then gets all of the time until the next comparison. These become rarer while the same method keeps winning.
"""

from math import hypot

from stratagem.agent.execution.planners.interface import ComparisonRecord, PlannerOutput
from stratagem.agent.execution.planners.lookahead_base import VALUE_FUNCTION_METHOD, DecisionContext, PolicyValue
from stratagem.agent.execution.planners.rollout import plan_with_rollouts
from stratagem.agent.execution.planners.value_function import (
    ValueFunctionDecision,
    can_represent_decision,
    create_learning_budget,
)
from stratagem.agent.inference.paired_difference import PairedDifference
from stratagem.agent.lookahead.value_learning.circuit import CompiledCircuit
from stratagem.agent.lookahead.value_learning.simulator import SECONDS_PER_EVALUATION

_COMPARISON_TIME_FRACTION = 0.55  # For the value function.
_COMPARISON_TRAINING_FRACTION = 0.92  # Of that. The rest evaluates the policy.
_MIN_COMPARISON_BATCH_COUNT = 5  # If the time allows fewer batches, the rollouts get all of it.
_SIGNIFICANT_Z_SCORE = 1.5  # The value function must win by this many standard errors, unless it won last time.
_MIN_BATCHES_FOR_TIE = 100  # After less training, a tie is no loss: a sparse reward may not have been found yet.
_WIN_INTERVAL_FACTOR = 4  # The value function improves with time, so a win is likely to last.
_LOSSES_PER_INTERVAL = 4  # After this many losses, comparisons are one more decision apart.


def plan_approximately(context: DecisionContext) -> PlannerOutput:
    """Decide by the value function or by rollouts with the remaining budget."""
    circuit = context.warm_start.circuit
    record = context.warm_start.comparison_record
    if circuit is None or not _has_time_to_learn(context, circuit) or not can_represent_decision(context, circuit):
        return plan_with_rollouts(context)
    if record.decisions_until_comparison == 0:
        return _compare_methods(context, ValueFunctionDecision(context, circuit))
    next_record = record._replace(decisions_until_comparison=record.decisions_until_comparison - 1)
    context.update_warm_start(context.warm_start._replace(comparison_record=next_record))
    if record.streak > 0:
        return ValueFunctionDecision(context, circuit).compute_output()
    return plan_with_rollouts(context)


def _has_time_to_learn(context: DecisionContext, circuit: CompiledCircuit) -> bool:
    """Return whether the value function leads, or a comparison has the time for enough batches."""
    budget = create_learning_budget(context, _COMPARISON_TIME_FRACTION)
    seconds = min(budget.get_remaining_seconds(), budget.max_evaluations * SECONDS_PER_EVALUATION)
    batch_seconds = circuit.step_seconds * (context.model.horizon + 1 - context.current_step)
    return context.warm_start.comparison_record.streak > 0 or seconds >= _MIN_COMPARISON_BATCH_COUNT * batch_seconds


def _compare_methods(context: DecisionContext, decision: ValueFunctionDecision) -> PlannerOutput:
    """Run both methods, record the result in the warm start, and return the winner's decision."""
    budget = create_learning_budget(context, _COMPARISON_TIME_FRACTION)
    decision.train(budget, _COMPARISON_TRAINING_FRACTION)
    value = decision.select_action(budget, search_fraction=0.0)

    reserved_seconds = context.budget.reserved_seconds
    context.budget.reserve_seconds(2 * reserved_seconds)  # Each method's plan may need its evaluation.
    output = plan_with_rollouts(context)
    context.budget.reserve_seconds(reserved_seconds)

    record = context.warm_start.comparison_record
    has_won = record.streak > 0
    if value is not None:
        advantage = _compute_advantage(context, value, output)
        has_won = advantage.exceeds_z_score(0.0 if has_won else _SIGNIFICANT_Z_SCORE)
        is_tied = abs(advantage.mean) <= _SIGNIFICANT_Z_SCORE * advantage.stderr
        is_undecided = is_tied and record.streak <= 0 and decision.learner.batch_count < _MIN_BATCHES_FOR_TIE
        has_only_goals = context.model.objective.rewards.is_empty
        if has_won or has_only_goals or not is_undecided:
            record = _record_result(record, has_won=has_won, has_only_goals=has_only_goals)
    warm_start = output.warm_start._replace(comparison_record=record)
    context.update_warm_start(warm_start)
    return decision.build_output(value) if has_won else output._replace(warm_start=warm_start)


def _compute_advantage(context: DecisionContext, value: PolicyValue, output: PlannerOutput) -> PairedDifference[float]:
    """Return by how much the value function's `value` exceeds that of the rollouts' policy, or else of their plan."""
    summary = context.add_lookahead_summary(output, VALUE_FUNCTION_METHOD, value, overrules=False).lookahead
    assert summary and summary.value is not None
    baseline = PolicyValue(output.plan.value.mean, output.plan.value.stderr)
    if output.lookahead and output.lookahead.value is not None:
        baseline = PolicyValue(output.lookahead.value, output.lookahead.stderr)
    return PairedDifference(summary.value - baseline.mean, hypot(value.stderr, baseline.stderr))


def _record_result(record: ComparisonRecord, *, has_won: bool, has_only_goals: bool) -> ComparisonRecord:
    """Return the record after a comparison that the value function `has_won`, or else lost.

    If the mission `has_only_goals`, the rollouts' open-loop search needs the time, so a loss lasts as long as a win.
    """
    if has_won:
        streak = max(record.streak, 0) + 1
        return ComparisonRecord(streak, decisions_until_comparison=_WIN_INTERVAL_FACTOR**streak)
    streak = min(record.streak, 0) - 1
    interval = _WIN_INTERVAL_FACTOR**-streak if has_only_goals else -streak // _LOSSES_PER_INTERVAL
    return ComparisonRecord(streak, decisions_until_comparison=interval)
