"""Finds the mixed-observability structure of a problem: which part of the state the agent always knows.

The states are partitioned into *blocks* such that a belief within one block stays within one block after any action and
observation. The block is therefore known at every step, and value functions are needed only within each block. The
partition follows from the transitions, so it also finds state that is never reported but follows from the actions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Ints, Rows, compute_offsets, concatenate_ranges
from stratagem.agent.runtime.cancellation import raise_if_cancelled
from stratagem.agent.tabular.solvers.problem import DecisionProblem, OutcomeTable, SparseBelief, Transitions

_MAX_ROUND_COUNT = 100  # Rounds of merging. After that, all states form one block.


class Blocks(NamedTuple):
    """A partition of the states.

    Attributes:
        block_by_state: [state] its block.
        offsets: [block + 1] offsets into `states`.
        states: The states of each block, in ascending order.
    """

    block_by_state: Ints
    offsets: Ints
    states: Ints


class OutcomeLists(NamedTuple):
    """The outcomes that are possible in each block, under one `Transitions`.

    Attributes:
        offsets: [block + 1] offsets into `outcomes`.
        outcomes: Those of each block, in ascending order.
    """

    offsets: Ints
    outcomes: Ints


class _BlockOutcomes(NamedTuple):
    """The pairs of a block and an outcome that is possible in it, sorted and distinct."""

    blocks: Ints
    outcomes: Ints


@dataclass(frozen=True, eq=False)
class Partition:
    """The blocks of a problem, with the outcomes that are possible in each.

    Attributes:
        blocks: The blocks.
        outcome_lists: For each of the problem's transitions.
    """

    blocks: Blocks
    outcome_lists: Mapping[Transitions, OutcomeLists]

    @property
    def block_count(self) -> int:
        """The number of blocks."""
        return len(self.blocks.offsets) - 1

    @cached_property
    def max_block_size(self) -> int:
        """The number of states of the largest block."""
        return int(np.diff(self.blocks.offsets).max())

    def get_block_outcomes(self, transitions: Transitions, state: int) -> Ints:
        """Return the outcomes that are possible in the block of `state`, in ascending order."""
        offsets, outcomes = self.outcome_lists[transitions]
        block = self.blocks.block_by_state.item(state)
        return outcomes[offsets.item(block) : offsets.item(block + 1)]

    def list_outcomes(self, transitions: Transitions, belief: SparseBelief) -> Ints | None:
        """Return a sorted superset of the possible outcomes of `belief`, which may span several blocks.

        Returns:
            None if the belief after some action and observation would span several blocks too.
        """
        blocks = self.blocks.block_by_state[belief.states]
        if (blocks == blocks[0]).all():
            return self.get_block_outcomes(transitions, belief.states.item(0))
        table = transitions.outcome_table
        outcomes = _list_possible_outcomes(table, belief.states, transitions.is_legal.shape[1])
        first_states, second_states = _list_confusable_states(table, _BlockOutcomes(np.zeros_like(outcomes), outcomes))
        is_covered = np.array_equal(self.blocks.block_by_state[first_states], self.blocks.block_by_state[second_states])
        return outcomes if is_covered else None


def find_partition(problem: DecisionProblem, belief: SparseBelief, step: int) -> Partition:
    """Return the finest partition of `problem` in which the beliefs that follow `belief` at `step` lie in blocks."""
    root_table = problem.get_stage(step).transitions.outcome_table
    root_outcomes = _list_possible_outcomes(root_table, belief.states, problem.action_count)
    confusable_states = [
        _list_confusable_states(root_table, _BlockOutcomes(np.zeros_like(root_outcomes), root_outcomes))
    ]
    labels = np.arange(problem.state_count)  # [state] the least state of its block.
    labels = _merge_blocks(labels, confusable_states)
    changed_states = np.arange(problem.state_count)
    for _ in range(_MAX_ROUND_COUNT):
        raise_if_cancelled()
        confusable_states = [
            _list_confusable_states(table, _list_block_outcomes(table, labels, changed_states))
            for table in (transitions.outcome_table for transitions in problem.distinct_transitions)
        ]
        previous_labels = labels
        labels = _merge_blocks(labels, confusable_states)
        # Only a block that has grown can have new confusable successors.
        changed_states = np.flatnonzero(np.isin(labels, labels[labels != previous_labels]))
        if not len(changed_states):
            break
    else:
        labels = np.zeros_like(labels)

    block_labels, block_by_state, block_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    blocks = Blocks(block_by_state, compute_offsets(block_sizes), block_by_state.argsort(kind="stable"))
    bounding_labels = np.append(block_labels, problem.state_count)
    outcome_lists = {}
    for transitions in problem.distinct_transitions:
        pairs = _list_block_outcomes(transitions.outcome_table, labels, np.arange(problem.state_count))
        outcome_lists[transitions] = OutcomeLists(pairs.blocks.searchsorted(bounding_labels), pairs.outcomes)
    return Partition(blocks, outcome_lists)


def _list_entry_outcomes(table: OutcomeTable, states: Ints, action_count: int) -> tuple[Rows, Ints]:
    """Return the outcome of each entry of all actions in `states`, and the number of entries of each state."""
    first_entries = table.row_offsets[states * action_count]
    entry_counts = table.row_offsets[(states + 1) * action_count] - first_entries
    return table.outcome[concatenate_ranges(first_entries, entry_counts)], entry_counts


def _list_possible_outcomes(table: OutcomeTable, states: Ints, action_count: int) -> Ints:
    """Return the outcomes of all actions in `states`, in ascending order."""
    outcomes, _ = _list_entry_outcomes(table, states, action_count)
    return np.flatnonzero(np.bincount(outcomes))


def _list_confusable_states(table: OutcomeTable, pairs: _BlockOutcomes) -> tuple[Ints, Ints]:
    """Return two arrays of next states, whose corresponding elements follow the same block and the same branch."""
    is_same_branch = (np.diff(pairs.blocks) == 0) & (np.diff(table.branch[pairs.outcomes]) == 0)
    next_states = table.next_state[pairs.outcomes]
    return next_states[:-1][is_same_branch], next_states[1:][is_same_branch]


def _list_block_outcomes(table: OutcomeTable, labels: Ints, states: Ints) -> _BlockOutcomes:
    """Return the outcomes that are possible in `states`, by the blocks that `labels` [state] identify."""
    outcomes, entry_counts = _list_entry_outcomes(table, states, (len(table.row_offsets) - 1) // len(labels))
    outcome_count = len(table.action)
    keys = np.sort((labels[states] * outcome_count).repeat(entry_counts) + outcomes)
    return _BlockOutcomes(*np.divmod(keys[np.diff(keys, prepend=-1) > 0], outcome_count))


def _merge_blocks(labels: Ints, confusable_states: Sequence[tuple[Ints, Ints]]) -> Ints:
    """Return `labels` [state] after merging the blocks of all confusable states, by hooking and pointer jumping."""
    first_states, second_states = map(np.concatenate, zip(*confusable_states, strict=True))
    labels = labels.copy()
    while (differs := labels[first_states] != labels[second_states]).any():
        first_states = labels[first_states[differs]]
        second_states = labels[second_states[differs]]
        np.minimum.at(labels, np.maximum(first_states, second_states), np.minimum(first_states, second_states))
        while not np.array_equal(ancestors := labels[labels], labels):
            labels = ancestors
    return labels
