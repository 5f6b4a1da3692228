"""Compiles the mission's decision diagrams to multiplexer instructions on bit planes, and allocates their rows.

The decision nodes become bitwise selects on the tested parents' bit planes (see `multiplexers`). A random leaf becomes
Bernoulli masks, one for each of its states but state 0. Rows and literals are defined in this package's docstring.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntEnum
from itertools import count
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.sampling.simd import ONES_ROW, ZEROS_ROW
from stratagem.agent.lookahead.rollout.multiplexers import PlaneRows, RowDecision, Select, compile_copy, compile_diagram
from stratagem.agent.model.packed_network import PackedNetwork, get_leaf_entries
from stratagem.agent.runtime.arrays import Ints, compute_offsets

TRUE_LITERAL = 2 * ONES_ROW
FIRST_PLANE_ROW = ONES_ROW + 1  # The two constant rows come first, then the planes of the actions and other nodes.
_SCRATCH_BANK_COUNT = 12  # Nodes in different banks share no scratch rows, so their instructions can be interleaved.
_MAX_SELECT_COUNT = 250_000  # Over all diagrams. Each takes about 10 µs to compile and schedule.
_MAX_MASK_COUNT = 35_000  # The distinct random events. Each takes 8 KB of the Bernoulli pool.


class ProgramSizeError(Exception):
    """The step programs would exceed a size limit."""


class MaskLoad(NamedTuple):
    """The instruction to fill the row `target` with a random mask of the `LeafState` with index `mask`, for `node`."""

    target: int
    mask: int
    node: int


class MaskLoadColumn(IntEnum):
    """The columns of an array of `MaskLoad` instructions."""

    TARGET = 0
    MASK = 1
    NODE = 2


class LeafState(NamedTuple):
    """The event that a random leaf with the entries `first_entry:end_entry` takes the one at `position` among them."""

    first_entry: int
    end_entry: int
    position: int


class NodeRoutine(NamedTuple):
    """The instructions that sample one node by one of its diagrams. The mask loads precede the selects."""

    selects: tuple[Select, ...]
    mask_loads: list[MaskLoad]


type RowLookup = Callable[[int, int], range]  # From a node and a lag in steps to that node's bit planes.


class DiagramCompiler:
    """Compiles the diagrams of one network, and records what they need.

    Args:
        network: The mission's network.
        inert_actions: Actions that no diagram tests, and that get no bit planes.

    Attributes:
        state_counts: [node] the number of states; 1 for an inert action.
        plane_offsets: [node] the first of the node's bit planes at the current step.
        row_count: The number of rows allocated so far.
        lagged_rows: For a pair (node, lag), the first of the node's bit planes as they were `lag` steps earlier.
        leaf_states: The distinct random events, which `MaskLoad.mask` indexes.
        prologue: The instructions to run just before the policy acts.
        epilogue: The instructions to run at the end of each step.
        parents: [node] the pairs (parent, lag) in the diagrams compiled so far.
        children: [node] the children in those diagrams.
        random_nodes: The nodes with a random leaf.
        parameterized_nodes: The nodes with a leaf whose probabilities are uncertain.
    """

    def __init__(self, network: PackedNetwork, inert_actions: Ints) -> None:
        self._network = network
        state_counts = network.state_counts.copy()
        state_counts[inert_actions] = 1
        self.state_counts: list[int] = state_counts.tolist()
        self.plane_offsets: Ints = FIRST_PLANE_ROW + compute_offsets(np.append(state_counts - 1, 0))
        self.row_count: int = self.plane_offsets.item(-1)
        self.lagged_rows: dict[tuple[int, int], int] = {}
        self.leaf_states: list[LeafState] = []
        self.prologue: list[Select] = []
        self.epilogue: list[Select] = []
        self.parents: list[set[tuple[int, int]]] = [set() for _ in self.state_counts]
        self.children: list[set[int]] = [set() for _ in self.state_counts]
        self.random_nodes: set[int] = set()
        self.parameterized_nodes: set[int] = set()
        self._select_count = 0
        self._masks_by_distribution: dict[tuple[float, ...], dict[int, int]] = {}  # The mask of each position.
        self._scratch_rows: list[list[int]] = [[] for _ in range(_SCRATCH_BANK_COUNT)]
        self._mask_rows: list[list[int]] = [[] for _ in self.state_counts]  # [node]
        # The row that holds the bitwise OR of some planes, by those planes.
        self._union_rows: dict[tuple[int, ...], int] = {}

    def allocate_rows(self, row_count: int = 1) -> range:
        """Return `row_count` new rows."""
        self.row_count += row_count
        return range(self.row_count - row_count, self.row_count)

    def get_planes(self, node: int, lag: int = 0) -> range:
        """Return the bit planes of `node` as it was `lag` steps earlier, allocating them at their first use."""
        plane_count = self.state_counts[node] - 1
        for shorter_lag in range(1, lag + 1):
            if (node, shorter_lag) not in self.lagged_rows:
                self.lagged_rows[node, shorter_lag] = self.allocate_rows(plane_count).start
        first_row = self.lagged_rows[node, lag] if lag else self.plane_offsets.item(node)
        return range(first_row, first_row + plane_count)

    def append_to_epilogue(self, instructions: Iterable[Select]) -> None:
        """Add `instructions` to those that run at the end of each step."""
        self.epilogue += instructions

    def compile_thresholds(self, planes: Sequence[int], thresholds: Sequence[int]) -> range:
        """Return rows [threshold] that the prologue sets where the state in `planes` is at least the threshold.

        The `thresholds` are states above 0, in ascending order.
        """
        targets = self.allocate_rows(len(thresholds))
        partial_union = ZEROS_ROW
        end_state = len(planes) + 1
        for target, threshold in zip(reversed(targets), reversed(thresholds), strict=True):
            for state in range(threshold, end_state):
                self.prologue.append(Select(target, planes[state - 1], ONES_ROW, partial_union))
                partial_union = target
            end_state = threshold
        return targets

    def compile_sum_thresholds(self, planes: range, other_planes: range, thresholds: Sequence[int]) -> range:
        """Return rows like `compile_thresholds`, for the sum of two states. `other_planes` should be the fewer."""
        minimum_rows = [ONES_ROW, *self.compile_thresholds(planes, range(1, len(planes) + 1)), ZEROS_ROW]  # [state]
        targets = self.allocate_rows(len(thresholds))
        for target, threshold in zip(targets, thresholds, strict=True):
            minimum_states = (threshold - np.arange(len(other_planes) + 1)).clip(0, len(planes) + 1)
            default, *sources = (minimum_rows[state] for state in minimum_states.tolist())
            self.prologue += compile_copy([target], [default])
            cases = zip(other_planes, sources, strict=True)
            self.prologue += [Select(target, plane, source, target) for plane, source in cases if source != default]
        return targets

    def compile_node(self, diagram: int, node: int) -> NodeRoutine:
        """Return the instructions that sample `node` from `diagram`.

        Raises:
            ProgramSizeError: The diagrams compiled so far need too many instructions or masks.
        """
        mask_loads: list[MaskLoad] = []
        selects = self._compile_diagram(
            diagram, node, self.get_planes, lambda entries: self._compile_leaf(entries, node, mask_loads)
        )
        return NodeRoutine(selects, mask_loads)

    def compile_mode(self, diagram: int, node: int, get_planes: RowLookup) -> tuple[Select, ...]:
        """Return the instructions that set `node` to its most likely state, on the rows that `get_planes` gives."""
        return self._compile_diagram(diagram, node, get_planes, self._compile_modal_leaf)

    def compile_predicate(self, node: int, states: Collection[int]) -> int:
        """Return a literal for `node` in one of `states`, which is valid after the epilogue."""
        planes = self.get_planes(node)
        is_negated = 0 in states  # State 0 has no plane, so the predicate is then that no other state holds.
        listed_states = set(range(len(planes) + 1)).difference(states) if is_negated else states
        rows = tuple(planes[state - 1] for state in sorted(listed_states))
        return 2 * self._compile_union(rows) + is_negated

    def _compile_union(self, rows: tuple[int, ...]) -> int:
        """Return a row that holds the bitwise OR of `rows` after the epilogue."""
        if not rows:
            return ZEROS_ROW
        if len(rows) == 1:
            return rows[0]
        if rows not in self._union_rows:
            self._count_selects(len(rows) - 1)
            target = self.allocate_rows().start
            self._union_rows[rows] = target
            partial_union = rows[0]
            for row in rows[1:]:
                self.epilogue.append(Select(target, row, ONES_ROW, partial_union))
                partial_union = target
        return self._union_rows[rows]

    def _compile_diagram(
        self, diagram: int, node: int, get_planes: RowLookup, compile_leaf: Callable[[range], PlaneRows]
    ) -> tuple[Select, ...]:
        """Return the selects that evaluate `diagram` into the planes of `node`.

        `compile_leaf` maps a leaf's entries to the rows that hold its result.
        """
        network = self._network
        row_diagram: list[RowDecision | PlaneRows] = []
        for diagram_node in range(network.diagram_offsets.item(diagram), network.diagram_offsets.item(diagram + 1)):
            data_offset = network.data_offsets.item(diagram_node)
            parent_distance = network.parent_distances.item(diagram_node)
            if parent_distance:
                conditions = get_planes(*self._record_parent(node, parent_distance))
                branches = network.branches[data_offset : data_offset + len(conditions) + 1].tolist()
                row_diagram.append(RowDecision(conditions, branches))
            else:
                row_diagram.append(compile_leaf(get_leaf_entries(network, diagram_node)))
        pool = self._scratch_rows[node % _SCRATCH_BANK_COUNT]
        scratch_rows = (self._get_pooled_row(pool, index) for index in count())
        selects = compile_diagram(row_diagram, get_planes(node, 0), scratch_rows)
        self._count_selects(len(selects))
        return tuple(selects)

    def _count_selects(self, select_count: int) -> None:
        """Add `select_count` to the number of instructions, and raise `ProgramSizeError` if a limit is exceeded."""
        self._select_count += select_count
        if self._select_count > _MAX_SELECT_COUNT or len(self.leaf_states) > _MAX_MASK_COUNT:
            raise ProgramSizeError

    def _record_parent(self, node: int, parent_distance: int) -> tuple[int, int]:
        """Record the parent that lies `parent_distance` network variables before `node`; return it and its lag."""
        step_offset, parent = divmod(node - parent_distance, len(self.state_counts))
        self.parents[node].add((parent, -step_offset))
        self.children[parent].add(node)
        return parent, -step_offset

    def _compile_modal_leaf(self, entries: range) -> PlaneRows:
        """Return the constant rows that encode a leaf's most likely state."""
        network = self._network
        mode = network.entry_states.item(max(entries, key=network.probabilities.item))
        return {mode - 1: ONES_ROW} if mode else {}

    def _compile_leaf(self, entries: range, node: int, mask_loads: list[MaskLoad]) -> PlaneRows:
        """Return the rows that hold a sample of a leaf, and append the loads that fill them to `mask_loads`."""
        probabilities = self._network.probabilities[entries].tolist()
        parameter_columns = self._network.parameter_columns[entries].tolist()
        if sum(map(bool, probabilities)) == 1:
            return self._compile_modal_leaf(entries)
        self.random_nodes.add(node)
        if max(parameter_columns) >= 0:
            self.parameterized_nodes.add(node)
        masks = self._masks_by_distribution.setdefault((*probabilities, *parameter_columns), {})
        rows = {}
        for position, state in enumerate(self._network.entry_states[entries].tolist()):
            if state == 0:  # It has no plane.
                continue
            mask = masks.setdefault(position, len(self.leaf_states))
            if mask == len(self.leaf_states):
                self.leaf_states.append(LeafState(entries.start, entries.stop, position))
            rows[state - 1] = self._get_pooled_row(self._mask_rows[node], len(mask_loads))
            mask_loads.append(MaskLoad(rows[state - 1], mask, node))
        return rows

    def _get_pooled_row(self, pool: list[int], index: int) -> int:
        """Return `pool[index]`, after extending `pool` with new rows if it is too short."""
        if index >= len(pool):
            pool += self.allocate_rows(index + 1 - len(pool))
        return pool[index]
