"""The exact belief of each component in a run.

The Bayes filter runs on the flat models, for all members of a class at once. A component with evidence that its flat
model does not have, such as a likelihood, an override or a report on a hidden node, takes the tabular filter instead.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.decomposition.classes import FLATTENING_OPTIONS, ComponentClass, Decomposition
from stratagem.agent.lookahead.decomposition.restriction import restrict_history
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints
from stratagem.agent.tabular.filtering import compute_tabular_belief
from stratagem.agent.tabular.limits import NotTabularError
from stratagem.agent.tabular.planning_belief import locate_belief

_KEPT_STATE_COUNT = 2  # A report before the current action invalidates the latest one.


class Beliefs(NamedTuple):
    """The information state of some components of one class at a decision.

    Attributes:
        probabilities: [row, state] the belief.
        limit_states: [row] the limit state.
    """

    probabilities: Floats
    limit_states: Ints

    def select_rows(self, rows: Ints) -> Beliefs:
        """Return the information states with those indices."""
        return Beliefs(self.probabilities[rows], self.limit_states[rows])


class FilterState(NamedTuple):
    """The result of the filter at one decision.

    Attributes:
        step: The step of the decision, or 0 before the initial state is sampled.
        evidence_key: Identifies the part of the history that the result depends on.
        beliefs: [class] those of its members.
    """

    step: int
    evidence_key: Hashable
    beliefs: tuple[Beliefs, ...]


def create_empty_beliefs(component_class: ComponentClass, row_count: int) -> Beliefs:
    """Return `row_count` placeholders for step 0, whose transition does not depend on them."""
    return Beliefs(np.zeros((row_count, len(component_class.flat.states))), np.zeros(row_count, np.int64))


def advance_limit_states(component_class: ComponentClass, step: int, beliefs: Beliefs, actions: Ints) -> Ints:
    """Return the limit states [row] that follow the local `actions` [row] at `step`."""
    if not step:
        return beliefs.limit_states
    next_states: Ints = component_class.dynamics.next_limit_states[beliefs.limit_states, actions]
    return next_states


def filter_history(
    decomposition: Decomposition, history: History, earlier_states: Sequence[FilterState]
) -> tuple[FilterState, ...] | None:
    """Return the last few states of the filter, of which the last is that of the current step.

    Args:
        decomposition: The mission.
        history: The run's history.
        earlier_states: An earlier result, from which the filter continues if it is still valid.

    Returns:
        None if a component has taken an action or reached a state that its flat model lacks.
    """
    current_step = history.last_completed_step + 1
    states = [
        state
        for state in earlier_states
        if state.step <= current_step
        and state.evidence_key == _compute_evidence_key(decomposition, history, state.step)
    ]
    step = states[-1].step if states else 0
    beliefs = tuple(create_empty_beliefs(entry, len(entry.nodes)) for entry in decomposition.classes)
    beliefs = states[-1].beliefs if states else beliefs
    try:
        while step < current_step:
            transition = _Transition(history, step)
            beliefs = tuple(map(transition.advance_beliefs, decomposition.classes, beliefs, strict=True))
            step += 1
            if step > current_step - _KEPT_STATE_COUNT:
                states.append(FilterState(step, _compute_evidence_key(decomposition, history, step), beliefs))
    except NotTabularError:
        return None
    return tuple(states[-_KEPT_STATE_COUNT:])


def _compute_evidence_key(decomposition: Decomposition, history: History, step: int) -> Hashable:
    """Return the actions and the evidence before the decision of `step`, and any soft evidence at that step."""
    model = decomposition.model
    early_nodes = [entry.nodes[:, list(entry.flat.layout.early_nodes)].ravel() for entry in decomposition.classes]
    end_variable = model.get_variable(step + 1, 0)
    return (
        history.executed_actions[:step].tobytes(),
        history.observations[:step].tobytes(),
        history.observations[step, np.concatenate(early_nodes)].tobytes(),
        frozenset(variable for variable in history.intervened_variables if variable < end_variable),
        frozenset(entry for entry in history.likelihoods.items() if entry[0] < end_variable),
    )


class _Transition:
    """The actions and the evidence between the decisions of `step` and of the next step."""

    def __init__(self, history: History, step: int) -> None:
        self._history = history
        self._step = step
        self._reports = history.observations[step : step + 2].reshape(1, -1)
        first_variable = step * history.observations.shape[1]
        columns = np.array([*history.intervened_variables, *history.likelihoods], np.int64) - first_variable
        self._has_special_evidence = np.zeros(self._reports.size, np.bool_)  # [2 × node]
        self._has_special_evidence[columns[(columns >= 0) & (columns < self._reports.size)]] = True

    def advance_beliefs(self, component_class: ComponentClass, beliefs: Beliefs) -> Beliefs:
        """Return the next beliefs of all members. Raise `NotTabularError` if the flat model cannot represent one."""
        step = self._step
        members = np.arange(len(component_class.nodes))
        choices = self._history.executed_actions[step, component_class.actions]
        is_executed = (choices[:, None] == component_class.flat.actions).all(axis=2)  # [member, local action]
        if step and not is_executed.any(axis=1).all():
            raise NotTabularError(f"the actions of step {step} exceed a capacity")
        actions = is_executed.argmax(axis=1)
        (is_match,) = component_class.get_observation_table(step).match_reports(self._reports, members)
        outcomes = component_class.compute_outcomes(step, beliefs.probabilities, actions)
        probabilities = (outcomes * is_match[:, :, None]).sum(axis=1)

        is_legal = component_class.find_legal_actions(step, beliefs.probabilities)[members, actions]
        is_exact = is_legal & probabilities.any(axis=1) & ~self._find_unmodeled_evidence(component_class)
        for member in np.flatnonzero(~is_exact).tolist():
            probabilities[member] = self._run_tabular_filter(component_class, member)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        return Beliefs(probabilities, advance_limit_states(component_class, step, beliefs, actions))

    def _find_unmodeled_evidence(self, component_class: ComponentClass) -> Bools:
        """Return whether each member has evidence in this transition that is no observation of its flat model."""
        table = component_class.get_observation_table(self._step)
        is_unmodeled = self._reports[0] != UNKNOWN
        is_unmodeled[table.columns[:, table.states[0] != UNKNOWN]] = False
        is_unmodeled |= self._has_special_evidence
        is_early = np.zeros(component_class.nodes.shape[1], np.bool_)
        is_early[list(component_class.flat.layout.early_nodes)] = True
        columns = component_class.nodes + is_early * component_class.node_count
        has_evidence: Bools = is_unmodeled[columns].any(axis=1)
        return has_evidence

    def _run_tabular_filter(self, component_class: ComponentClass, member: int) -> Floats:
        """Return the next belief [state] of one member, from its whole history."""
        flat = component_class.flat
        nodes = component_class.nodes[member]
        history = restrict_history(self._history, nodes, flat.actions.shape[1], self._step + 1, flat.layout.early_nodes)
        belief = compute_tabular_belief(flat.model, history)
        located = locate_belief(belief, flat, FLATTENING_OPTIONS) if belief else None
        if located is None or located.flat is not flat:
            raise NotTabularError(f"the evidence of step {self._step} leads to a state that was thought unreachable")
        return np.bincount(located.states, located.probabilities, len(flat.states))
