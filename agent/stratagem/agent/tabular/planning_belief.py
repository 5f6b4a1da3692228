"""A belief as a distribution over the states of a flat model, at the moment of the current step's decision."""

from typing import NamedTuple

import numpy as np

from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints
from stratagem.agent.tabular.evidence import StepEvidence
from stratagem.agent.tabular.expansion import JointTable
from stratagem.agent.tabular.filtering import InterfacePosterior, TabularBelief
from stratagem.agent.tabular.flat_model import FlatModel
from stratagem.agent.tabular.flattening import FlatteningOptions, get_flat_model
from stratagem.agent.tabular.forward_pass import compute_joint_table
from stratagem.agent.tabular.solvers.problem import SparseBelief


class FlatBelief(NamedTuple):
    """A flat model with a distribution over its states.

    Attributes:
        flat: The model.
        states: The states of positive probability, in ascending order.
        probabilities: Their probabilities.
        ignores_evidence: Whether the current step has evidence on a node that is not early. The distribution is
            conditional on it, but the step's transition is not.
    """

    flat: FlatModel
    states: Ints
    probabilities: Floats
    ignores_evidence: bool


def locate_belief(belief: InterfacePosterior, flat: FlatModel, options: FlatteningOptions) -> FlatBelief:
    """Return `belief`, which has a current step, on the model `flat`, which was flattened with `options`.

    If an intervention has led to a state that the model lacks, the result has a new model.

    Raises:
        NotTabularError: That new model exceeds the limits.
    """
    model = belief.model
    evidence = StepEvidence.from_history(model, belief.history, belief.current_step)
    table = compute_joint_table(model, belief.table, belief.current_step, evidence, flat.layout.state_columns)
    located = locate_table(table, flat)
    if located is None:
        new_states = np.column_stack([table.columns[column] for column in flat.layout.state_columns])
        flat = get_flat_model(model, options, seed_states=np.vstack((flat.states, new_states)))
        located = locate_table(table, flat)
        assert located is not None
    ignores_evidence = not evidence.list_reported_nodes(model) <= flat.layout.early_nodes
    return FlatBelief(flat, located.states, located.probabilities, ignores_evidence)


def locate_table(table: JointTable, flat: FlatModel) -> SparseBelief | None:
    """Return a distribution of the state columns as one over the states of `flat`, or None if it lacks one."""
    columns = [table.columns[column] for column in flat.layout.state_columns]
    states, indices = np.unique(flat.find_states(columns, len(table.probabilities)), return_inverse=True)
    if states[0] == UNKNOWN:
        return None
    return SparseBelief(states, np.bincount(indices, table.probabilities) / table.probabilities.sum())


def add_early_evidence(belief: TabularBelief, options: FlatteningOptions) -> FlatteningOptions:
    """Return `options` in which each node with evidence at the current step is early, unless an action affects it."""
    model = belief.model
    nodes = StepEvidence.from_history(model, belief.history, belief.current_step).list_reported_nodes(model)
    if options.observations != "none":
        nodes = {node for node in nodes if model.nodes[node].observability != "before"}
    action_count = len(model.actions.specs)
    early_nodes = (node for node in nodes if min(find_step_ancestors(model, [node])) >= action_count)
    return options._replace(extra_early_nodes=frozenset(early_nodes))
