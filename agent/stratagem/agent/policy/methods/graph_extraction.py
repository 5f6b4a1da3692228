"""Extracts the optimal policy of solved belief trees as a policy graph: only the nodes that the policy can reach.

A tree identifies an observation by a sum of random keys, one for the state of each observed node. The states are
recovered from that sum by a meet-in-the-middle search.
"""

from collections.abc import Sequence
from math import hypot, prod
from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.belief_tree.tree import BeliefTree, TreeLayer
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.tolerance import ROUNDING_TOLERANCE
from stratagem.agent.policy.methods.policy_graph import (
    MAX_NODE_COUNT,
    MAX_OBSERVATION_ENTRY_COUNT,
    Edge,
    GraphLayer,
    GraphNode,
)
from stratagem.agent.runtime.arrays import Floats, Ints, Words

_MAX_KEY_SUM_COUNT = 2**16  # For each half of the observed nodes.
_MIN_DISCOUNT = 1e-100  # A later step's value cannot be recovered from its discounted one.
_MIN_IMPORTANCE = 1e-9  # In units of value. If all successors have the same value, their probability decides.


class GraphSizeError(Exception):
    """The policy graph is too large to extract or to store."""


class TreeRoot(NamedTuple):
    """The tree for one outcome of the `seen: before` nodes of step 1, with their states by name."""

    observed: dict[str, str]
    probability: float
    tree: BeliefTree


class _ObservationDecoder:
    """Recovers the observed states of one step of a tree from their hash.

    Attributes:
        names: The observed events and effects.
    """

    def __init__(self, model: CompiledMission, tree: BeliefTree, step: int) -> None:
        keys_by_variable = tree.stages.get_observation_keys(step) if step < model.horizon else {}
        name_by_node = {node: name for name, node in model.observation_nodes.items()}
        nodes = [model.split_variable(variable)[1] for variable in keys_by_variable]
        self.names = [name_by_node[node] for node in nodes]
        self._states = [(*model.nodes[node].states, None) for node in nodes]
        # An observation that is not made adds nothing.
        keys = [
            np.array([*node_keys, 0] if name in model.observation_condition_nodes else node_keys, np.uint64)
            for name, node_keys in zip(self.names, keys_by_variable.values(), strict=True)
        ]
        self._shape = [len(node_keys) for node_keys in keys]
        middle = min(range(len(keys) + 1), key=lambda end: max(prod(self._shape[:end]), prod(self._shape[end:])))
        self._first_sums = _sum_all_combinations(keys[:middle])
        second_sums = _sum_all_combinations(keys[middle:])
        self._second_order = second_sums.argsort()
        self._sorted_second_sums = second_sums[self._second_order]
        self._states_by_hash: dict[int, dict[str, str | None]] = {}

    def decode_hash(self, observation_hash: int) -> dict[str, str | None]:
        """Return the state of each of `names`, or None where it is not observed."""
        if observation_hash not in self._states_by_hash:
            second_sums = self._sorted_second_sums
            remainders = np.uint64(observation_hash) - self._first_sums
            positions = second_sums.searchsorted(remainders).clip(max=len(second_sums) - 1)
            first_index = int(np.flatnonzero(second_sums[positions] == remainders)[0])
            index = first_index * len(second_sums) + self._second_order.item(positions.item(first_index))
            states = (
                names[state] for names, state in zip(self._states, np.unravel_index(index, self._shape), strict=True)
            )
            self._states_by_hash[observation_hash] = dict(zip(self.names, states, strict=True))
        return self._states_by_hash[observation_hash]


def _sum_all_combinations(keys: Sequence[Words]) -> Words:
    """Return the sum modulo 2⁶⁴ of each combination of one element of each of `keys`, in row-major order."""
    if prod(map(len, keys)) > _MAX_KEY_SUM_COUNT:
        raise GraphSizeError
    sums = np.zeros(1, np.uint64)
    for node_keys in keys:
        sums = np.add.outer(sums, node_keys).ravel()
    return sums


class _TreeStep:
    """One step of one tree, with the best action node and the value of each of its beliefs."""

    def __init__(self, model: CompiledMission, tree: BeliefTree, layer: TreeLayer) -> None:
        self.tree = tree
        self.layer = layer
        self.decoder = _ObservationDecoder(model, tree, layer.step)
        first_nodes = layer.action_node_offsets[:-1]
        self.belief_values: Floats = np.maximum.reduceat(layer.value, first_nodes)
        thresholds = self.belief_values - ROUNDING_TOLERANCE * np.abs(self.belief_values)
        # Of equally good actions, the first does least.
        best_nodes = np.flatnonzero(layer.value >= thresholds.repeat(np.diff(layer.action_node_offsets)))
        self.best_action_nodes: Ints = best_nodes[best_nodes.searchsorted(first_nodes)]
        self.certain_reward = tree.stages.sum_certain_rewards(layer.step - 1)
        self.discount = tree.stages.discount ** (layer.step - 1)


