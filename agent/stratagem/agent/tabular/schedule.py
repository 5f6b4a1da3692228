"""The order in which an expansion adds the variables of a step, and the point at which it drops each one.

The order is a depth-first post-order, so that a variable is added just before its first use. A variable that cannot
add rows, because it is deterministic or observed, moves up to the point at which its parents are present.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from stratagem.agent.tabular.families import Family


class Operation(NamedTuple):
    """The addition of one variable to the rows.

    Attributes:
        column: The variable.
        family: Its distribution; None if the rows already have it.
        dead_columns: The columns that nothing needs afterwards.
    """

    column: int
    family: Family | None
    dead_columns: list[int]


class ScheduleRequest(NamedTuple):
    """The columns that determine a schedule.

    Attributes:
        given: Those that the rows have at the start.
        kept: Those that they must have at the end.
        measured: Those that they must have at some point.
        observed: Those of `measured` that have only one state with a positive likelihood.
    """

    given: frozenset[int]
    kept: frozenset[int]
    measured: frozenset[int]
    observed: frozenset[int] = frozenset()


def build_schedule(request: ScheduleRequest, get_family: Callable[[int], Family]) -> list[Operation]:
    """Return an operation for each given column, then for each other column that the request needs."""
    roots = sorted(request.kept | request.measured, key=lambda column: (column not in request.observed, -column))
    families = collect_ancestors(roots, request.given, get_family)
    order = [*sorted(request.given), *_order_columns(families, request.observed)]

    last_use = {column: index for index, column in enumerate(order)}
    for index, column in enumerate(order):
        if column in families:
            last_use.update((column - distance, index) for distance in families[column].parent_distances)
    operations = [Operation(column, families.get(column), []) for column in order]
    for column, index in last_use.items():
        if column not in request.kept:
            operations[index].dead_columns.append(column)
    return operations


def collect_ancestors(
    roots: Iterable[int], given: Collection[int], get_family: Callable[[int], Family]
) -> dict[int, Family]:
    """Return the families of `roots` and of their ancestors, up to the `given` columns, in depth-first post-order."""
    families: dict[int, Family] = {}
    for root in roots:
        stack = [root]
        while stack:
            column = stack.pop()
            if column in given or column in families:
                continue
            family = get_family(column)
            parents = [column - distance for distance in reversed(family.parent_distances)]
            missing_parents = [parent for parent in parents if parent not in given and parent not in families]
            if missing_parents:
                stack += [column, *missing_parents]
            else:
                families[column] = family
    return families


def _order_columns(families: Mapping[int, Family], observed: Collection[int]) -> list[int]:
    """Return the keys of `families` in their order, but with those that add no rows as early as possible."""
    priorities = {
        column: (family.max_outcome_count > 1 and column not in observed, rank, column)
        for rank, (column, family) in enumerate(families.items())
    }
    children: dict[int, list[int]] = {column: [] for column in families}
    missing_counts = dict.fromkeys(families, 0)
    for column, family in families.items():
        for distance in family.parent_distances:
            if column - distance in families:
                children[column - distance].append(column)
                missing_counts[column] += 1

    ready = [priorities[column] for column, count in missing_counts.items() if not count]
    heapify(ready)
    order = []
    while ready:
        *_, column = heappop(ready)
        order.append(column)
        for child in children[column]:
            missing_counts[child] -= 1
            if not missing_counts[child]:
                heappush(ready, priorities[child])
    return order
