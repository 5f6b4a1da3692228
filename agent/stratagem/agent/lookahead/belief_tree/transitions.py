"""Depth-first enumeration of all outcomes of one decision stage, with their probabilities and rewards.

A *state* assigns the variables that later stages still read. It has one weight for each parameter sample, so a set
of weighted states is a joint distribution of state and parameters. States and observations are identified by Zobrist
hashing: the sum of a random key for each *slot*, which is one value of one variable of the graph.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.graph import Graph, find_leaf, get_entry_probability
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, Floats, Ints, Rows, States, Words
from stratagem.agent.runtime.jit import inline_subroutine, kernel

OVERFLOW = -1  # Returned in place of a count if the output arrays are too small.


class DecisionStage(NamedTuple):
    """The part of the graph between two decisions. All fields are arrays of graph variables, in topological order.

    Attributes:
        state_variables: Those that a state assigns at the start of the stage.
        action_variables: The open actions that the stage reads.
        chance_variables: Those whose values the stage enumerates.
        reward_variables: The chance variables that a goal refers to.
        next_state_variables: Those that a successor state assigns.
        observed_variables: Those that are observed before the next decision.
        observation_conditions: For each observed variable, the one that must be true for it to be observed, or
            `UNKNOWN` if there is no condition.
    """

    state_variables: Ints
    action_variables: Ints
    chance_variables: Ints
    reward_variables: Ints
    next_state_variables: Ints
    observed_variables: Ints
    observation_conditions: Ints


class StageTables(NamedTuple):
    """The lookup tables that all stages share.

    Attributes:
        reward: [slot] the reward, under an additive objective.
        fails_goal: [slot] whether the value makes a conjunctive objective fail.
        hash_key: [slot] the random key for hashing.
        parameter_values: [parameter row, sample] the probabilities that are uncertain.
    """

    reward: Floats
    fails_goal: Bools
    hash_key: Words
    parameter_values: Floats


class BeliefStates(NamedTuple):
    """The support of several beliefs, sorted by belief.

    Attributes:
        values: [state, state variable] the assignment.
        all_goals_hold: [state] whether no goal of a conjunctive objective has failed so far.
        weights: [state, sample] the joint probability of the state and the parameter sample.
        belief: [state] the index of the belief that the state belongs to.
    """

    values: States
    all_goals_hold: Bools
    weights: Floats
    belief: Ints


class Expansions(NamedTuple):
    """The work list of the kernel. All arrays are [expansion].

    Attributes:
        state: The index of the state to start from.
        joint_action: The index of the joint action to apply.
        action_node: The node of the tree, a belief with a joint action, that the outcomes belong to.
    """

    state: Ints
    joint_action: Ints
    action_node: Ints


class Outcomes(NamedTuple):
    """The outcomes of a stage. Several of them may have the same successor state.

    Attributes:
        values: [outcome, next state variable] the successor state.
        all_goals_hold: [outcome] whether no goal of a conjunctive objective has failed so far.
        weights: [outcome, sample] the weight of the start state times the outcome's probability.
        action_node: [outcome] that of the expansion.
        state_hash: [outcome] the hash of `values` and `all_goals_hold`.
        observation_hash: [outcome] the hash of the observation.
        reward: [outcome] the reward of the stage.
    """

    values: States
    all_goals_hold: Bools
    weights: Floats
    action_node: Ints
    state_hash: Words
    observation_hash: Words
    reward: Floats

    @classmethod
    def allocate_arrays(cls, capacity: int, variable_count: int, sample_count: int) -> Outcomes:
        """Return uninitialized arrays for `capacity` outcomes."""
        return cls(
            values=np.empty((capacity, variable_count), np.int16),
            all_goals_hold=np.empty(capacity, np.bool_),
            weights=np.empty((capacity, sample_count)),
            action_node=np.empty(capacity, np.int64),
            state_hash=np.empty(capacity, np.uint64),
            observation_hash=np.empty(capacity, np.uint64),
            reward=np.empty(capacity),
        )

    def take_first(self, count: int) -> Outcomes:
        """Return views of the first `count` outcomes."""
        return Outcomes._make(array[:count] for array in self)


class EnumerationWorkspace(NamedTuple):
    """The kernel's memory. Consecutive outcomes differ in few variables, so each variable caches its diagram's leaf.

    Attributes:
        value: [variable] the current assignment.
        leaf_entry: [variable] the first probability entry of the leaf, or `UNKNOWN` once a parent has changed.
        certain_value: [variable] the only possible value at that leaf, or `UNKNOWN`.
        child_offsets: [variable + 1] offsets into `children`.
        children: The children of each variable.
        branch_position: [depth] the stack of the positions in `chance_variables` at which the search has branched.
        path_weights: [depth, sample] the weight of the partial assignment at each depth of that stack.
    """

    value: Ints
    leaf_entry: Ints
    certain_value: Ints
    child_offsets: Rows
    children: Rows
    branch_position: Ints
    path_weights: Floats


# The casts to `np.uint64` below spare the kernel the check for a negative index.


@inline_subroutine
def _assign_value(workspace: EnumerationWorkspace, variable: int, value: int) -> None:
    """Set a variable, and invalidate the cached leaves of its children if that changes it."""
    if workspace.value[np.uint64(variable)] != value:
        workspace.value[variable] = value
        for index in range(workspace.child_offsets[variable], workspace.child_offsets[variable + 1]):
            workspace.leaf_entry[workspace.children[index]] = UNKNOWN


@inline_subroutine
def _update_leaf(graph: Graph, workspace: EnumerationWorkspace, variable: int) -> None:
    """Cache the leaf that the current assignment selects for `variable`, and the value that it makes certain."""
    first_entry = graph.node_offset[find_leaf(graph, variable, workspace.value)]
    workspace.leaf_entry[variable] = first_entry
    workspace.certain_value[variable] = UNKNOWN
    # A probability of 1 - 1e-20 is stored as 1, so a value is certain only if no other is possible.
    possible_count = 0
    for value in range(graph.state_count[variable]):
        entry = first_entry + value
        is_constant = graph.parameter_row[entry] == UNKNOWN
        if graph.probability[entry] > 0 or not is_constant:
            possible_count += 1
        if graph.probability[entry] == 1 and is_constant and graph.observed_state[variable] in (UNKNOWN, value):
            workspace.certain_value[variable] = value
    if possible_count > 1:
        workspace.certain_value[variable] = UNKNOWN


@inline_subroutine
def _enter_next_branch(
    graph: Graph, tables: StageTables, workspace: EnumerationWorkspace, variable: int, depth: int, min_value: int
) -> bool:
    """Assign `variable` its first possible value from `min_value` on, and push the weights. Return False if none."""
    path_weights = workspace.path_weights
    for value in range(min_value, graph.state_count[variable]):
        if graph.observed_state[variable] in (UNKNOWN, value):
            entry = workspace.leaf_entry[variable] + value
            total_weight = 0.0
            for sample in range(path_weights.shape[1]):
                probability = get_entry_probability(graph, tables.parameter_values, entry, sample)
                path_weights[depth + 1, sample] = path_weights[depth, sample] * probability
                total_weight += path_weights[depth + 1, sample]
            if total_weight:
                _assign_value(workspace, variable, value)
                return True
    return False


@inline_subroutine
def _write_outcome(
    graph: Graph,
    stage: DecisionStage,
    tables: StageTables,
    workspace: EnumerationWorkspace,
    depth: int,
    outcomes: Outcomes,
    index: int,
) -> float:
    """Store the current assignment as outcome `index`, and return its probability."""
    reward = 0.0
    for variable in stage.reward_variables:
        slot = graph.slot_start[variable] + workspace.value[variable]
        reward += tables.reward[slot]
        outcomes.all_goals_hold[index] &= not tables.fails_goal[slot]
    outcomes.reward[index] = reward

    state_hash = np.uint64(outcomes.all_goals_hold[index])
    for column in range(len(stage.next_state_variables)):
        variable = stage.next_state_variables[column]
        value = workspace.value[np.uint64(variable)]
        outcomes.values[index, column] = value
        if value:
            state_hash += tables.hash_key[graph.slot_start[variable] + value]
    outcomes.state_hash[index] = state_hash

    observation_hash = np.uint64(0)
    for position in range(len(stage.observed_variables)):
        condition = stage.observation_conditions[position]
        if condition == UNKNOWN or workspace.value[condition]:
            observed = np.uint64(stage.observed_variables[position])
            observation_hash += tables.hash_key[np.uint64(graph.slot_start[observed] + workspace.value[observed])]
    outcomes.observation_hash[index] = observation_hash

    probability = 0.0
    for sample in range(workspace.path_weights.shape[1]):
        outcomes.weights[index, sample] = workspace.path_weights[depth, sample]
        probability += workspace.path_weights[depth, sample]
    return probability


@kernel
def enumerate_outcomes(  # noqa: C901
    graph: Graph,
    stage: DecisionStage,
    tables: StageTables,
    states: BeliefStates,
    expansions: Expansions,
    action_values: Ints,
    workspace: EnumerationWorkspace,
    outcomes: Outcomes,
    expected_rewards: Floats,
) -> int:
    """Enumerate the outcomes of each expansion that have a nonzero probability and agree with the evidence.

    Args:
        graph: The unrolled network.
        stage: The variables to enumerate.
        tables: The rewards, hash keys and parameter samples.
        states: The states that `expansions` refers to.
        expansions: The pairs of a state and a joint action to expand.
        action_values: [joint action, action variable] the choices of each joint action.
        workspace: Memory whose cache stays valid between calls on the same graph.
        outcomes: Receives the outcomes, in the order of `expansions`.
        expected_rewards: [action node] each outcome's probability times its reward is added here.

    Returns:
        The number of outcomes, or `OVERFLOW` if `outcomes` is too small.
    """
    outcome_count = 0
    for expansion in range(len(expansions.state)):
        state = expansions.state[expansion]
        joint_action = expansions.joint_action[expansion]
        action_node = expansions.action_node[expansion]
        for column in range(len(stage.state_variables)):
            _assign_value(workspace, stage.state_variables[column], states.values[state, column])
        for column in range(len(stage.action_variables)):
            _assign_value(workspace, stage.action_variables[column], action_values[joint_action, column])
        for sample in range(workspace.path_weights.shape[1]):
            workspace.path_weights[0, sample] = states.weights[state, sample]

        position = 0  # In `stage.chance_variables`.
        depth = 0
        min_value = 0
        while depth >= 0:
            if position < len(stage.chance_variables):
                variable = stage.chance_variables[np.uint64(position)]
                if workspace.leaf_entry[np.uint64(variable)] == UNKNOWN:
                    _update_leaf(graph, workspace, variable)
                certain_value = workspace.certain_value[np.uint64(variable)]
                if certain_value != UNKNOWN:
                    _assign_value(workspace, variable, certain_value)
                    position += 1
                    continue
                if _enter_next_branch(graph, tables, workspace, variable, depth, min_value):
                    workspace.branch_position[depth] = position
                    position += 1
                    depth += 1
                    min_value = 0
                    continue
            elif outcome_count == len(outcomes.reward):
                return OVERFLOW
            else:
                outcomes.all_goals_hold[outcome_count] = states.all_goals_hold[state]
                outcomes.action_node[outcome_count] = action_node
                probability = _write_outcome(graph, stage, tables, workspace, depth, outcomes, outcome_count)
                expected_rewards[action_node] += probability * outcomes.reward[outcome_count]
                outcome_count += 1
            # Backtrack to the next value of the latest branching variable.
            depth -= 1
            if depth >= 0:
                position = workspace.branch_position[depth]
                min_value = workspace.value[stage.chance_variables[position]] + 1
    return outcome_count
