"""The successors of a belief: for each action and observation, the probability and the next belief."""

from typing import NamedTuple, Self

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats, Ints
from stratagem.agent.runtime.jit import inline_subroutine, subroutine
from stratagem.agent.tabular.solvers.partition import Blocks, OutcomeLists, Partition
from stratagem.agent.tabular.solvers.problem import DecisionProblem, OutcomeTable, SparseBelief, Stage
from stratagem.agent.tabular.solvers.value_bounds import MAX_VECTOR_COUNT

# The relative cost of the loops, in multiply-add operations of a vectorized loop.
ENTRY_WORK = 8
OUTCOME_WORK = 40


class StageArrays(NamedTuple):
    """What the kernels read of one stage.

    Attributes:
        table: The transitions.
        rewards: [state, action] the rewards.
        discount: The discount factor.
        blocks: The partition of the states.
        outcome_lists: The outcomes that are possible in each block.
    """

    table: OutcomeTable
    rewards: Floats
    discount: float
    blocks: Blocks
    outcome_lists: OutcomeLists

    @classmethod
    def from_stage(cls, stage: Stage, discount: float, partition: Partition) -> Self:
        """Collect the arrays of `stage`."""
        transitions = stage.transitions
        outcome_lists = partition.outcome_lists[transitions]
        return cls(transitions.outcome_table, stage.executed_rewards, discount, partition.blocks, outcome_lists)


class Expansion(NamedTuple):
    """The successors of one belief. The kernels overwrite these arrays, whose lengths are upper limits.

    A *position* indexes the list of the belief's outcomes. The branches of an action are numbered from its first
    position on, so that each action can be expanded on its own.

    Attributes:
        is_candidate: [action] whether to evaluate the action.
        next_states: [position] the outcome's next state.
        weights: [position] the outcome's probability.
        branch_offsets: [branch + 1] the branch's first position.
        branch_probabilities: [branch] the probability of the observation, given the action.
        branch_gaps: [branch] that probability times the distance between the bounds of the next belief.
        best_vectors: [branch] the next belief's best alpha vector.
        first_branches: [action] the action's first branch.
        end_branches: [action] the branch after its last.
        lower: [action] a lower bound on the action's value; minus infinity if the action was pruned.
        upper: [action] an upper bound on it.
        priorities: [action] scratch space.
        outcome_values: [outcome] scratch space.
        selected_states: [state] scratch space.
        state_values: [state] scratch space.
        column_values: [column] scratch space.
        column_gains: [column] scratch space.
    """

    is_candidate: Bools
    next_states: Ints
    weights: Floats
    branch_offsets: Ints
    branch_probabilities: Floats
    branch_gaps: Floats
    best_vectors: Ints
    first_branches: Ints
    end_branches: Ints
    lower: Floats
    upper: Floats
    priorities: Floats
    outcome_values: Floats
    selected_states: Ints
    state_values: Floats
    column_values: Floats
    column_gains: Floats

    @classmethod
    def allocate_arrays(cls, problem: DecisionProblem) -> Self:
        """Return arrays that suffice for any belief of `problem`."""
        outcome_count = max(len(transitions.outcome_table.action) for transitions in problem.distinct_transitions)
        return cls(
            is_candidate=np.empty(problem.action_count, np.bool_),
            next_states=np.empty(outcome_count, np.int64),
            weights=np.empty(outcome_count),
            branch_offsets=np.empty(outcome_count + 1, np.int64),
            branch_probabilities=np.empty(outcome_count),
            branch_gaps=np.empty(outcome_count),
            best_vectors=np.empty(outcome_count, np.int64),
            first_branches=np.empty(problem.action_count, np.int64),
            end_branches=np.empty(problem.action_count, np.int64),
            lower=np.empty(problem.action_count),
            upper=np.empty(problem.action_count),
            priorities=np.empty(problem.action_count),
            outcome_values=np.empty(outcome_count),
            selected_states=np.empty(problem.state_count, np.int64),
            state_values=np.empty(problem.state_count),
            column_values=np.empty(MAX_VECTOR_COUNT),
            column_gains=np.empty(MAX_VECTOR_COUNT),
        )

    def get_branches(self, action: int) -> slice:
        """Return the branches of `action`."""
        return slice(self.first_branches.item(action), self.end_branches.item(action))

    def extract_belief(self, branch: int) -> SparseBelief:
        """Return the belief after a branch of positive probability."""
        positions = slice(self.branch_offsets.item(branch), self.branch_offsets.item(branch + 1))
        weights = self.weights[positions]
        is_possible = weights > 0
        probabilities = weights[is_possible] / self.branch_probabilities.item(branch)
        return SparseBelief(self.next_states[positions][is_possible], probabilities)


@subroutine
def expand_action(table: OutcomeTable, belief: SparseBelief, outcomes: Ints, action: int, expansion: Expansion) -> int:
    """Fill in the branches of `action`, given a sorted superset of the belief's `outcomes`. Return the work."""
    action_count = len(expansion.upper)
    first_position = _find_first_position(table.action, outcomes, action)
    end_position = _find_first_position(table.action, outcomes, action + 1)
    probabilities = expansion.outcome_values
    for outcome in outcomes[first_position:end_position]:
        probabilities[np.uint64(outcome)] = 0.0
    entry_count = 0
    for index in range(len(belief.states)):
        row = belief.states[index] * action_count + action
        state_probability = belief.probabilities[index]
        for entry in range(np.uint64(table.row_offsets[row]), np.uint64(table.row_offsets[row + 1])):
            probabilities[table.outcome[entry]] += state_probability * table.probability[entry]
        entry_count += table.row_offsets[row + 1] - table.row_offsets[row]

    branch = first_position - 1
    table_branch = -1
    branch_probability = 0.0
    for position in range(np.uint64(first_position), np.uint64(end_position)):
        outcome = np.uint64(outcomes[position])
        if table.branch[outcome] != table_branch:
            table_branch = table.branch[outcome]
            branch += 1
            expansion.branch_offsets[branch] = position
            branch_probability = 0.0
        expansion.next_states[position] = table.next_state[outcome]
        expansion.weights[position] = probabilities[outcome]
        branch_probability += probabilities[outcome]
        expansion.branch_probabilities[branch] = branch_probability
    expansion.branch_offsets[branch + 1] = end_position
    expansion.first_branches[action] = first_position
    expansion.end_branches[action] = branch + 1
    return ENTRY_WORK * entry_count + OUTCOME_WORK * (end_position - first_position + len(belief.states))


@inline_subroutine
def _find_first_position(action_by_outcome: Ints, outcomes: Ints, action: int) -> int:
    """Return how many of the sorted `outcomes` belong to actions before `action`, by binary search."""
    low = 0
    high = len(outcomes)
    while low < high:
        middle = (low + high) // 2
        if action_by_outcome[outcomes[middle]] < action:
            low = middle + 1
        else:
            high = middle
    return low
