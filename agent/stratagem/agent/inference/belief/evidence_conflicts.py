"""Diagnoses impossible evidence by a minimal conflict set: observations that are impossible together."""

from dataclasses import replace

import numpy as np

from stratagem.agent.errors import FieldPath, ImpossibleObservation
from stratagem.agent.inference.belief.conditioning import compute_belief
from stratagem.agent.inference.belief.history import History
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import UNKNOWN
from stratagem.agent.runtime.conflict_sets import find_minimal_conflict


def build_impossible_evidence_error(
    model: CompiledMission, history: History, field_path: FieldPath
) -> ImpossibleObservation:
    """Return the error for a `history` with probability 0. It names only the observations of one minimal conflict.

    Args:
        model: The compiled mission.
        history: A history for which `compute_belief` returns None.
        field_path: The field of the input that holds the evidence.
    """
    observed_variables = np.flatnonzero(history.observations != UNKNOWN).tolist()
    evidence_variables = [variable for variable in observed_variables if variable not in history.intervened_variables]

    def is_possible(kept_variables: list[int]) -> bool:
        observations = history.observations.copy()
        observations.put(sorted(set(evidence_variables).difference(kept_variables)), UNKNOWN)
        return compute_belief(model, replace(history, observations=observations), np.random.default_rng(0)) is not None

    conflict = find_minimal_conflict(evidence_variables, is_possible)
    evidence = ", ".join(sorted(_format_observation(model, history, variable) for variable in conflict))
    condition = " under the interventions" if history.intervened_variables else ""
    message = f"the evidence {{{evidence}}} has probability 0{condition}; change the evidence or the model"
    return ImpossibleObservation(message, field_path)


def _format_observation(model: CompiledMission, history: History, variable: int) -> str:
    """Return "node: state", or "node@step: state" if the history has several steps."""
    step, node_index = model.split_variable(variable)
    node = model.nodes[node_index]
    name = f"{node.name}@{step}" if history.last_completed_step > 1 else node.name
    return f"{name}: {node.states[history.observations.item(variable)]}"