class GraphExtractor:
    """Builds one policy graph from the trees of all `roots`, which are in order of decreasing probability."""

    def __init__(self, model: CompiledMission, roots: Sequence[TreeRoot]) -> None:
        self._model = model
        self._roots = roots
        self._node_count = 0
        self._entry_count = 0

    def extract_layers(self) -> list[GraphLayer]:
        """Return the layers from step 0.

        Raises:
            GraphSizeError: The graph exceeds a size limit.
        """
        roots = self._roots
        edges: list[Edge] = [(list(root.observed.values()), index) for index, root in enumerate(roots)]
        layers = [GraphLayer(observed=list(roots[0].observed), nodes=[GraphNode(next=edges)])]
        frontier = {(index, root.tree.root): index for index, root in enumerate(roots)}
        tree_steps = self._create_tree_steps(0)
        for index in range(self._model.horizon):
            next_steps = self._create_tree_steps(index + 1)
            layer, frontier = self._extract_layer(tree_steps, next_steps, list(frontier))
            layers.append(layer)
            tree_steps = next_steps
        return layers

    def _create_tree_steps(self, index: int) -> list[_TreeStep]:
        """Return the layer with `index` of each tree, or nothing after the last."""
        trees = [root.tree for root in self._roots if index < len(root.tree.layers)]
        return [_TreeStep(self._model, tree, tree.layers[index]) for tree in trees]

    def _extract_layer(
        self, tree_steps: Sequence[_TreeStep], next_steps: Sequence[_TreeStep], beliefs: Sequence[tuple[int, int]]
    ) -> tuple[GraphLayer, dict[tuple[int, int], int]]:
        """Return a node for each of `beliefs`, which are pairs (tree, belief), and the next layer's node by pair."""
        names = list(dict.fromkeys(name for tree_step in tree_steps for name in tree_step.decoder.names))
        certain_states = [self._get_certain_states(tree_step, names) for tree_step in tree_steps]
        frontier: dict[tuple[int, int], int] = {}
        nodes = []
        for tree_index, belief in beliefs:
            tree_step = tree_steps[tree_index]
            action_node = tree_step.best_action_nodes.item(belief)
            edges: list[Edge] = []
            successors = _list_successors(tree_step, action_node, next_steps[tree_index]) if next_steps else []
            for observation_hash, child in successors:
                states = certain_states[tree_index] | tree_step.decoder.decode_hash(observation_hash)
                edges.append(
                    ([states[name] for name in names], frontier.setdefault((tree_index, child), len(frontier)))
                )
            self._count_node(len(edges) * (len(names) + 1))
            nodes.append(self._create_node(tree_step, action_node, edges))
        return GraphLayer(observed=names, nodes=nodes), frontier

    def _get_certain_states(self, tree_step: _TreeStep, names: Sequence[str]) -> dict[str, str | None]:
        """Return the observations of those `names` that vary in another tree, but are constant in this one."""
        model = self._model
        step = tree_step.layer.step
        get_known_state = tree_step.tree.stages.get_known_state
        states: dict[str, str | None] = {}
        for name in set(names).difference(tree_step.decoder.names):
            node = model.observation_nodes[name]
            condition = model.observation_condition_nodes.get(name)
            condition_state = 1 if condition is None else get_known_state(model.get_variable(step, condition))
            state = get_known_state(model.get_variable(step + (model.nodes[node].observability == "before"), node))
            if condition_state < 0 or (condition_state and state < 0):
                raise GraphSizeError
            states[name] = model.nodes[node].states[state] if condition_state else None
        return states

    def _create_node(self, tree_step: _TreeStep, action_node: int, edges: list[Edge]) -> GraphNode:
        layer = tree_step.layer
        actions = self._model.actions
        starts = sorted(layer.get_action_choices(action_node))
        act = {actions.names[action]: actions.specs[action].format_choice(choice) for action, choice in starts}
        if tree_step.discount < _MIN_DISCOUNT:
            return GraphNode.model_construct(act=act, next=edges)
        sampling_error = layer.batch_sums.compute_stderr(action_node, None) if layer.batch_sums else 0.0
        return GraphNode.model_construct(
            act=act,
            value=(layer.value.item(action_node) + tree_step.certain_reward) / tree_step.discount,
            stderr=hypot(sampling_error / tree_step.discount, tree_step.tree.stages.resolution),
            next=edges,
        )

    def _count_node(self, entry_count: int) -> None:
        self._node_count += 1
        self._entry_count += entry_count
        if self._node_count > MAX_NODE_COUNT or self._entry_count > MAX_OBSERVATION_ENTRY_COUNT:
            raise GraphSizeError


def _list_successors(tree_step: _TreeStep, action_node: int, next_step: _TreeStep) -> list[tuple[int, int]]:
    """Return the pairs (observation hash, belief) after `action_node`, by decreasing share in the value."""
    edges = tree_step.layer.edges
    edge_range = edges.find_range(action_node)
    children = edges.child[edge_range]
    values = next_step.belief_values[children]
    importance = edges.probability[edge_range] * (values - values.min() + _MIN_IMPORTANCE)
    order = (-importance).argsort(kind="stable")
    return list(zip(edges.observation_hash[edge_range][order].tolist(), children[order].tolist(), strict=True))
