"""State abstraction and action pruning for a flat model, by abstract interpretation of the network's diagrams.

From one state, a forward pass finds the values that each variable can ever take, if variables are assumed independent
(the delete relaxation of classical planning). A backward pass from the rewards then finds the variables that some
possible path of a diagram reads. The others can no longer matter, like an item at a location that cannot be reached
again, so they are set to 0. The same two passes over a single step find the actions that have no effect in a state.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.packed_network import PackedNetwork, get_leaf_entries
from stratagem.agent.runtime.arrays import Bools, Ints, States, compute_offsets, to_int_array
from stratagem.agent.runtime.jit import kernel, subroutine
from stratagem.agent.tabular.schedule import Operation
from stratagem.agent.tabular.step_network import StepNetwork

MAX_STATE_COUNT = 62  # Of a variable, whose possible values are the bits of one integer.
_LEAF = -1


class _Program(NamedTuple):
    """The diagrams of all phases. A *slot* is a column: first the state's, then the actions', then the computed ones.

    Attributes:
        output_slots: [operation] the slot that it computes, in topological order.
        node_offsets: [operation + 1] its first diagram node. Its root is its last one.
        tested_slots: [diagram node] the slot that it tests, or `_LEAF`.
        leaf_values: [diagram node] the set of a leaf's possible values.
        branch_offsets: [diagram node + 1] its first branch.
        branches: [branch] the next diagram node.
        next_slots: [state slot] the slot of its next value.
        initial_values: [slot] the set of all values for an action, and else the empty set.
        is_measured: [slot] whether a reward or the legality of an action reads it.
    """

    output_slots: Ints
    node_offsets: Ints
    tested_slots: Ints
    leaf_values: Ints
    branch_offsets: Ints
    branches: Ints
    next_slots: Ints
    initial_values: Ints
    is_measured: Bools


class _Workspace(NamedTuple):
    """The arrays of one analysis.

    Attributes:
        possible_values: [slot] the set of its possible values.
        equivalent_nodes: [diagram node] the first node from it on whose test can affect the result.
        is_reached: [diagram node] a mark of the current pass.
    """

    possible_values: Ints
    equivalent_nodes: Ints
    is_reached: Bools


class RelevanceAnalysis:
    """The analysis for one layout. Threads may share it.

    Args:
        network: The mission's network. No variable of `schedules` has more than `MAX_STATE_COUNT` states.
        schedules: The operations of each phase's transition.
        state_columns: The columns of the state.
        action_columns: The columns of the actions that the schedules are given.
        measured_columns: The columns that the rewards and the legality of actions read.

    Attributes:
        pass_work: The cost of one pass over the diagrams, in the unit of `Expansion.work`.
    """

    def __init__(
        self,
        network: StepNetwork,
        schedules: Sequence[Sequence[Operation]],
        state_columns: Sequence[int],
        action_columns: Sequence[int],
        measured_columns: Collection[int],
    ) -> None:
        operations = [operation for schedule in schedules for operation in schedule if operation.family]
        columns = dict.fromkeys([*state_columns, *action_columns, *(operation.column for operation in operations)])
        slots = {column: slot for slot, column in enumerate(columns)}
        self._action_slots = slice(len(state_columns), len(state_columns) + len(action_columns))
        initial_values = np.zeros(len(slots), np.int64)
        initial_values[self._action_slots] = [(1 << network.get_state_count(column)) - 1 for column in action_columns]
        self._program = _Program(
            to_int_array(slots[operation.column] for operation in operations),
            *_concatenate_diagrams(network, operations, slots),
            next_slots=to_int_array(slots[network.shift_column(column, 1)] for column in state_columns),
            initial_values=initial_values,
            is_measured=np.isin(list(columns), list(measured_columns)),
        )
        self.pass_work = 1 + len(self._program.tested_slots) // 4

    def clear_irrelevant_columns(self, states: States) -> tuple[States, int]:
        """Return `states` [state, column] with 0 in the columns that can no longer matter, and the passes it took."""
        cleared_states = states.copy()
        rows = np.arange(len(states))
        total_pass_count = 0
        while len(rows):  # Clearing one column can make another irrelevant.
            previous_states = cleared_states[rows]
            is_relevant, pass_count = self._find_relevant_slots(previous_states, is_single_step=False)
            total_pass_count += pass_count
            cleared_states[rows] *= is_relevant[:, : states.shape[1]]
            rows = rows[(cleared_states[rows] != previous_states).any(axis=1)]
        return cleared_states, total_pass_count

    def find_effective_actions(self, states: States) -> tuple[Bools, int]:
        """Return whether each action column can affect the step from each of `states`, and the passes it took."""
        is_relevant, pass_count = self._find_relevant_slots(states, is_single_step=True)
        return is_relevant[:, self._action_slots], pass_count

    def _find_relevant_slots(self, states: States, *, is_single_step: bool) -> tuple[Bools, int]:
        program = self._program
        node_count = len(program.tested_slots)
        workspace = _Workspace(
            program.initial_values.copy(), np.zeros(node_count, np.int64), np.zeros(node_count, np.bool_)
        )
        is_relevant = np.tile(program.is_measured, (len(states), 1))
        is_relevant[:, program.next_slots] |= is_single_step
        fed_back_count = 0 if is_single_step else len(program.next_slots)
        pass_count = _analyze_states(program, workspace, np.array(states, order="C"), fed_back_count, is_relevant)
        return is_relevant, pass_count


def load_relevance_kernels(network: StepNetwork) -> None:
    """Call the kernel, on an analysis of `network` without any variables."""
    RelevanceAnalysis(network, [], [], [], []).find_effective_actions(np.zeros((1, 0), np.int16))


def _concatenate_diagrams(
    network: StepNetwork, operations: Sequence[Operation], slots: dict[int, int]
) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Return the fields of `_Program` from `node_offsets` to `branches`."""
    packed = network.model.network
    node_offsets = [0]
    tested_slots: list[int] = []
    leaf_values: list[int] = []
    branch_lists: list[list[int]] = []
    for column, family, _ in operations:
        assert family is not None
        for node, parent in enumerate(family.tested_parents.tolist(), family.first_node):
            parent_column = column - family.parent_distances[parent] if parent >= 0 else None
            branch_count = 0 if parent_column is None else network.get_state_count(parent_column)
            start = packed.data_offsets.item(node)
            tested_slots.append(_LEAF if parent_column is None else slots[parent_column])
            leaf_values.append(_encode_leaf_values(packed, node))
            branch_lists.append((node_offsets[-1] + packed.branches[start : start + branch_count]).tolist())
        node_offsets.append(len(tested_slots))
    return (
        to_int_array(node_offsets),
        to_int_array(tested_slots),
        to_int_array(leaf_values),
        compute_offsets(map(len, branch_lists)),
        to_int_array(branch for branch_list in branch_lists for branch in branch_list),
    )


