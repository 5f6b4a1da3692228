"""Standard errors of a belief tree's values where its parameters are sampled, by the method of batch means.

The parameter samples are divided into batches. Each value in the tree is a sum of one term per batch, and the
dispersion of those terms estimates the sampling error. The policy is held fixed at the optimal one.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.belief_tree.belief_merging import ObservationEdges
from stratagem.agent.lookahead.belief_tree.transitions import Outcomes
from stratagem.agent.runtime.arrays import Floats, Ints

_BATCH_COUNT = 16
_MIN_EFFECTIVE_BATCH_COUNT = 4  # With fewer, their dispersion does not estimate the error.


class BatchSums(NamedTuple):
    """The contribution of each batch to one layer of the tree.

    Attributes:
        value: [action node, batch] the terms of the action node's value.
        weight: [action node, batch] the posterior weight of the batch's samples.
    """

    value: Floats
    weight: Floats

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes, rewards: Floats, costs: Floats) -> BatchSums:
        """Return the terms of one stage, from `rewards` [outcome] and `costs` [action node]."""
        batch_weights = outcomes.weights.reshape(len(rewards), _BATCH_COUNT, -1).sum(axis=2)
        weight = _sum_by_action_node(batch_weights, outcomes.action_node, len(costs))
        reward = _sum_by_action_node(batch_weights * rewards[:, None], outcomes.action_node, len(costs))
        return cls(reward - costs[:, None] * weight, weight)

    def add_future_values(self, edges: ObservationEdges, child_values: Floats) -> None:
        """Add, in place, the expectation of the next layer's optimal `child_values` [belief, batch]."""
        np.add.at(self.value, edges.action_node, edges.probability[:, None] * child_values[edges.child])

    def is_degenerate(self, action_node: int) -> bool:
        """Return whether the evidence has concentrated the weight at `action_node` on too few batches."""
        weight = self.weight[action_node]
        return bool(weight.sum() ** 2 < _MIN_EFFECTIVE_BATCH_COUNT * (weight @ weight))

    def compute_stderr(self, action_node: int, baseline_node: int | None = None) -> float:
        """Return the standard error of a node's value, or of its difference from another node of the same belief.

        The batches are treated as independent, which overstates the error of a Latin hypercube sample.
        """
        values = self.value[action_node]
        if baseline_node is not None:
            values = values - self.value[baseline_node]
        weights = self.weight[action_node] / self.weight[action_node].sum()
        residuals = values - values.sum() * weights
        return float(np.sqrt(residuals @ residuals / (1 - weights @ weights)))


def _sum_by_action_node(rows: Floats, action_nodes: Ints, action_node_count: int) -> Floats:
    """Sum `rows` [outcome, batch] into [action node, batch]. The rows of each action node must be adjacent."""
    starts = np.flatnonzero(np.diff(action_nodes, prepend=-1))
    sums = np.zeros((action_node_count, rows.shape[1]))
    sums[action_nodes[starts]] = np.add.reduceat(rows, starts)
    return sums
