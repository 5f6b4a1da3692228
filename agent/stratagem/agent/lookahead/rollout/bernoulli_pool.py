"""Precomputed Bernoulli bit masks, which let the kernel sample a leaf in 512 scenarios with one load.

The *pool* is a fixed random permutation of 1,024 evenly spaced uniform numbers, stored as 16 *variants* of 64 bits.
The mask of an event has the bits set whose numbers lie in the event's part of the unit interval (inverse transform
sampling). The kernel selects a random variant and rotates it by a random amount, so each scenario gets a uniformly
random bit of the pool. All leaves of a node use the same variant and rotation. That makes the states of one leaf
mutually exclusive, and keeps outcomes correlated between policies (common random numbers).

Each of a row's 8 words has its own pool and its own parameter sample. Blocks cycle through 8 *sample groups*, which
makes 64 parameter samples in all.
"""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from stratagem.agent.inference.sampling.simd import VECTOR_WORDS, WORD_BITS, WORD_BYTES
from stratagem.agent.lookahead.rollout.diagram_compiler import LeafState
from stratagem.agent.model.packed_network import PackedNetwork
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, Words, to_int_array

SAMPLE_GROUP_COUNT = 8
PARAMETER_SAMPLE_COUNT = SAMPLE_GROUP_COUNT * VECTOR_WORDS
VARIANT_COUNT = 16
_POOL_SIZE = WORD_BITS * VARIANT_COUNT  # Bits.


class BernoulliPool:
    """Builds the masks of a mission's random events.

    Args:
        network: The mission's network.
        leaf_states: The event of each mask.

    Attributes:
        mean_probabilities: [mask] the event's probability, with the parameters at their prior means.
    """

    def __init__(self, network: PackedNetwork, leaf_states: Sequence[LeafState]) -> None:
        self._network = network
        self._entries = to_int_array(event.first_entry + event.position for event in leaf_states)
        # An event's interval follows those of the later states of its leaf.
        end_entries = to_int_array(event.end_entry for event in leaf_states)
        later_ranges = {event.end_entry: range(event.first_entry + 1, event.end_entry) for event in leaf_states}
        has_later_state = self._entries + 1 < end_entries
        self._later_entries = to_int_array(
            entry for end in np.unique(end_entries[has_later_state]).tolist() for entry in later_ranges[end]
        )
        self._later_starts = self._later_entries.searchsorted(self._entries + 1)
        self._later_ends = self._later_entries.searchsorted(end_entries)
        self.mean_probabilities: Floats = network.probabilities[self._entries]

    @property
    def byte_count(self) -> int:
        """The memory use of one result of `get_masks`."""
        return len(self._entries) * PARAMETER_SAMPLE_COUNT * VARIANT_COUNT * WORD_BYTES

    def get_masks(self, parameter_values: Floats) -> Words:
        """Return the masks [mask, sample group, variant, word] for `parameter_values` [column, parameter sample]."""
        return self._build_masks(parameter_values) if len(parameter_values) else self._masks_without_parameters

    @cached_property
    def _masks_without_parameters(self) -> Words:
        return self._build_masks(np.empty((0, PARAMETER_SAMPLE_COUNT)))

    def _build_masks(self, parameter_values: Floats) -> Words:
        later_probabilities = self._look_up_probabilities(self._later_entries, parameter_values)
        cumulative = np.concatenate((np.zeros((1, PARAMETER_SAMPLE_COUNT)), later_probabilities.cumsum(axis=0)))
        lower_bounds = cumulative[self._later_ends] - cumulative[self._later_starts]
        masks = _select_bits_below(lower_bounds + self._look_up_probabilities(self._entries, parameter_values))
        if len(self._later_entries):  # Otherwise all lower bounds are 0.
            masks ^= _select_bits_below(lower_bounds)
        return np.ascontiguousarray(masks.reshape(-1, SAMPLE_GROUP_COUNT, VECTOR_WORDS, VARIANT_COUNT).swapaxes(2, 3))

    def _look_up_probabilities(self, entries: Ints, parameter_values: Floats) -> Floats:
        """Return the probabilities [entry, parameter sample] of the network's `entries`."""
        probabilities: Floats = self._network.probabilities[entries, None].repeat(PARAMETER_SAMPLE_COUNT, axis=1)
        columns = self._network.parameter_columns[entries]
        has_parameter = columns != UNKNOWN
        probabilities[has_parameter] = parameter_values[columns[has_parameter]]
        return probabilities


def _select_bits_below(bounds: Floats) -> Words:
    """Return the pool's bits [mask, parameter sample, variant] that lie below `bounds` [mask, parameter sample]."""
    threshold_masks, dither = _build_threshold_table()
    pool_offsets = np.arange(PARAMETER_SAMPLE_COUNT) % VECTOR_WORDS * (_POOL_SIZE + 1)
    bit_counts = (bounds.clip(0, 1) * _POOL_SIZE + dither).astype(np.int64)
    masks: Words = threshold_masks.take(pool_offsets + bit_counts, axis=0)
    return masks


@cache
def _build_threshold_table() -> tuple[Words, Floats]:
    """Return the pools' masks [word × bit count, variant] for each number of set bits, and a dither [sample].

    The dither is stratified, so that rounding a probability to a bit count is nearly unbiased over the samples.
    """
    rng = np.random.default_rng(0)
    ranks = rng.permuted(np.tile(np.arange(_POOL_SIZE), (VECTOR_WORDS, 1)), axis=1)
    bits = ranks[:, None, :] < np.arange(_POOL_SIZE + 1)[:, None]
    threshold_masks = np.packbits(bits, axis=2).view(np.uint64).reshape(-1, VARIANT_COUNT)
    dither = (rng.permutation(PARAMETER_SAMPLE_COUNT) + 0.5) / PARAMETER_SAMPLE_COUNT
    return threshold_masks, dither