def _encode_leaf_values(network: PackedNetwork, node: int) -> int:
    """Return the set of the possible values of a diagram node, which is empty unless it is a leaf."""
    return sum(1 << network.entry_states.item(entry) for entry in get_leaf_entries(network, node))


@kernel
def _analyze_states(
    program: _Program, workspace: _Workspace, states: States, fed_back_count: int, is_relevant: Bools
) -> int:
    """Extend `is_relevant` [state, slot] to all slots that the marked ones depend on, and return the number of passes.

    The first `fed_back_count` slots, which are all state slots or none, also take their next values.
    """
    possible_values = workspace.possible_values
    pass_count = 0
    for state in range(len(states)):
        for slot in range(len(possible_values)):
            is_state_slot = slot < states.shape[1]
            possible_values[slot] = 1 << states[state, slot] if is_state_slot else program.initial_values[slot]
        has_changed = True
        while has_changed:
            has_changed = _extend_possible_values(program, workspace, fed_back_count)
            pass_count += 1
        _find_equivalent_nodes(program, workspace)
        has_changed = True
        while has_changed:
            has_changed = _extend_relevant_slots(program, workspace, fed_back_count, is_relevant[state])
            pass_count += 1
    return pass_count + len(states)


@subroutine
def _extend_possible_values(program: _Program, workspace: _Workspace, fed_back_count: int) -> bool:
    """Apply one step to the possible values, and return whether those of the state have grown."""
    possible_values = workspace.possible_values
    for operation in range(len(program.output_slots)):
        root = program.node_offsets[operation + 1] - 1
        workspace.is_reached[root] = True
        for node in range(root, program.node_offsets[operation] - 1, -1):
            if workspace.is_reached[node]:
                possible_values[program.output_slots[operation]] |= program.leaf_values[node]
                _mark_branches(program, workspace, node, possible_values[program.tested_slots[node]])
    has_changed = False
    for slot in range(fed_back_count):
        new_values = possible_values[program.next_slots[slot]] & ~possible_values[slot]
        possible_values[slot] |= new_values
        has_changed |= new_values != 0
    return has_changed


