"""Solves a finite-horizon POMDP exactly: breadth-first expansion of the reachable beliefs, then backward induction.

Histories with the same belief and the same resource state share one node, so a mission with few states has few nodes
in each layer however long it is. The expansion estimates each layer's time by the cost model, and aborts as soon as
the remaining layers cannot fit the time limit. That test does not read the clock, so it is reproducible.
"""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.belief import Belief
from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.belief_tree.batch_means import BatchSums
from stratagem.agent.lookahead.belief_tree.belief_merging import (
    BeliefSet,
    ObservationEdges,
    create_hash_multipliers,
    merge_beliefs,
)
from stratagem.agent.lookahead.belief_tree.joint_actions import JointAction, JointActionEnumerator, ResourceState
from stratagem.agent.lookahead.belief_tree.legal_actions import NodeOutcomes, select_executed_commands
from stratagem.agent.lookahead.belief_tree.stages import PARAMETER_SAMPLE_COUNT, DecisionStages
from stratagem.agent.lookahead.belief_tree.transitions import (
    OVERFLOW,
    BeliefStates,
    DecisionStage,
    Expansions,
    Outcomes,
    enumerate_outcomes,
)
from stratagem.agent.lookahead.belief_tree.tree import BeliefTree, TreeLayer
from stratagem.agent.model.constraint_counters import ConstraintCounters
from stratagem.agent.model.objective import Objective
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import Floats, Ints, States, compute_offsets, concatenate_ranges, to_int_array

MAX_QUADRATURE_NODE_COUNT = 1024
_QUADRATURE_TIME_FRACTION = 0.7  # For a rule with more nodes than a sample has, so that a sample can still follow.
_MIN_LAYER_COST_IN_STAGES = 2  # The least time of a layer, in multiples of a stage's fixed cost.
_LATER_LAYER_COST_RATIO = 0.8  # Each later layer is assumed to cost this much of the current one; they seldom shrink.
_PAST_STAGE_TIME_FRACTION = 1 / 8  # Of the remaining time, for each past stage.
# The outcome arrays grow geometrically, because touching new memory is slow.
_MIN_OUTCOME_CAPACITY = 2048
_MIN_OUTCOMES_PER_EXPANSION = 2
_CAPACITY_GROWTH_FACTOR = 8


class _IntractableTreeError(Exception):
    """The tree does not fit its time limit, or no parameter sample explains the evidence."""


def solve_belief_tree(
    belief: Belief,
    objective: Objective,
    plan_matrix: States,
    counters: ConstraintCounters,
    *,
    seconds: float,
    is_timed_out: Callable[[], bool],
    rng: np.random.Generator,
    max_quadrature_node_count: int = MAX_QUADRATURE_NODE_COUNT,
) -> BeliefTree | None:
    """Return the tree that maximizes the expected value, or None as soon as it is clear that it takes too long.

    Args:
        belief: The root belief.
        objective: The goals to pursue, and the remaining rewards. Its criterion and chance constraints are ignored.
        plan_matrix: [step, action] the executed actions, and `OPEN` wherever the tree decides.
        counters: The open options and their limits.
        seconds: The limit on the estimated time of one attempt.
        is_timed_out: Returns whether to abort, because of the wall-clock time or a cancellation.
        rng: The source of parameter samples.
        max_quadrature_node_count: The largest quadrature rule over the parameters. If the rule would be larger, or its
            tree takes too long, the parameters are sampled.
    """
    history = belief.history
    layer_count = belief.model.horizon - history.last_completed_step
    if layer_count * _MIN_LAYER_COST_IN_STAGES * cost_model.SECONDS_PER_TREE_STAGE > seconds:
        return None
    stages = DecisionStages(belief, objective, plan_matrix, max_quadrature_node_count, rng)
    if len(stages.sample_weights) > PARAMETER_SAMPLE_COUNT:
        tree = _solve_stages(stages, history, counters, _QUADRATURE_TIME_FRACTION * seconds, is_timed_out)
        if tree is not None:
            return tree
        stages = DecisionStages(belief, objective, plan_matrix, PARAMETER_SAMPLE_COUNT, rng)
    return _solve_stages(stages, history, counters, seconds, is_timed_out)


def _solve_stages(
    stages: DecisionStages,
    history: History,
    counters: ConstraintCounters,
    seconds: float,
    is_timed_out: Callable[[], bool],
) -> BeliefTree | None:
    """Expand and solve the tree for one set of parameter samples. Return None if that fails."""
    expander = _TreeExpander(stages, counters, seconds, is_timed_out)
    try:
        layers = expander.expand_layers(history.last_completed_step + 1)
    except _IntractableTreeError:
        return None
    _run_backward_induction(layers)
    tree = BeliefTree(stages, layers, history)
    return None if tree.is_degenerate else tree


