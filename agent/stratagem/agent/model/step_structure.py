"""The dependencies within one step of a mission: which nodes are determined before its actions are chosen."""

from collections.abc import Collection, Iterable

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.graph_search import find_reachable


def find_step_ancestors(model: CompiledMission, nodes: Iterable[int], boundary: Collection[int] = ()) -> set[int]:
    """Return `nodes` with their ancestors within the same step. The parents of `boundary` nodes are not followed."""

    def list_parents(node: int) -> list[int]:
        return [] if node in boundary else [parent for parent, lag in model.lagged_parents[node] if lag == 0]

    return find_reachable(nodes, list_parents)


def find_action_descendants(model: CompiledMission) -> set[int]:
    """Return the actions, and the nodes that depend on one within the same step."""
    descendants = set(range(len(model.actions.specs)))
    for node, parents in enumerate(model.lagged_parents):  # In topological order.
        if any(lag == 0 and parent in descendants for parent, lag in parents):
            descendants.add(node)
    return descendants


def find_observed_early_nodes(model: CompiledMission) -> set[int]:
    """Return the nodes that are observed before the action, and their ancestors within the step."""
    return find_step_ancestors(
        model, (index for index, node in enumerate(model.nodes) if node.observability == "before")
    )
