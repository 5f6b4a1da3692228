"""Maximal feasible subsets and minimal conflict sets, by bisection as in QuickXplain (Junker, 2004).

Both need a monotone test: every subset of a feasible set is feasible. With k of n items in conflict, they call it
O(k log n) times.
"""

from collections.abc import Callable, Sequence


def find_maximal_feasible_subset[Item](items: Sequence[Item], is_feasible: Callable[[list[Item]], bool]) -> list[Item]:
    """Return the subset that results from adding each item, in order, unless it makes the subset infeasible."""
    accepted: list[Item] = []
    pending = [list(items)]
    while pending:
        group = pending.pop()
        if is_feasible(accepted + group):
            accepted += group
        elif len(group) > 1:
            middle = len(group) // 2
            pending += [group[middle:], group[:middle]]
    return accepted


def find_minimal_conflict[Item](items: Sequence[Item], is_feasible: Callable[[list[Item]], bool]) -> list[Item]:
    """Return an infeasible subset of the infeasible `items` that becomes feasible when any one item is removed."""

    def remove_items(indices: list[int]) -> list[Item]:
        removed = set(indices)
        return [item for index, item in enumerate(items) if index not in removed]

    def is_still_infeasible(removed_indices: list[int]) -> bool:
        return not is_feasible(remove_items(removed_indices))

    return remove_items(find_maximal_feasible_subset(range(len(items)), is_still_infeasible))
