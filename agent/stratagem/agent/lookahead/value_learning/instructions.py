"""Compiles decision diagrams to arithmetic circuits that compute a node's distribution from its parents' planes.

The result is exact if the parents are independent, and therefore also if they are indicators of a known state. A
Boolean node is evaluated from the leaves up, by one interpolation for each decision node. A node with more states is
evaluated from the root down, by propagating the probability of reaching each diagram node.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from stratagem.agent.inference.sampling.simd import ONES_ROW, ZEROS_ROW
from stratagem.agent.lookahead.rollout.diagram_compiler import ProgramSizeError
from stratagem.agent.model.packed_network import PackedNetwork, get_leaf_entries
from stratagem.agent.runtime.arrays import UNKNOWN

_MAX_WORK = 400_000  # Visited diagram nodes plus instructions. Each takes about 2 µs.
_BOOLEAN_STATE_COUNT = 2

type Slot = tuple[int, int]  # A node, and a lag in steps.


class Instruction(NamedTuple):
    """The operation `target = base + weight × (high − low)` on five rows."""

    target: int
    base: int
    weight: int
    high: int
    low: int


class InstructionColumn(IntEnum):
    """The columns of an array of `Instruction`s."""

    TARGET = 0
    BASE = 1
    WEIGHT = 2
    HIGH = 3
    LOW = 4


class Probability(NamedTuple):
    """A leaf entry's mean, and its parameter column or `UNKNOWN`."""

    mean: float
    column: int


class _Decision(NamedTuple):
    """A decision node: the tested parent, and the diagram node [state] that follows."""

    parent: Slot
    children: tuple[int, ...]


class RestrictedDiagram(NamedTuple):
    """The part of a diagram that remains reachable when the states of some nodes of the same step are given.

    Attributes:
        root: The index of its root.
        decisions: Its decision nodes by index, with children before their parents.
        leaves: The indices of its leaves.
        parents: The nodes of the same step, given or not, that a reachable path tests.
        state: The state that it always gives, or `UNKNOWN`.
    """

    root: int
    decisions: dict[int, _Decision]
    leaves: list[int]
    parents: set[int]
    state: int


def _reduce_decisions(root: int, decisions: dict[int, _Decision]) -> tuple[int, dict[int, _Decision]]:
    """Return the root and the decision nodes, in ascending order, without duplicates and tests that decide nothing."""
    representatives: dict[int, int] = {}
    index_by_decision: dict[_Decision, int] = {}
    for index, (parent, old_children) in sorted(decisions.items()):
        children = tuple(representatives.get(child, child) for child in old_children)
        is_redundant = len(set(children)) == 1
        representatives[index] = (
            children[0] if is_redundant else index_by_decision.setdefault(_Decision(parent, children), index)
        )
    return representatives.get(root, root), {index: decision for decision, index in index_by_decision.items()}


def create_copy(target: int, source: int) -> Instruction:
    """Return the instruction that copies the row `source` to `target`."""
    return Instruction(target, source, ZEROS_ROW, ZEROS_ROW, ZEROS_ROW)