def _run_backward_induction(layers: list[TreeLayer]) -> None:
    """Add the optimal value of the later steps to each action node's immediate reward, in place (Bellman backup)."""
    belief_values = np.zeros(0)  # [belief] of the layer below.
    batch_values = None  # [belief, batch] the same by batch of parameter samples.
    for layer in reversed(layers):
        edges = layer.edges
        first_nodes = layer.action_node_offsets[:-1]
        future_values = edges.probability * belief_values[edges.child]
        layer.value[:] += np.bincount(edges.action_node, future_values, len(layer.value))
        belief_values = np.maximum.reduceat(layer.value, first_nodes)
        if layer.batch_sums is not None:
            if batch_values is not None:
                layer.batch_sums.add_future_values(edges, batch_values)
            optimal_nodes = np.flatnonzero(layer.value == belief_values.repeat(np.diff(layer.action_node_offsets)))
            batch_values = layer.batch_sums.value[optimal_nodes[optimal_nodes.searchsorted(first_nodes)]]


class _Frontier(NamedTuple):
    """The belief nodes of the next layer to expand, and the resource states that they refer to."""

    beliefs: BeliefSet
    resource_states: list[ResourceState]


class _LayerTask(NamedTuple):
    """A layer that is being expanded.

    Attributes:
        step: The step that it decides.
        stage: The stage of that step.
        frontier: Its belief nodes.
        support_sizes: [belief] the number of states of each belief.
        max_seconds: The limit on the estimated time of each part of the work.
    """

    step: int
    stage: DecisionStage
    frontier: _Frontier
    support_sizes: Ints
    max_seconds: float


class _ActionNodes(NamedTuple):
    """The action nodes of a layer. The fields are those of `TreeLayer`."""

    offsets: Ints
    joint_actions: list[JointAction]
    joint_action_index: Ints


