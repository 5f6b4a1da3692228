"""Reachability in a directed graph, by depth-first search."""

from collections.abc import Callable, Iterable


def find_reachable(starts: Iterable[int], list_successors: Callable[[int], Iterable[int]]) -> set[int]:
    """Return `starts` with the vertices that a directed path leads to from one of them."""
    reached = set(starts)
    stack = list(reached)
    while stack:
        for vertex in list_successors(stack.pop()):
            if vertex not in reached:
                reached.add(vertex)
                stack.append(vertex)
    return reached
