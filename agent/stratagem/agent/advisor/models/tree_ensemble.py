"""The stored form of a sum of regression trees, and a branch-free kernel that evaluates it with feature attributions.

Each tree is padded to a complete binary tree of depth `TREE_DEPTH` and stored in heap order: the root is node 1, the
children of node n are 2n and 2n + 1, and index 0 is unused. A node stores its value minus that of its parent, and
padding nodes store 0. Each difference along a row's path is attributed to the feature that the parent tests (the
Saabas method), so the contributions and the root values sum to the prediction.
"""

from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from stratagem.agent.advisor.features import DesignMatrix, EncodedChoiceSets
from stratagem.agent.formats.tables.table import FloatArrayField
from stratagem.agent.responses import ResponseModel
from stratagem.agent.runtime.arrays import Floats, Rows
from stratagem.agent.runtime.jit import kernel

TREE_DEPTH = 6  # Model files depend on this value.
ROOT_NODE = 1
INTERNAL_NODE_LIMIT = 2**TREE_DEPTH  # The exclusive bound of an internal node's index.
NODE_LIMIT = 2 * INTERNAL_NODE_LIMIT  # The exclusive bound of any node's index.

_BLOCK_ROW_COUNT = 256  # A block of this many rows stays in the CPU cache while all trees are applied to it.
_MAX_COLUMN_INDEX = 2**31  # A corrupt index is clipped to this value, so that its conversion cannot wrap around.


class TreeEnsemble(ResponseModel):
    """A sum of regression trees over the design matrix. The fields are keys of the model file.

    Attributes:
        kind: The discriminator.
        column: [tree, internal node] The column that the node tests.
        cut: [tree, internal node] The split threshold. A greater value goes to the right child.
        gain: [tree, node] The value of the node minus that of its parent. The root has its own value.
        base: The intercept of the score: the sum of the root values.
    """

    kind: Literal["trees"] = "trees"
    column: FloatArrayField
    cut: FloatArrayField
    gain: FloatArrayField
    base: float = 0

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        """Reject arrays that the kernel would read out of bounds."""
        tree_count = len(self.column)
        split_shape = (tree_count, INTERNAL_NODE_LIMIT)
        if (self.column.shape, self.cut.shape, self.gain.shape) != (split_shape, split_shape, (tree_count, NODE_LIMIT)):
            raise ValueError(f"`column`, `cut` and `gain` must describe complete trees of depth {TREE_DEPTH}")
        return self

    def compute_contributions(self, data: EncodedChoiceSets) -> Floats:
        """Return the contribution of each feature to the score, [row, feature].

        Raises:
            ValueError: If a tree tests a column that the design matrix does not have.
        """
        column_features = data.encoding.layout.column_features.astype(np.uint32)
        if self._max_split_column >= len(column_features):
            raise ValueError(f"a tree tests column {self._max_split_column} of {len(column_features)}")
        design_matrix = np.ascontiguousarray(data.design_matrix)
        contributions = np.zeros(data.values.shape)
        for start in range(0, len(design_matrix), _BLOCK_ROW_COUNT):
            rows = slice(start, start + _BLOCK_ROW_COUNT)
            block = design_matrix[rows]
            nodes = np.empty(len(block), np.uint32)
            _accumulate_contributions(
                block, self._split_columns, self.cut, self.gain, column_features, nodes, contributions[rows]
            )
        return contributions

    @cached_property
    def _split_columns(self) -> Rows:
        return np.nan_to_num(self.column).clip(0, _MAX_COLUMN_INDEX).astype(np.uint32)

    @cached_property
    def _max_split_column(self) -> int:
        return int(self._split_columns.max())


@kernel
def _accumulate_contributions(
    design_matrix: DesignMatrix,
    split_columns: Rows,
    thresholds: Floats,
    value_changes: Floats,
    column_features: Rows,
    nodes: Rows,
    contributions: Floats,
) -> None:
    """Add the attributions of all trees to `contributions`, [row, feature]. `nodes`, [row], is scratch space.

    All rows descend one level at a time, so that their memory loads overlap.
    """
    for tree in range(len(split_columns)):
        nodes[:] = ROOT_NODE
        for _ in range(TREE_DEPTH):
            for row in range(len(nodes)):
                column = split_columns[tree, nodes[row]]
                # The comparison is added as 0 or 1, because a branch would be unpredictable.
                child = np.uint32(2 * nodes[row] + (design_matrix[row, column] > thresholds[tree, nodes[row]]))
                contributions[row, column_features[column]] += value_changes[tree, child]
                nodes[row] = child


def load_kernel() -> None:
    """Compile the kernel or load it from the cache, so that no request has to wait for that."""
    indices = np.zeros((0, 0), np.uint32)
    floats = np.zeros((0, 0))
    _accumulate_contributions(
        floats.astype(np.float32), indices, floats, floats, indices.ravel(), indices.ravel(), floats
    )
