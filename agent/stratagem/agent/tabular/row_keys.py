"""Sortable keys for the rows of a table of small integers, and the grouping and numbering of equal rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States

_MAX_WORD_VALUE = 2**62
_MAX_DENSE_KEYS_PER_ROW = 4  # Up to this, a table indexed by the keys is faster than sorting them.

type Keys = NDArray[Any]  # Integers or, for wide rows, byte strings.


class RowGroups(NamedTuple):
    """The groups of equal rows, in the lexicographic order of their rows.

    Attributes:
        representatives: [group] one of its rows.
        groups: [row] its group.
    """

    representatives: Ints
    groups: Ints


def encode_rows(columns: Sequence[States | Ints], radices: Sequence[int], row_count: int) -> Keys:
    """Return a key [row] that orders the rows lexicographically. Each column's values are below its radix."""
    words = [np.zeros(row_count, np.int64)]
    value_count = 1
    for column, radix in zip(columns, radices, strict=True):
        if value_count * radix > _MAX_WORD_VALUE:
            words.append(np.zeros(row_count, np.int64))
            value_count = 1
        words[-1] *= radix
        words[-1] += column
        value_count *= radix
    if len(words) == 1:
        return words[0]
    big_endian_words = np.stack(words, axis=1).astype(">i8")
    return big_endian_words.view(f"S{big_endian_words.itemsize * len(words)}").ravel()


def group_rows(keys: Keys) -> RowGroups:
    """Group the rows with equal `keys`, of which there is at least one."""
    if keys.dtype.kind == "i" and keys.max() < _MAX_DENSE_KEYS_PER_ROW * len(keys):
        row_by_key = np.full(keys.max() + 1, UNKNOWN)
        row_by_key[keys] = np.arange(len(keys))
        is_present = row_by_key != UNKNOWN
        return RowGroups(row_by_key[is_present], (is_present.cumsum() - 1)[keys])
    row_bit_count = len(keys).bit_length()
    if keys.dtype.kind == "i" and keys.max() < _MAX_WORD_VALUE >> row_bit_count:
        return _group_packed_keys(keys, row_bit_count)
    _, representatives, groups = np.unique(keys, return_index=True, return_inverse=True)
    return RowGroups(representatives, groups)


def _group_packed_keys(keys: Ints, row_bit_count: int) -> RowGroups:
    """Group by one sort of the keys with their rows in the low bits, which is several times faster than `argsort`."""
    packed_keys = keys << row_bit_count
    packed_keys += np.arange(len(keys))
    packed_keys.sort()
    order = packed_keys & ((1 << row_bit_count) - 1)
    packed_keys >>= row_bit_count
    starts_group = np.append(True, packed_keys[1:] != packed_keys[:-1])
    groups = np.empty(len(keys), np.int64)
    groups[order] = np.cumsum(starts_group, out=packed_keys)
    groups -= 1
    return RowGroups(order[starts_group], groups)


class RowIndex:
    """A growing set of distinct rows, numbered in the order of their insertion.

    Args:
        radices: [column] a bound on its values.

    Attributes:
        radices: The `radices` argument.
        rows: [index, column] the rows.
    """

    def __init__(self, radices: Sequence[int]) -> None:
        self.radices = radices
        self.rows = np.zeros((0, len(radices)), np.int16)
        self._sorted_keys = encode_rows(list(self.rows.T), radices, 0)
        self._sorted_indices = np.zeros(0, np.int64)

    def find_rows(self, columns: Sequence[States], row_count: int) -> Ints:
        """Return the index [row] of each row of `columns`, or `UNKNOWN` if it is absent."""
        return self._find_keys(encode_rows(columns, self.radices, row_count))

    def add_rows(self, columns: Sequence[States], row_count: int) -> Ints:
        """Insert the absent rows of `columns` in lexicographic order, and return the index [row] of each row."""
        keys = encode_rows(columns, self.radices, row_count)
        indices = self._find_keys(keys)
        absent_rows = np.flatnonzero(indices == UNKNOWN)
        if not len(absent_rows):
            return indices
        representatives, groups = group_rows(keys[absent_rows])
        new_rows = absent_rows[representatives]
        new_indices = len(self.rows) + np.arange(len(new_rows))
        indices[absent_rows] = new_indices[groups]

        positions = self._sorted_keys.searchsorted(keys[new_rows])
        self._sorted_keys = np.insert(self._sorted_keys, positions, keys[new_rows])
        self._sorted_indices = np.insert(self._sorted_indices, positions, new_indices)
        new_columns = np.array([column[new_rows] for column in columns], np.int16).reshape(-1, len(new_rows))
        self.rows = np.concatenate((self.rows, new_columns.T))
        return indices

    def _find_keys(self, keys: Keys) -> Ints:
        if not len(self.rows):
            return np.full(len(keys), UNKNOWN)
        positions = self._sorted_keys.searchsorted(keys).clip(max=len(self.rows) - 1)
        return np.where(self._sorted_keys[positions] == keys, self._sorted_indices[positions], UNKNOWN)
