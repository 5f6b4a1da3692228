"""The SIMD intrinsics, against the same operations in NumPy."""

from typing import NamedTuple

import numpy as np
import pytest

from stratagem.agent.inference.sampling import simd
from stratagem.agent.runtime.jit import kernel

ROTATION_BITS = 13
WEIGHT = 0.25
SELECTED_ROW = 3
ROTATED_ROW = 4
BLENDED_ROW = 5
ROW_COUNT = 6


class KernelResults(NamedTuple):
    rows: np.ndarray
    sums: np.ndarray
    bit_count: int
    lowest_bit: int
    zero_tests: tuple[bool, bool]
    difference_tests: tuple[bool, bool]


@kernel
def apply_intrinsics(rows, sums):
    """Call every intrinsic in one kernel, so that the tests compile only once. Rows 0 to 2 are the operands."""
    mask = simd.load_vector(rows, 0)
    selected = simd.load_vector(rows, 1)
    base = simd.load_vector(rows, 2)
    simd.store_vector(rows, SELECTED_ROW, mask & selected | ~mask & base)
    simd.store_vector(rows, ROTATED_ROW, simd.rotate_words(mask, np.uint64(simd.WORD_BITS + ROTATION_BITS)))
    simd.accumulate_bit_counts(sums, 1, mask, np.float32(WEIGHT))
    width = simd.VECTOR_WORDS
    simd.blend_vector(rows, BLENDED_ROW * width, 0, width, 2 * width, 2 * width)
    return (
        simd.count_vector_bits(mask),
        simd.find_lowest_bit(np.uint64(0b101000)),
        (simd.is_zero_vector(mask ^ mask | simd.broadcast_bit(2)), simd.is_zero_vector(mask)),
        (simd.vectors_differ(rows, 0, width), simd.vectors_differ(rows, SELECTED_ROW * width, BLENDED_ROW * width)),
    )


@pytest.fixture(scope="module")
def results():
    rows = np.random.default_rng(0).integers(2**64, size=(ROW_COUNT, simd.VECTOR_WORDS), dtype=np.uint64)
    sums = np.ones((2, simd.VECTOR_HALF_WORDS), np.float32)
    return KernelResults(rows, sums, *apply_intrinsics(rows, sums))


@pytest.mark.parametrize("result_row", [SELECTED_ROW, BLENDED_ROW])
def test_mask_selects_between_two_vectors(results, result_row):
    mask, selected, base = results.rows[:3]
    assert (results.rows[result_row] == mask & selected | ~mask & base).all()


def test_rotation_is_modulo_the_word_size(results):
    words = results.rows[0]
    assert (results.rows[ROTATED_ROW] == words << ROTATION_BITS | words >> simd.WORD_BITS - ROTATION_BITS).all()


def test_bit_count_covers_the_whole_vector(results):
    assert results.bit_count == np.bitwise_count(results.rows[0]).sum()


def test_bit_counts_are_accumulated_for_each_half_word(results):
    expected = 1 + WEIGHT * np.bitwise_count(results.rows[0].view(np.uint32))
    assert results.sums.tolist() == [[1.0] * simd.VECTOR_HALF_WORDS, expected.tolist()]


def test_lowest_bit_is_counted_from_zero(results):
    assert results.lowest_bit == 3


def test_only_an_empty_vector_is_zero(results):
    assert results.zero_tests == (True, False)


def test_only_unequal_vectors_differ(results):
    assert results.difference_tests == (True, False)
