"""Chooses which variables a forward message eliminates, and in which order, by the greedy min-weight heuristic.

The *targets* must stay in the message. Any other variable is eliminated unless that creates a large factor, in which
case it stays as a *latent* variable. Several strategies are simulated on the interaction graph, and the one with the
smallest message is used.
"""

import heapq
from collections.abc import Collection, Mapping, Sequence
from math import inf, prod
from typing import NamedTuple

from stratagem.agent.inference.belief.forward_message import MAX_GRID_POINTS, MAX_TABLE_ENTRIES, IntractableError
from stratagem.agent.inference.belief.log_factors import Scope

_MAX_MESSAGE_ENTRIES = 2**15  # In all tables, for one value of the parameters.
_MAX_WORK_ENTRIES = 2**24  # In all products.
_MAX_EXTRA_LATENT_COUNT = 16  # Beyond one for each target.
_PREFERRED_LATENT_COUNT = 2
_SMALL_TABLE_ENTRIES = 64
_MEDIUM_TABLE_ENTRIES = 2**10


class _Strategy(NamedTuple):
    is_chronological: bool  # Whether variables are eliminated in the order of the last step that uses them.
    max_entries: int  # Of a factor that an elimination creates.


_STRATEGIES = (
    _Strategy(is_chronological=False, max_entries=_SMALL_TABLE_ENTRIES),
    _Strategy(is_chronological=True, max_entries=_MEDIUM_TABLE_ENTRIES),
    _Strategy(is_chronological=True, max_entries=MAX_TABLE_ENTRIES),
    _Strategy(is_chronological=False, max_entries=MAX_TABLE_ENTRIES),
)


class EliminationOrder(NamedTuple):
    """An order of all variables, in two parts.

    Attributes:
        eliminated: The variables that are summed out of the message.
        retained: The targets and the latent variables. Eliminating them in turn factorizes the message by the chain
            rule.
    """

    eliminated: list[int]
    retained: list[int]


def choose_order(
    scopes: Sequence[Scope],
    axis_lengths: Mapping[int, int],
    targets: Collection[int],
    node_count: int,
    allows_latents: bool = True,
    size_fraction: float = 1.0,
) -> EliminationOrder:
    """Return the order with the smallest message, with a preference for few latent variables.

    Args:
        scopes: The scopes of the factors.
        axis_lengths: The number of states of each variable, and of points of each parameter axis.
        targets: The variables that must be retained.
        node_count: The number of network variables in one step.
        allows_latents: Whether other variables than `targets` may be retained.
        size_fraction: The fraction of the size limits that the order may use.

    Raises:
        IntractableError: Every order exceeds a size limit.
    """
    last_steps = _find_last_steps(scopes, node_count)
    variables = {member for member in last_steps if member >= 0}
    max_work_entries = size_fraction * _MAX_WORK_ENTRIES
    small_message_entries = _SMALL_TABLE_ENTRIES * len(targets)
    max_message_entries = min(max(size_fraction * _MAX_MESSAGE_ENTRIES, small_message_entries), _MAX_MESSAGE_ENTRIES)
    orders_by_cost = {}
    for strategy in _STRATEGIES:
        graph = _InteractionGraph(scopes, axis_lengths)
        priorities = last_steps if strategy.is_chronological else {}
        eliminated, _ = graph.eliminate_variables(variables.difference(targets), priorities, strategy.max_entries)
        remaining = variables.difference(eliminated)
        latent_count = len(remaining) - len(targets)
        if latent_count > (len(targets) + _MAX_EXTRA_LATENT_COUNT if allows_latents else 0):
            continue
        retained, entry_count = graph.eliminate_variables(remaining, {}, _MAX_MESSAGE_ENTRIES)
        is_complete = len(retained) == len(remaining)
        if not is_complete or entry_count > max_message_entries or graph.work_entries > max_work_entries:
            continue
        # The latent causes of successive steps accumulate, until their product with the targets is intractable.
        has_many_latents = latent_count > _PREFERRED_LATENT_COUNT
        order = EliminationOrder(eliminated, retained)
        if not has_many_latents and entry_count <= small_message_entries:
            return order
        orders_by_cost[has_many_latents, entry_count] = order
    if not orders_by_cost:
        raise IntractableError
    return orders_by_cost[min(orders_by_cost)]


def _find_last_steps(scopes: Sequence[Scope], node_count: int) -> dict[int, int]:
    """Return, for each member of `scopes`, the last step of any variable that shares a scope with it."""
    last_steps: dict[int, int] = {}
    for scope in scopes:
        step = max(scope, default=0) // node_count
        for member in scope:
            last_steps[member] = max(step, last_steps.get(member, step))
    return last_steps


class _InteractionGraph:
    """Simulates variable elimination on the undirected graph that connects the members of each scope.

    Attributes:
        work_entries: The total size of the products so far, including their parameter axes.
    """

    def __init__(self, scopes: Sequence[Scope], axis_lengths: Mapping[int, int]) -> None:
        self.work_entries = 0
        self._axis_lengths = axis_lengths
        self._neighbors: dict[int, set[int]] = {}
        for scope in scopes:
            for member in scope:
                self._neighbors.setdefault(member, set()).update(scope)
        for member, neighbors in self._neighbors.items():
            neighbors.remove(member)

    def eliminate_variables(
        self, candidates: set[int], priorities: Mapping[int, int], max_entries: int
    ) -> tuple[list[int], int]:
        """Eliminate each of the `candidates` whose resulting factor has at most `max_entries`.

        The lowest value in `priorities` (0 by default) goes first, and among equal ones the smallest factor.

        Returns:
            The order of the eliminated variables, and the total number of entries in their conditionals.
        """
        pending = set(candidates)
        queue = [(priorities.get(variable, 0), self._count_entries(variable), variable) for variable in pending]
        heapq.heapify(queue)
        order = []
        total_entries = 0
        while queue:
            _, entries, variable = heapq.heappop(queue)
            # An outdated queue item is skipped here, instead of being removed when its size changes.
            if variable not in pending or entries > max_entries or entries != self._count_entries(variable):
                continue
            pending.remove(variable)
            order.append(variable)
            neighbors = self._neighbors.pop(variable)
            table_entries = int(entries) * self._axis_lengths[variable]
            total_entries += table_entries
            self.work_entries += table_entries * prod(self._axis_lengths[axis] for axis in neighbors if axis < 0)
            for neighbor in neighbors:
                self._neighbors[neighbor] |= neighbors
                self._neighbors[neighbor] -= {neighbor, variable}
                if neighbor in pending:
                    heapq.heappush(queue, (priorities.get(neighbor, 0), self._count_entries(neighbor), neighbor))
        return order, total_entries

    def _count_entries(self, variable: int) -> float:
        """Return the size, without parameter axes, of the factor that eliminating `variable` creates.

        It is infinite if the product before the summation exceeds a limit.
        """
        entries = 1
        point_count = 1
        state_count = self._axis_lengths[variable]
        for neighbor in self._neighbors[variable]:
            if neighbor < 0:
                point_count *= self._axis_lengths[neighbor]
            else:
                entries *= self._axis_lengths[neighbor]
            if point_count > MAX_GRID_POINTS or entries * point_count * state_count > MAX_TABLE_ENTRIES:
                return inf
        return entries
