"""Initial decision lists for the policy search, from a fixed set of templates.

The templates combine the guards of `RuleInitialization` with the actions of the open-loop plan. Each is instantiated
for every style of guard, and with the guards truncated to several lengths. Integer actions also have
base-stock policies (see `threshold_rules`).
"""

from collections.abc import Iterable
from itertools import product

import numpy as np

from stratagem.agent.lookahead.rollout.decision_list import (
    GUARD_LENGTH,
    JointMode,
    RuleColumn,
    concatenate_rules,
    create_rules,
)
from stratagem.agent.lookahead.rollout.diagram_compiler import TRUE_LITERAL
from stratagem.agent.lookahead.rollout.policy_evaluator import PolicyEvaluator
from stratagem.agent.runtime.arrays import Ints

_TOP_ACTION_DIVISORS = (1, 2, 4)  # Templates use all helpful actions, the best half, and the best quarter.
_MAIN_GAIN_RATIO = 10  # A main action has at least the greatest gain divided by this.
_MAX_MAIN_GUARD_LENGTH = 2  # The templates of main actions are used only with guards up to this length.


def build_initial_policies(
    evaluator: PolicyEvaluator, plan_policy: Ints, guard_lengths: Iterable[int] = range(GUARD_LENGTH, 0, -1)
) -> list[Ints]:
    """Return the distinct instances of all templates. Those that do not use the plan's actions come first.

    Args:
        evaluator: Gives the mission and the remaining steps.
        plan_policy: The open-loop plan as a decision list. Every policy keeps its schedules.
        guard_lengths: The numbers of literals to truncate the guards to.
    """
    initialization = evaluator.rollout_model.rule_initialization
    step = evaluator.current_step
    horizon = evaluator.horizon
    is_schedule = plan_policy[:, RuleColumn.GROUND_ACTION] >= initialization.ground_action_count
    planned_rules = plan_policy[~is_schedule]
    reactive_templates = _list_base_stock_templates(evaluator)  # Each is a list of rule arrays to concatenate.
    plan_templates: list[list[Ints]] = []
    styles = zip(initialization.guards, initialization.gains, strict=True)
    for guard_length, (full_guards, gains) in product(guard_lengths, styles):
        guards = np.where(np.arange(GUARD_LENGTH) < guard_length, full_guards, TRUE_LITERAL)
        helpful_actions = (-gains).argsort(kind="stable")[: np.count_nonzero(gains > 0)]
        helpful_rules = create_rules(helpful_actions, step, horizon, guards[helpful_actions])
        for divisor in _TOP_ACTION_DIVISORS:
            if len(helpful_rules) >= divisor:
                reactive_templates.append([helpful_rules[: len(helpful_rules) // divisor]])
        if evaluator.has_checked_conditions:
            forced_rules = create_rules(helpful_actions, step, horizon, guards[helpful_actions], JointMode.FORCED)
            reactive_templates.append([forced_rules])
        if guard_length <= _MAX_MAIN_GUARD_LENGTH:
            # The reverse order gives priority to actions that gain little themselves but enable the others.
            main_rules = helpful_rules[gains[helpful_actions] >= gains.max(initial=0) / _MAIN_GAIN_RATIO]
            reactive_templates += [[main_rules], [main_rules[::-1]]]

        is_planned = np.isin(helpful_actions, planned_rules[:, RuleColumn.GROUND_ACTION])
        delayed_rules = create_rules(helpful_actions, step + 1, horizon, guards[helpful_actions])
        plan_templates += [[helpful_rules[~is_planned]], [delayed_rules]]
        if len(planned_rules):
            plan_templates += _build_guarded_plans(planned_rules, helpful_rules, guards, step, horizon)

    schedule_rules = plan_policy[is_schedule]
    policies = (concatenate_rules(schedule_rules, *template) for template in reactive_templates + plan_templates)
    return list({policy.tobytes(): policy for policy in policies}.values())


def _list_base_stock_templates(evaluator: PolicyEvaluator) -> list[list[Ints]]:
    """Return the base-stock policies, alone and followed by the helpful rules of the actions that are not integers."""
    policies = evaluator.rollout_model.base_stock_policies
    if not policies:
        return []
    initialization = evaluator.rollout_model.rule_initialization
    specs = evaluator.model.actions.specs
    is_integer = np.repeat([spec.node.is_integer for spec in specs], [spec.abort_choice for spec in specs])
    gains = np.where(is_integer, 0, initialization.gains[0])
    actions = (-gains).argsort(kind="stable")[: np.count_nonzero(gains > 0)]
    other_rules = create_rules(actions, evaluator.current_step, evaluator.horizon, initialization.guards[0, actions])
    return [[policy] for policy in policies] + [[policy, other_rules] for policy in policies if len(other_rules)]


def _build_guarded_plans(
    planned_rules: Ints, helpful_rules: Ints, guards: Ints, step: int, horizon: int
) -> list[list[Ints]]:
    """Return the templates that make the plan's actions conditional on their `guards` [ground action, literal]."""
    guarded_rules = planned_rules.copy()
    guarded_rules[:, RuleColumn.GUARD :] = guards[planned_rules[:, RuleColumn.GROUND_ACTION]]
    _, first_indices = np.unique(planned_rules[:, RuleColumn.GROUND_ACTION], return_index=True)
    first_rules = planned_rules[np.sort(first_indices)]
    actions = first_rules[:, RuleColumn.GROUND_ACTION]
    from_current_step = create_rules(actions, step, horizon, guards[actions])
    from_planned_step = create_rules(actions, first_rules[:, RuleColumn.FIRST_STEP], horizon, guards[actions])
    return [
        [guarded_rules],
        [from_current_step],
        [from_planned_step],
        [guarded_rules, from_planned_step],
        [guarded_rules, helpful_rules],
        [helpful_rules, planned_rules],
    ]
