"""Random Bayesian networks, and missions on them, as in section V of Faulkner's paper."""

from typing import Any

import numpy as np

from stratagem.agent.formats.networks.bayesian_network import (
    Network,
    NetworkVariable,
    NodeDefinition,
    make_parent_links,
)
from stratagem.agent.formats.networks.validation import build_network

STATES = ("a", "b", "c")
_MAX_PARENT_COUNT = 3


def generate_network(rng: np.random.Generator, node_count: int, arc_count: int) -> Network:
    """Return a connected network of ternary nodes, whose table rows are uniform on the simplex."""
    parent_sets: list[set[int]] = [set() for _ in range(node_count)]
    tree_order = rng.permutation(node_count).tolist()
    while (added_count := sum(map(len, parent_sets))) < arc_count:
        if added_count < node_count - 1:  # The first arcs form a spanning tree.
            ends = [tree_order[added_count + 1], tree_order[rng.integers(added_count + 1)]]
        else:
            ends = rng.integers(node_count, size=2).tolist()
        parent, child = sorted(ends)
        if parent < child and len(parent_sets[child]) < _MAX_PARENT_COUNT:
            parent_sets[child].add(parent)

    variables = {}
    for node, parents in enumerate(parent_sets):
        links = make_parent_links(f"n{parent}" for parent in sorted(parents))
        table = rng.dirichlet(np.ones(len(STATES)), len(STATES) ** len(parents))
        variables[f"n{node}"] = NetworkVariable(f"n{node}", STATES, definition=NodeDefinition(links, table))
    return build_network("random", variables)


def generate_network_mission(
    rng: np.random.Generator, network: Network, action_count: int, goal_count: int, action_mode: str
) -> dict[str, Any]:
    """Return a mission with mandatory actions on random nodes. Of several goals, the last has a negative weight.

    `action_mode` is "intervention" or "evidence".
    """
    names = rng.permutation(list(network.variables)).tolist()
    weights = [1] * goal_count
    if goal_count > 1:
        weights[-1] = -1
    goal_names = names[action_count : action_count + goal_count]
    return {
        "network": network,
        "actions": {name: {"as": action_mode} for name in names[:action_count]},
        "objective": "sum",
        "goals": [
            {"node": name, "is": "a", "weight": weight} for name, weight in zip(goal_names, weights, strict=False)
        ],
    }
