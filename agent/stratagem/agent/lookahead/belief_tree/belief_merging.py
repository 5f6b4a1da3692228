"""The exact belief update for one layer of the tree, with duplicate detection by hashing (a transposition table).

Outcomes are grouped by action node and observation. Each group is an edge of the tree, and its normalized weights are
the posterior belief. Edges with the same posterior and the same resource state lead to the same child.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.sampling.random_bits import GOLDEN_GAMMA
from stratagem.agent.lookahead.belief_tree.transitions import BeliefStates, Outcomes
from stratagem.agent.runtime.arrays import Floats, Ints, Words, concatenate_ranges

# Beliefs are merged if each weight agrees in all but these low bits of its mantissa. The tolerance is relative, 1e-11,
# since a tiny probability may carry a large loss or be raised by later evidence.
_IGNORED_BITS = np.uint64(16)
_ROUNDING_OFFSET = np.uint64(2**15)
_MIXING_SHIFT = np.uint64(29)  # Bits, in the xorshift-multiply hash finalizer.
# An edge's sort key has the action node in its high bits, and the high bits of the observation's hash below them.
_OBSERVATION_KEY_BITS = np.uint64(40)
_ACTION_NODE_KEY_BITS = np.uint64(24)


class ObservationEdges(NamedTuple):
    """The edges from the action nodes of one layer to the beliefs of the next, sorted by action node.

    Attributes:
        action_node: [edge] the source.
        observation_hash: [edge] identifies the observation.
        probability: [edge] the probability of the observation, given the action node.
        child: [edge] the index of the posterior belief in the next layer.
    """

    action_node: Ints
    observation_hash: Words
    probability: Floats
    child: Ints

    @classmethod
    def create_empty(cls) -> ObservationEdges:
        """Return the edges of the last layer, which has none."""
        return cls(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0), np.empty(0, np.int64))

    def find_range(self, action_node: int) -> slice:
        """Return the indices of the edges that leave `action_node`."""
        start, end = self.action_node.searchsorted([action_node, action_node + 1]).tolist()
        return slice(start, end)


class BeliefSet(NamedTuple):
    """The distinct belief nodes of one layer.

    Attributes:
        states: The support of each belief.
        resource_state: [belief] the index of the belief's `ResourceState`.
    """

    states: BeliefStates
    resource_state: Ints


def create_hash_multipliers(sample_count: int) -> Words:
    """Return fixed pseudorandom odd numbers [sample], with which `merge_beliefs` hashes a row of weights."""
    return np.random.default_rng(0).integers(2**64, size=sample_count, dtype=np.uint64) | np.uint64(1)


def merge_beliefs(
    outcomes: Outcomes, next_resource_state: Ints, hash_multipliers: Words
) -> tuple[BeliefSet, ObservationEdges]:
    """Return the distinct posterior beliefs of a stage, and the edges that lead to them.

    Args:
        outcomes: The outcomes of all action nodes of a layer.
        next_resource_state: [action node] the index of the resource state after the node's joint action.
        hash_multipliers: The result of `create_hash_multipliers`.
    """
    order = _sort_outcomes(outcomes)
    action_nodes = outcomes.action_node[order]
    observation_hashes = outcomes.observation_hash[order]
    state_hashes = outcomes.state_hash[order]
    starts_edge = np.ones(len(order), np.bool_)
    starts_edge[1:] = (action_nodes[1:] != action_nodes[:-1]) | (observation_hashes[1:] != observation_hashes[:-1])
    starts_state = starts_edge.copy()
    starts_state[1:] |= state_hashes[1:] != state_hashes[:-1]

    # Sum the outcomes with the same successor state, and normalize each edge's states by Bayes' rule.
    state_starts = starts_state.nonzero()[0]  # [state] its first sorted outcome.
    edge_starts = starts_edge[state_starts].nonzero()[0]  # [edge] its first state.
    edge_by_state = starts_edge[state_starts].cumsum() - 1
    weights = np.add.reduceat(outcomes.weights[order], state_starts)
    edge_probabilities: Floats = np.add.reduceat(weights.sum(axis=1), edge_starts)
    weights /= edge_probabilities[edge_by_state, None]

    edge_outcomes = state_starts[edge_starts]  # [edge] its first sorted outcome.
    resource_states = next_resource_state[action_nodes[edge_outcomes]]
    weighted_hashes = _hash_weighted_states(state_hashes[state_starts], weights, hash_multipliers)
    belief_hashes = np.add.reduceat(weighted_hashes, edge_starts) * GOLDEN_GAMMA + resource_states.astype(np.uint64)
    _, distinct_edges, children = np.unique(belief_hashes, return_index=True, return_inverse=True)

    support_sizes = np.bincount(edge_by_state)[distinct_edges]
    kept_states = concatenate_ranges(edge_starts[distinct_edges], support_sizes)
    kept_outcomes = order[state_starts[kept_states]]
    states = BeliefStates(
        values=outcomes.values[kept_outcomes],
        all_goals_hold=outcomes.all_goals_hold[kept_outcomes],
        weights=weights[kept_states],
        belief=np.arange(len(distinct_edges)).repeat(support_sizes),
    )
    edges = ObservationEdges(
        action_nodes[edge_outcomes], observation_hashes[edge_outcomes], edge_probabilities, children
    )
    return BeliefSet(states, resource_states[distinct_edges]), edges


def _sort_outcomes(outcomes: Outcomes) -> Ints:
    """Return the permutation that sorts by action node, then by observation, then by successor state."""
    by_state = outcomes.state_hash.argsort()
    node_keys = outcomes.action_node[by_state].astype(np.uint64) << _OBSERVATION_KEY_BITS
    observation_keys = outcomes.observation_hash[by_state] >> _ACTION_NODE_KEY_BITS
    order: Ints = by_state[(node_keys | observation_keys).argsort(kind="stable")]
    return order


def _hash_weighted_states(state_hashes: Words, weights: Floats, multipliers: Words) -> Words:
    """Return a hash [state] of each state with its rounded `weights` [state, sample]."""
    rounded_weights = (weights.view(np.uint64) + _ROUNDING_OFFSET) >> _IGNORED_BITS
    hashes: Words = (rounded_weights @ multipliers + state_hashes) * GOLDEN_GAMMA
    hashes = (hashes ^ (hashes >> _MIXING_SHIFT)) * GOLDEN_GAMMA
    hashes ^= hashes >> _MIXING_SHIFT
    return hashes