class _TreeExpander:
    """Builds the layers of a tree, with their immediate rewards, within a limit on the estimated time."""

    def __init__(
        self, stages: DecisionStages, counters: ConstraintCounters, seconds: float, is_timed_out: Callable[[], bool]
    ) -> None:
        self._stages = stages
        self._enumerator = JointActionEnumerator(counters, stages.find_last_read_steps())
        self._remaining_seconds = seconds
        self._is_timed_out = is_timed_out
        self._workspace = stages.create_workspace()
        self._hash_multipliers = create_hash_multipliers(len(stages.sample_weights))

    def expand_layers(self, first_step: int) -> list[TreeLayer]:
        """Return the layers from `first_step` to the horizon.

        Raises:
            _IntractableTreeError: They do not fit the time limit, or the root belief has no support.
        """
        root = BeliefSet(self._filter_past_stages(), resource_state=to_int_array([0]))
        frontier = _Frontier(root, [ResourceState()])
        layers = []
        for step in range(first_step, self._stages.horizon + 1):
            layer, frontier = self._expand_layer(step, frontier)
            layers.append(layer)
        return layers

    def _expand_layer(self, step: int, frontier: _Frontier) -> tuple[TreeLayer, _Frontier]:
        """Return the layer of `step`, and the belief nodes of the next one. The last layer returns `frontier`."""
        stages = self._stages
        later_layer_count = max(stages.last_relevant_step - step, 0)
        max_seconds = self._remaining_seconds / (_LATER_LAYER_COST_RATIO * later_layer_count + 1)
        stage = stages.build_stage(step)
        states = frontier.beliefs.states
        support_sizes = np.bincount(states.belief)
        task = _LayerTask(step, stage, frontier, support_sizes, max_seconds)
        nodes = self._remove_illegal_commands(task, self._create_action_nodes(task))
        expansions = _list_expansions(nodes, support_sizes)
        action_values = stages.tabulate_actions(stage, nodes.joint_actions)
        outcomes, values = self._enumerate_outcomes(stage, states, expansions, action_values, max_seconds)
        costs = np.array([joint_action.cost for joint_action in nodes.joint_actions])[nodes.joint_action_index]
        values -= costs

        rewards = outcomes.reward
        if step == stages.horizon:
            success_weights = np.where(outcomes.all_goals_hold, outcomes.weights.sum(axis=1), 0.0)
            values += stages.terminal_reward * np.bincount(outcomes.action_node, success_weights, len(values))
            rewards = rewards + np.where(outcomes.all_goals_hold, stages.terminal_reward, 0.0)
            edges = ObservationEdges.create_empty()
        else:
            index_by_state: dict[ResourceState, int] = {}
            next_states = to_int_array(
                index_by_state.setdefault(joint_action.next_state, len(index_by_state))
                for joint_action in nodes.joint_actions
            )
            beliefs, edges = merge_beliefs(outcomes, next_states[nodes.joint_action_index], self._hash_multipliers)
            frontier = _Frontier(beliefs, list(index_by_state))
        batch_sums = None if stages.is_exact else BatchSums.from_outcomes(outcomes, rewards, costs)
        layer = TreeLayer(step, nodes.offsets, nodes.joint_actions, nodes.joint_action_index, values, edges, batch_sums)
        return layer, frontier

    def _create_action_nodes(self, task: _LayerTask) -> _ActionNodes:
        """Return one action node for each belief and each joint action that its resources and its masks allow."""
        illegal_sets, set_indices = self._find_illegal_choices(task)
        # Beliefs with the same resource state and the same illegal choices share one list of joint actions.
        list_keys = task.frontier.beliefs.resource_state * len(illegal_sets) + set_indices
        distinct_keys, list_indices = np.unique(list_keys, return_inverse=True)
        max_count = max(int(task.max_seconds / cost_model.SECONDS_PER_JOINT_ACTION), 0)
        joint_actions: list[JointAction] = []
        ends = [0]
        for key in distinct_keys.tolist():
            state_index, set_index = divmod(key, len(illegal_sets))
            feasible_actions = self._enumerator.iterate_joint_actions(
                task.frontier.resource_states[state_index], task.step, illegal_sets[set_index]
            )
            joint_actions += islice(feasible_actions, max_count + 1 - len(joint_actions))
            ends.append(len(joint_actions))
            if len(joint_actions) > max_count:
                raise _IntractableTreeError
        self._remaining_seconds -= len(joint_actions) * cost_model.SECONDS_PER_JOINT_ACTION

        offsets = to_int_array(ends)  # [list + 1] into `joint_actions`.
        action_counts = np.diff(offsets)[list_indices]
        if action_counts @ task.support_sizes * self._estimate_outcome_seconds(task.stage) > task.max_seconds:
            raise _IntractableTreeError
        joint_action_index = concatenate_ranges(offsets[list_indices], action_counts)
        return _ActionNodes(compute_offsets(action_counts), joint_actions, joint_action_index)

    def _find_illegal_choices(self, task: _LayerTask) -> tuple[list[frozenset[tuple[int, int]]], Ints]:
        """Return the distinct sets of choices that the masks exclude, and the index [belief] of each belief's set."""
        legality_nodes = self._stages.legality_nodes
        if not legality_nodes.masked_choices:
            return [frozenset()], np.zeros_like(task.support_sizes)
        beliefs = task.frontier.beliefs.states.belief
        expansions = Expansions(np.arange(len(beliefs)), joint_action=np.zeros_like(beliefs), action_node=beliefs)
        no_op = np.zeros((1, len(task.stage.action_variables)), np.int64)
        masks = self._probe_nodes(task, legality_nodes.mask_nodes, expansions, no_op)
        illegal_sets, set_indices = legality_nodes.find_illegal_choices(masks)
        self._remaining_seconds -= len(illegal_sets) * cost_model.SECONDS_PER_JOINT_ACTION
        return illegal_sets, set_indices

    def _remove_illegal_commands(self, task: _LayerTask, nodes: _ActionNodes) -> _ActionNodes:
        """Return `nodes` without those whose command the network would not execute."""
        legality_nodes = self._stages.legality_nodes
        if not legality_nodes.checked_actions:
            return nodes
        expansions = _list_expansions(nodes, task.support_sizes)
        action_values = self._stages.tabulate_actions(task.stage, nodes.joint_actions)
        executed = self._probe_nodes(task, legality_nodes.executed_nodes, expansions, action_values)
        commands = legality_nodes.tabulate_commands(nodes.joint_actions, task.step)[nodes.joint_action_index]
        is_kept = select_executed_commands(commands, executed, nodes.offsets)
        kept_indices, joint_action_index = np.unique(nodes.joint_action_index[is_kept], return_inverse=True)
        joint_actions = [nodes.joint_actions[index] for index in kept_indices.tolist()]
        return _ActionNodes(compute_offsets(is_kept)[nodes.offsets], joint_actions, joint_action_index)

    def _probe_nodes(self, task: _LayerTask, nodes: Ints, expansions: Expansions, action_values: Ints) -> NodeOutcomes:
        """Return the distribution of the step's `nodes` for each action node of `expansions`."""
        stage = self._stages.build_probe_stage(task.stage, task.step, nodes)
        states = task.frontier.beliefs.states
        outcomes, _ = self._enumerate_outcomes(stage, states, expansions, action_values, task.max_seconds)
        return self._stages.read_probe_outcomes(outcomes, task.step, nodes)

    def _filter_past_stages(self) -> BeliefStates:
        """Return the root belief by the forward algorithm, in log space because later evidence may reverse earlier."""
        values = np.empty((1, 0), np.int16)
        all_goals_hold = np.ones(1, np.bool_)
        no_actions = np.empty((1, 0), np.int64)
        with np.errstate(divide="ignore"):
            log_weights = np.log(self._stages.sample_weights[None])
            for stage in self._stages.iterate_past_stages():
                # Each state is expanded with weight 1 as its own action node, which gives the transition probabilities.
                indices = np.arange(len(values))
                states = BeliefStates(values, all_goals_hold, np.ones_like(log_weights), indices)
                expansions = Expansions(state=indices, joint_action=np.zeros_like(indices), action_node=indices)
                max_seconds = _PAST_STAGE_TIME_FRACTION * self._remaining_seconds
                outcomes, _ = self._enumerate_outcomes(stage, states, expansions, no_actions, max_seconds)
                order = outcomes.state_hash.argsort()
                _, state_starts = np.unique(outcomes.state_hash[order], return_index=True)
                joint_log_weights = np.log(outcomes.weights) + log_weights[outcomes.action_node]
                log_weights = np.logaddexp.reduceat(joint_log_weights[order], state_starts)
                values = outcomes.values[order[state_starts]]
                all_goals_hold = outcomes.all_goals_hold[order[state_starts]]
        if log_weights.max() == -np.inf:
            raise _IntractableTreeError
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        support = np.flatnonzero(weights.any(axis=1))
        return BeliefStates(values[support], all_goals_hold[support], weights[support], np.zeros_like(support))

    def _estimate_outcome_seconds(self, stage: DecisionStage) -> float:
        return cost_model.estimate_tree_state_seconds(len(stage.chance_variables), len(self._stages.sample_weights))

    def _enumerate_outcomes(
        self,
        stage: DecisionStage,
        states: BeliefStates,
        expansions: Expansions,
        action_values: Ints,
        max_seconds: float,
    ) -> tuple[Outcomes, Floats]:
        """Run the kernel with growing output arrays. Return the outcomes, and the expected reward [action node]."""
        stages = self._stages
        outcome_seconds = self._estimate_outcome_seconds(stage)
        max_capacity = max(int(max_seconds / outcome_seconds), 0)
        base_capacity = _MIN_OUTCOMES_PER_EXPANSION * len(expansions.state)
        capacity = base_capacity
        outcome_count = OVERFLOW
        while outcome_count == OVERFLOW:
            has_overflowed_at_limit = capacity > base_capacity and capacity >= max_capacity
            if self._is_timed_out() or has_overflowed_at_limit:
                raise _IntractableTreeError
            grown_capacity = max(_CAPACITY_GROWTH_FACTOR * capacity, _MIN_OUTCOME_CAPACITY)
            capacity = max(min(grown_capacity, max_capacity), base_capacity + 1)
            outcomes = Outcomes.allocate_arrays(capacity, len(stage.next_state_variables), states.weights.shape[1])
            rewards = np.zeros(expansions.action_node.max() + 1)
            outcome_count = enumerate_outcomes(
                stages.graph,
                stage,
                stages.tables,
                states,
                expansions,
                action_values,
                self._workspace,
                outcomes,
                rewards,
            )
        if outcome_count == 0:
            raise _IntractableTreeError
        self._remaining_seconds -= cost_model.SECONDS_PER_TREE_STAGE + outcome_count * outcome_seconds
        return outcomes.take_first(outcome_count), rewards


def _list_expansions(nodes: _ActionNodes, support_sizes: Ints) -> Expansions:
    """Pair each action node with each state of its belief. `support_sizes` [belief] has the number of those states."""
    beliefs = np.arange(len(support_sizes)).repeat(np.diff(nodes.offsets))  # [action node]
    action_nodes = np.arange(len(beliefs)).repeat(support_sizes[beliefs])
    states = concatenate_ranges(compute_offsets(support_sizes)[beliefs], support_sizes[beliefs])
    joint_actions = nodes.joint_action_index[action_nodes]
    # A change of action invalidates more of the kernel's cached leaves than a change of state.
    order = joint_actions.argsort(kind="stable")
    return Expansions(states[order], joint_actions[order], action_nodes[order])
