"""Structural relevance: the nodes that have a directed path, of any duration, to the objective or to a sensor.

It needs no unrolled network, so it applies to ongoing missions and to large flat ones.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import Bools
from stratagem.agent.runtime.graph_search import find_reachable

_CACHED_MISSION_COUNT = 32


def find_ancestors(model: CompiledMission, nodes: Iterable[int]) -> set[int]:
    """Return `nodes` with their ancestors at any lag."""
    return find_reachable(nodes, lambda node: (parent for parent, _ in model.lagged_parents[node]))


def find_informative_nodes(model: CompiledMission) -> set[int]:
    """Return the nodes that may reveal hidden state, so that an action that affects one has information value.

    They are the observation conditions, and the observable nodes that read one with `seen: never`.
    """
    declared_nodes = set(model.chance_nodes.values())
    hidden_nodes = {node for node in declared_nodes if model.nodes[node].observability == "never"}
    informative_nodes = set(model.observation_condition_nodes.values())
    visited_nodes = set(hidden_nodes)
    frontier = hidden_nodes
    while frontier:
        children = model.find_children(frontier) - visited_nodes
        visited_nodes |= children
        informative_nodes |= children & declared_nodes
        frontier = children - declared_nodes  # An expression reads its parents through auxiliary nodes.
    return informative_nodes


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def list_sensing_action_names(model: CompiledMission) -> list[str]:
    """Return the names of the actions that affect one of `find_informative_nodes`."""
    ancestors = find_ancestors(model, find_informative_nodes(model))
    return [name for action, name in enumerate(model.actions.names) if action in ancestors]


def find_relevant_nodes(model: CompiledMission) -> set[int]:
    """Return the nodes of the objective, those of `find_informative_nodes`, and the ancestors of both."""
    _, objective_nodes = model.split_variable(model.objective.variables)
    ancestors = find_ancestors(model, find_informative_nodes(model) | set(np.unique(objective_nodes).tolist()))
    # An `as: evidence` action informs the ancestors of its effect too.
    ancestors.update(action for action, _ in model.evidence_actions)
    return ancestors


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def find_inert_actions(model: CompiledMission) -> Bools:
    """Return for each action whether it is optional, and neither a node nor another action depends on it."""
    actions = model.actions
    is_forced = np.array([spec.is_required or spec.sets_effect for spec in actions.specs], np.bool_)
    is_inert: Bools = ~(actions.is_predecessor | is_forced)
    is_inert[[parent for parents in model.lagged_parents for parent, _ in parents if parent < len(is_inert)]] = False
    return is_inert


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def list_disconnected_names(model: CompiledMission) -> list[str]:
    """Return `list_irrelevant_names` of `find_relevant_nodes`. It is cached, since each decision reports it."""
    return list_irrelevant_names(model, {model.nodes[node].name for node in find_relevant_nodes(model)})


def list_irrelevant_names(model: CompiledMission, relevant_names: Iterable[str]) -> list[str]:
    """Return the sorted names of the mission's nodes that are not among `relevant_names`, and precede none of them."""
    return sorted({*model.actions.names, *model.chance_nodes} - model.actions.include_predecessors(relevant_names))
