"""Partitions the actions that `legal` restricts into groups, which fall back independently of each other.

A group is a connected component of the actions and the conditions that name them. If idle can be illegal in it, it also
has the actions with which it shares a resource, because its fallback would compete with them.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from stratagem.agent.model.action_set import ActionSet
from stratagem.agent.model.lowering.legality_conditions import ConditionSource


class ConditionGroup(NamedTuple):
    """Some actions, in ascending order of index, and their conditions."""

    actions: list[int]
    sources: list[ConditionSource]


def find_groups(
    actions: ActionSet, sources: Sequence[ConditionSource], idle_forbidding: Collection[ConditionSource]
) -> list[ConditionGroup]:
    """Return the groups. The conditions that name no action form one without actions.

    Args:
        actions: The mission's actions.
        sources: All conditions.
        idle_forbidding: Those that can be false if no action starts.
    """
    edges = [source.actions for source in sources]
    if idle_forbidding:
        resource_edges = _list_resource_users(actions)
        components = DisjointSets([*edges, *resource_edges])
        roots = {components.find_root(action) for source in idle_forbidding for action in source.actions}
        edges += [users for users in resource_edges if components.find_root(users[0]) in roots]
    components = DisjointSets(edges)
    groups: dict[int | None, ConditionGroup] = {}
    for action in sorted({action for edge in edges for action in edge}):
        groups.setdefault(components.find_root(action), ConditionGroup([], [])).actions.append(action)
    for source in sources:
        root = components.find_root(source.actions[0]) if source.actions else None
        groups.setdefault(root, ConditionGroup([], [])).sources.append(source)
    return list(groups.values())


def _list_resource_users(actions: ActionSet) -> list[tuple[int, ...]]:
    """Return, for each resource that is used, the actions that use it. Evidence cannot be skipped, and is left out."""
    users: dict[int, list[int]] = {}
    for action, spec in enumerate(actions.specs):
        if not spec.is_evidence:
            for resource in actions.resources.list_used_resources(action):
                users.setdefault(resource, []).append(action)
    return list(map(tuple, users.values()))


class DisjointSets:
    """The connected components of a hypergraph over integers, by union-find with path halving."""

    def __init__(self, edges: Iterable[Sequence[int]]) -> None:
        self._parents: dict[int, int] = {}
        for edge in edges:
            roots = {self.find_root(element) for element in edge}
            self._parents.update(dict.fromkeys(roots, min(roots, default=0)))

    def find_root(self, element: int) -> int:
        """Return the representative of the component that has `element`."""
        parents = self._parents
        while (parent := parents.get(element, element)) != element:
            parents[element] = parents.get(parent, parent)
            element = parents[element]
        return element