class InstructionCompiler:
    """Compiles the diagrams of one network, and allocates rows for constants and intermediate results.

    Args:
        network: The mission's network.
        first_free_row: The first row that it may allocate.

    Attributes:
        row_count: The end of the allocated rows.
        probability_rows: The row that holds each probability or other constant.
    """

    def __init__(self, network: PackedNetwork, first_free_row: int) -> None:
        self._network = network
        self.row_count = first_free_row
        self.probability_rows = {Probability(0.0, UNKNOWN): ZEROS_ROW, Probability(1.0, UNKNOWN): ONES_ROW}
        self._scratch_rows: list[int] = []
        self._work = 0
        self._parent_distances: list[int] = network.parent_distances.tolist()
        self._data_offsets: list[int] = network.data_offsets.tolist()
        self._branches: list[int] = network.branches.tolist()
        self._state_counts: list[int] = network.state_counts.tolist()

    def get_constant_row(self, value: float, column: int = UNKNOWN) -> int:
        """Return the row that holds `value` or, in the true state, the sample of the parameter `column`."""
        row = self.probability_rows.setdefault(Probability(value, column), self.row_count)
        self.row_count = max(self.row_count, row + 1)
        return row

    def restrict_diagram(self, diagram: int, node: int, states: Mapping[int, int]) -> RestrictedDiagram:
        """Return the `diagram` of `node`, given the `states` of some nodes at the same step.

        Raises:
            ProgramSizeError: The diagrams compiled so far have taken too much work.
        """
        first_index = self._network.diagram_offsets.item(diagram)
        parents: set[int] = set()

        def skip_given_tests(index: int) -> int:
            while (distance := self._parent_distances[index]) and node - distance in states:
                parents.add(node - distance)
                index = first_index + self._branches[self._data_offsets[index] + states[node - distance]]
            return index

        root = skip_given_tests(self._network.diagram_offsets.item(diagram + 1) - 1)
        decisions: dict[int, _Decision] = {}
        leaves: list[int] = []
        pending = [root]
        visited = {root}
        while pending:
            index = pending.pop()
            if not self._parent_distances[index]:
                leaves.append(index)
                continue
            step_offset, parent = divmod(node - self._parent_distances[index], len(self._state_counts))
            first_branch = self._data_offsets[index]
            branches = self._branches[first_branch : first_branch + self._state_counts[parent]]
            children = tuple(skip_given_tests(first_index + branch) for branch in branches)
            decisions[index] = _Decision((parent, -step_offset), children)
            if not step_offset:
                parents.add(parent)
            pending += set(children) - visited
            visited.update(children)
        self._count_work(len(visited))
        root, decisions = _reduce_decisions(root, decisions)
        entries = get_leaf_entries(self._network, root)
        state = self._network.entry_states.item(entries.start) if len(entries) == 1 else UNKNOWN
        return RestrictedDiagram(root, decisions, leaves, parents, state)

    def compile_diagram(
        self, diagram: RestrictedDiagram, targets: range, get_planes: Callable[[Slot], range]
    ) -> list[Instruction]:
        """Return the instructions that write the distribution of `diagram` to the planes `targets`.

        A row is written only to accumulate into it, so the instructions can be differentiated in reverse order.

        Raises:
            ProgramSizeError: The diagrams compiled so far have taken too much work.
        """
        compile_form = self._compile_upward if len(targets) == _BOOLEAN_STATE_COUNT else self._compile_downward
        instructions = compile_form(diagram, targets, get_planes)
        self._count_work(len(instructions))
        return instructions

    def _count_work(self, work: int) -> None:
        """Add `work` to the total, and raise `ProgramSizeError` if that exceeds the limit."""
        self._work += work
        if self._work > _MAX_WORK:
            raise ProgramSizeError

    def _iterate_scratch_rows(self) -> Iterator[int]:
        """Yield distinct rows for the intermediate results of one diagram. All diagrams share them."""
        for index in count():
            if index == len(self._scratch_rows):
                self._scratch_rows.append(self.row_count)
                self.row_count += 1
            yield self._scratch_rows[index]

    def _get_leaf_rows(self, leaf: int) -> dict[int, int]:
        """Return the row with the probability of each possible state of `leaf`. A redrawn parameter has its mean."""
        network = self._network
        return {
            network.entry_states.item(entry): self.get_constant_row(
                network.probabilities.item(entry),
                UNKNOWN if network.column_strides.item(entry) else network.parameter_columns.item(entry),
            )
            for entry in get_leaf_entries(network, leaf)
        }

    def _compile_upward(
        self, diagram: RestrictedDiagram, targets: range, get_planes: Callable[[Slot], range]
    ) -> list[Instruction]:
        """Compile a Boolean node: each diagram node gets the probability of state 1, given that it is reached."""
        false_plane, true_plane = targets
        scratch_rows = self._iterate_scratch_rows()
        value_rows = {leaf: self._get_leaf_rows(leaf).get(1, ZEROS_ROW) for leaf in diagram.leaves}
        instructions = []
        for index, (parent, children) in diagram.decisions.items():
            sources = [value_rows[child] for child in children]
            default = sources[0] if len(sources) == _BOOLEAN_STATE_COUNT else Counter(sources).most_common(1)[0][0]
            value_rows[index] = default
            for plane, source in zip(get_planes(parent), sources, strict=True):
                if source != default:
                    base = value_rows[index]
                    if base == default:
                        value_rows[index] = true_plane if index == diagram.root else next(scratch_rows)
                    instructions.append(Instruction(value_rows[index], base, plane, source, default))
        if value_rows[diagram.root] != true_plane:
            instructions.append(create_copy(true_plane, value_rows[diagram.root]))
        return [*instructions, Instruction(false_plane, ONES_ROW, true_plane, ZEROS_ROW, ONES_ROW)]

    def _compile_downward(
        self, diagram: RestrictedDiagram, targets: range, get_planes: Callable[[Slot], range]
    ) -> list[Instruction]:
        """Compile any node: each diagram node gets the probability of reaching it, which a leaf gives to its states."""
        instructions = []
        written_rows: set[int] = set()

        def add_product(target: int, left: int, right: int) -> None:
            base = target if target in written_rows else ZEROS_ROW
            instructions.append(Instruction(target, base, left, right, ZEROS_ROW))
            written_rows.add(target)

        scratch_rows = self._iterate_scratch_rows()
        reach_rows = {diagram.root: ONES_ROW}
        random_leaves = {}
        for leaf in diagram.leaves:
            leaf_rows = self._get_leaf_rows(leaf)
            if len(leaf_rows) == 1 and leaf != diagram.root:
                reach_rows[leaf] = targets[next(iter(leaf_rows))]
            else:
                random_leaves[leaf] = leaf_rows
        for index, (parent, children) in reversed(diagram.decisions.items()):
            for plane, child in zip(get_planes(parent), children, strict=True):
                if child not in reach_rows:
                    reach_rows[child] = next(scratch_rows)
                add_product(reach_rows[child], reach_rows[index], plane)
        for leaf, leaf_rows in random_leaves.items():
            for state, row in leaf_rows.items():
                add_product(targets[state], reach_rows[leaf], row)
        return instructions + [create_copy(target, ZEROS_ROW) for target in targets if target not in written_rows]
