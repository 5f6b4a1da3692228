"""Converts between the decision lists of the rollouts, and rules that name their actions and features."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from stratagem.agent.errors import FieldPath
from stratagem.agent.lookahead.rollout.decision_list import (
    GUARD_LENGTH,
    NO_OP_POLICY,
    JointMode,
    RuleColumn,
    concatenate_rules,
    create_rules,
)
from stratagem.agent.lookahead.rollout.diagram_compiler import TRUE_LITERAL
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.schema.size_limits import MAX_HORIZON
from stratagem.agent.policy.methods.feature_names import index_features_by_name
from stratagem.agent.policy.methods.policy_graph import parse_start
from stratagem.agent.policy.stored_arrays import make_corrupt_error
from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.validation import ValidatedModel

MAX_RULE_COUNT = 100_000
_MAX_RULE_STEP_COUNT = 10_000_000  # Pairs of a rule and a step, which each rollout indexes.

type _LegalityMode = Literal["checked", "forced", "planned"]
type _Step = Annotated[int, Field(ge=1, le=MAX_HORIZON)]

_JOINT_MODE_BY_NAME: dict[_LegalityMode, JointMode] = {
    "checked": JointMode.CHECKED,
    "forced": JointMode.FORCED,
    "planned": JointMode.PLANNED,
}


class StoredRule(ValidatedModel):
    """One rule: at its steps, if its conditions hold and the limits allow it, start an action."""

    action: str
    """The action."""
    state: str
    """The state in which it starts."""
    when: list[str] = []
    """The features that must hold."""
    unless: list[str] = []
    """The features that must not hold."""
    first_step: _Step = 1
    """The rule's first step."""
    last_step: _Step | None = None
    """Its last step, or None for all later ones."""
    legality: _LegalityMode = "checked"
    """How the action is tested against `legal` conditions that couple actions; see `JointMode`."""


def describe_rules(model: CompiledMission, policy: Ints) -> list[StoredRule]:
    """Return the rules of `policy`, which has no schedules and reads only named features."""
    name_by_row = {row: name for name, row in index_features_by_name(model).items()}
    mode_names = {mode.value: name for name, mode in _JOINT_MODE_BY_NAME.items()}
    choice_offsets = model.actions.resources.demands.choice_offsets
    rules = []
    for rule in policy.tolist():
        ground_action = rule[RuleColumn.GROUND_ACTION]
        action = int(choice_offsets.searchsorted(ground_action, "right")) - 1
        guard = dict.fromkeys(rule[RuleColumn.GUARD :])
        literals = [divmod(literal, 2) for literal in guard if literal != TRUE_LITERAL]
        last_step = rule[RuleColumn.LAST_STEP]
        fields = {
            "action": model.actions.names[action],
            "state": model.actions.specs[action].format_choice(ground_action - choice_offsets.item(action)),
            "when": [name_by_row[row] for row, is_negated in literals if not is_negated],
            "unless": [name_by_row[row] for row, is_negated in literals if is_negated],
            "first_step": rule[RuleColumn.FIRST_STEP],
            "last_step": last_step if last_step < model.horizon else None,
            "legality": mode_names[rule[RuleColumn.JOINT_MODE]],
        }
        rules.append(StoredRule.parse(fields))
    return rules


def compile_rules(model: CompiledMission, rules: Sequence[StoredRule], field_path: FieldPath) -> Ints:
    """Return the decision list of `rules`, which is safe to pass to the rollout kernel for `model`.

    Raises:
        InvalidInput: A rule does not fit `model`, or the list is too large.
    """
    compiled_rules = (_compile_rule(model, rule, (*field_path, index)) for index, rule in enumerate(rules))
    policy = concatenate_rules(NO_OP_POLICY, *compiled_rules)
    step_counts = policy[:, RuleColumn.LAST_STEP] - policy[:, RuleColumn.FIRST_STEP] + 1
    if step_counts.sum() > _MAX_RULE_STEP_COUNT:
        raise make_corrupt_error(f"must have at most {_MAX_RULE_STEP_COUNT:,} steps in all", field_path)
    return policy


def _compile_rule(model: CompiledMission, rule: StoredRule, field_path: FieldPath) -> Ints:
    """Return a decision list of one rule."""
    first_step = rule.first_step
    last_step = rule.last_step or model.horizon
    if not first_step <= last_step <= model.horizon:
        message = f"must have steps from 1 to {model.horizon} in order, got {first_step} to {last_step}"
        raise make_corrupt_error(message, field_path)
    mode = _JOINT_MODE_BY_NAME[rule.legality]
    action, choice = parse_start(model, rule.action, rule.state, (*field_path, "action"))
    ground_action = model.actions.resources.demands.choice_offsets[action] + choice
    return create_rules(np.array([ground_action]), first_step, last_step, _compile_guard(model, rule, field_path), mode)


def _compile_guard(model: CompiledMission, rule: StoredRule, field_path: FieldPath) -> Ints:
    """Return the `GUARD_LENGTH` literals of `rule`."""
    row_by_name = index_features_by_name(model)
    conditions = [*((name, False) for name in rule.when), *((name, True) for name in rule.unless)]
    if len(conditions) > GUARD_LENGTH:
        raise make_corrupt_error(f"must have at most {GUARD_LENGTH} conditions, got {len(conditions)}", field_path)
    guard = np.full(GUARD_LENGTH, TRUE_LITERAL)
    for position, (name, is_negated) in enumerate(conditions):
        if name not in row_by_name:
            message = f"the mission has no feature {name!r:.200}"
            raise make_corrupt_error(message, (*field_path, "unless" if is_negated else "when"))
        guard[position] = 2 * row_by_name[name] + is_negated
    return guard
