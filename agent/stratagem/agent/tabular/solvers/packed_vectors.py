"""The alpha vectors of all layers in a compact form: without free columns and beliefs, and in single precision."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.runtime.arrays import Bools, Ints
from stratagem.agent.tabular.solvers.alpha_vectors import AlphaVectors
from stratagem.agent.tabular.solvers.value_bounds import INITIAL_CAPACITY, MAX_VECTOR_COUNT, PointBasedSolution

MAX_SEARCH_BYTES = 2**30  # Of the bounds of a search whose result is packed.
_MAX_PACKED_COUNT = 3 * MAX_VECTOR_COUNT // 4  # Vectors of one block. A later search then has free columns.
_SPARE_FRACTION = 0.25  # Of the vectors, in free columns.


class PackedVectors(NamedTuple):
    """The vectors of each layer and block.

    Attributes:
        counts: [layer, block] the number of vectors, from 1 to `compute_max_packed_count`.
        values: The elements, ordered by layer, state and vector. They are rounded down, and so remain lower bounds.
        actions: The first actions, ordered by layer, block and vector.
    """

    counts: Ints
    values: NDArray[np.float32]
    actions: Ints

    @classmethod
    def from_solution(cls, solution: PointBasedSolution, max_element_count: int) -> Self:
        """Pack the most recently used vectors: at least one of each block, and about `max_element_count` values."""
        blocks = solution.partition.blocks
        tables = [layer.vectors for layer in solution.layers]
        masks = _select_recent_vectors(solution, max_element_count)
        pairs = list(zip(tables, masks, strict=True))
        values = np.concatenate([table.values[mask[blocks.block_by_state]] for table, mask in pairs])
        rounded = values.astype(np.float32)
        return cls(
            counts=np.array([mask.sum(axis=1) for mask in masks]),
            values=np.nextafter(rounded, np.float32(-np.inf), out=rounded, where=rounded > values),
            actions=np.concatenate([table.actions[mask] for table, mask in pairs]),
        )

    def build_tables(self, block_by_state: Ints) -> list[AlphaVectors]:
        """Return the table of each layer."""
        layer_values = np.split(self.values, self.counts[:, block_by_state].sum(axis=1).cumsum()[:-1])
        layer_actions = np.split(self.actions, self.counts.sum(axis=1).cumsum()[:-1])
        tables = []
        for counts, values, actions in zip(self.counts, layer_values, layer_actions, strict=True):
            capacity = int((1 + _SPARE_FRACTION) * counts.max()) + INITIAL_CAPACITY
            is_used = np.arange(capacity) < counts[:, None]
            table = AlphaVectors.from_values(np.zeros((len(block_by_state), capacity)), counts.copy())
            table.values[is_used[block_by_state]] = values
            table.actions[is_used] = actions
            tables.append(table)
        return tables


def compute_max_packed_count(solution: PointBasedSolution) -> int:
    """Return how many vectors of one block may be packed, which limits the memory of `build_tables`."""
    return min(_MAX_PACKED_COUNT, solution.compute_max_capacity(MAX_SEARCH_BYTES))


def _select_recent_vectors(solution: PointBasedSolution, max_element_count: int) -> list[Bools]:
    """Return a mask [block, column] of each layer's vectors to keep."""
    tables = [layer.vectors for layer in solution.layers]
    block_sizes = np.diff(solution.partition.blocks.offsets)
    max_count = compute_max_packed_count(solution)
    timestamps = [np.where(np.arange(table.capacity) < table.counts[:, None], table.last_used, -1) for table in tables]
    ranks = [(-layer).argsort(axis=1, kind="stable").argsort(axis=1) for layer in timestamps]
    is_optional = [
        (layer_ranks > 0) & (layer_ranks < np.minimum(table.counts, max_count)[:, None])
        for table, layer_ranks in zip(tables, ranks, strict=True)
    ]
    sizes = np.concatenate([block_sizes[mask.nonzero()[0]] for mask in is_optional])
    optional_timestamps = np.concatenate([layer[mask] for layer, mask in zip(timestamps, is_optional, strict=True)])
    order = (-optional_timestamps).argsort(kind="stable")
    is_kept = np.empty(len(order), np.bool_)
    is_kept[order] = sizes[order].cumsum() <= max_element_count - len(tables) * block_sizes.sum()

    masks = [layer_ranks == 0 for layer_ranks in ranks]
    parts = np.split(is_kept, np.cumsum([mask.sum() for mask in is_optional])[:-1])
    for mask, is_layer_optional, part in zip(masks, is_optional, parts, strict=True):
        mask[is_layer_optional] = part
    return masks
