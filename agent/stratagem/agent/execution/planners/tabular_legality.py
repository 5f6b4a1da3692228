"""`legal` at the current step of a tabular run. A *doubtful* condition is false in some possible state."""

from dataclasses import replace

import numpy as np

from stratagem.agent.errors import format_field_path
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.legality import LegalCondition
from stratagem.agent.runtime.arrays import States
from stratagem.agent.tabular.evidence import StepEvidence
from stratagem.agent.tabular.expansion import ImpossibleEvidenceError
from stratagem.agent.tabular.filtering import TabularBelief
from stratagem.agent.tabular.forward_pass import compute_joint_table
from stratagem.agent.tabular.joint_actions import build_action_mask, build_plan_matrix


def find_doubtful_conditions(belief: TabularBelief, choices: States) -> list[LegalCondition]:
    """Return the doubtful conditions under the current step's `choices` [action], except those of started actions."""
    model = belief.model
    if model.legality is None:
        return []
    step = belief.current_step
    started_choices = belief.history.executed_actions[step]
    conditions = [
        condition
        for condition in model.legality.conditions
        if (owner := condition.owner) is None
        or (model.actions.specs[owner].is_start(choices[owner]) and not started_choices[owner])
    ]
    nodes = [condition.node for condition in conditions]
    evidence = StepEvidence.from_history(model, belief.history, step, choices)
    try:
        table = compute_joint_table(model, belief.table, step, evidence, nodes)
    except ImpossibleEvidenceError:  # The choices contradict the step's own observations.
        table = compute_joint_table(model, belief.table, step, evidence.remove_reports(model), nodes)
    return [condition for condition in conditions if not table.columns[condition.node].all()]


def remove_illegal_overrides(belief: TabularBelief, legal_actions: States) -> tuple[History, list[str]]:
    """Return the history without the current pins and bans that leave no legal action, and the conditions' paths.

    Args:
        belief: The posterior of a mission that has `legal`.
        legal_actions: [joint action, action] the joint actions that are legal in all of its states.
    """
    legality = belief.model.legality
    assert legality is not None
    step = belief.current_step
    history = belief.history

    def find_pinned_conditions(candidate: History) -> list[LegalCondition]:
        idle_choices = np.zeros_like(candidate.executed_actions[step:])
        return find_doubtful_conditions(belief, build_plan_matrix(idle_choices, candidate)[step])

    conditions = [condition for condition in find_pinned_conditions(history) if not condition.is_joint]
    owners = {condition.owner for condition in conditions}
    pins = {key: choice for key, choice in history.pinned_choices.items() if key[0] != step or key[1] not in owners}
    history = replace(history, pinned_choices=pins)

    if not build_action_mask(legal_actions, history, step).any():
        joint_conditions = find_pinned_conditions(history)
        groups = (group for group in legality.groups if not set(joint_conditions).isdisjoint(group.conditions))
        released = {(step, action) for group in groups for action in group.actions}
        history = replace(
            history,
            pinned_choices={key: choice for key, choice in pins.items() if key not in released},
            forbidden_choices=frozenset(ban for ban in history.forbidden_choices if ban[:2] not in released),
        )
        conditions += joint_conditions
    return history, [format_field_path(condition.field_path) for condition in conditions]