@subroutine
def _find_equivalent_nodes(program: _Program, workspace: _Workspace) -> None:
    """Fill `equivalent_nodes`. A node is skipped if all its possible branches have one equivalent node."""
    for node in range(len(program.tested_slots)):
        shared_node = _find_shared_branch(
            program, workspace, node, workspace.possible_values[program.tested_slots[node]]
        )
        workspace.equivalent_nodes[node] = node if shared_node == _LEAF else shared_node


@subroutine
def _extend_relevant_slots(program: _Program, workspace: _Workspace, fed_back_count: int, is_relevant: Bools) -> bool:
    """Mark the slots that the relevant ones read in one step, and return whether an earlier step then needs more."""
    for operation in range(len(program.output_slots) - 1, -1, -1):
        root = program.node_offsets[operation + 1] - 1
        workspace.is_reached[root] = is_relevant[program.output_slots[operation]]
        for node in range(root, program.node_offsets[operation] - 1, -1):
            if workspace.is_reached[node]:
                # An irrelevant slot may change to any value, so a test is needless only if all branches agree.
                values = -1
                if program.tested_slots[node] != _LEAF and _find_shared_branch(program, workspace, node, -1) == _LEAF:
                    is_relevant[program.tested_slots[node]] = True
                    values = workspace.possible_values[program.tested_slots[node]]
                _mark_branches(program, workspace, node, values)
    has_changed = False
    for slot in range(fed_back_count):
        has_changed |= is_relevant[slot] and not is_relevant[program.next_slots[slot]]
        is_relevant[program.next_slots[slot]] |= is_relevant[slot]
    return has_changed


@subroutine
def _mark_branches(program: _Program, workspace: _Workspace, node: int, values: int) -> None:
    """Move the mark of a diagram `node` to its branches for the set `values`."""
    workspace.is_reached[node] = False
    first_branch = program.branch_offsets[node]
    for value in range(program.branch_offsets[node + 1] - first_branch):
        if values >> value & 1:
            workspace.is_reached[program.branches[first_branch + value]] = True


@subroutine
def _find_shared_branch(program: _Program, workspace: _Workspace, node: int, values: int) -> int:
    """Return the equivalent node of all branches of `node` for the set `values`, or `_LEAF` if there is none."""
    shared_node = _LEAF
    first_branch = program.branch_offsets[node]
    for value in range(program.branch_offsets[node + 1] - first_branch):
        if values >> value & 1:
            equivalent_node = workspace.equivalent_nodes[program.branches[first_branch + value]]
            if shared_node not in (_LEAF, equivalent_node):
                return _LEAF
            shared_node = equivalent_node
    return shared_node
