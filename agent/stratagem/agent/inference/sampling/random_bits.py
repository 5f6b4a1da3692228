"""Counter-based random numbers, and Bernoulli masks that sample a leaf for 64 scenarios at a time.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), used as a hash of a counter. Any random word can thus be
computed on demand, in any order, and every plan sees the same one (common random numbers).

A *Bernoulli mask* is a word in which each bit is set with a given probability. Each bit's scenario has a uniform
number, of which one random word supplies one binary digit. Comparing these numbers with the probability from the most
significant digit down decides half of the remaining bits with each word.
"""

from enum import IntEnum

import numpy as np

from stratagem.agent.inference.graph import Graph, get_entry_probability
from stratagem.agent.inference.sampling.simd import WORD_BITS, ZEROS_WORD
from stratagem.agent.runtime.arrays import Floats, Words
from stratagem.agent.runtime.jit import inline_subroutine, subroutine

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's counter increment.
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_FRACTION_BITS = 62  # A probability is a fixed-point number with this many binary digits.


class _WorkspaceRow(IntEnum):
    """The rows of the array [row, word] that `sample_leaf_masks` works in."""

    KEY = 0  # The word's random seed.
    THRESHOLD = 1  # The cumulative probability, in fixed point.
    UNDECIDED = 2  # The scenarios whose digits so far equal the threshold's.
    ASSIGNED = 3  # The scenarios that already have a state.


def create_rng_workspace(keys: Words) -> Words:
    """Return the workspace of `sample_leaf_masks`, for one word of scenarios for each of the random `keys`."""
    workspace = np.empty((len(_WorkspaceRow), len(keys)), np.uint64)
    workspace[_WorkspaceRow.KEY] = keys
    return workspace


@inline_subroutine
def mix_bits(counter: np.uint64) -> np.uint64:
    """Return the random word for `counter`, by SplitMix64's output function."""
    bits = (counter ^ (counter >> np.uint64(30))) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MULTIPLIER
    return bits ^ (bits >> np.uint64(31))


@subroutine
def _compare_with_thresholds(out: Words, undecided: Words, thresholds: Words, keys: Words, salt: np.uint64) -> None:
    """Set the bits of `out` whose uniform number is below their word's threshold. All arrays are [word]."""
    for word in range(len(out)):
        is_certain = thresholds[word] >> np.uint64(_FRACTION_BITS)
        # Subtraction wraps around, which turns a bit into a mask without a branch.
        out[word] = ZEROS_WORD - is_certain
        undecided[word] = is_certain - np.uint64(1)
    for digit in range(_FRACTION_BITS - 1, -1, -1):
        counter_offset = salt + np.uint64(digit) * GOLDEN_GAMMA
        any_undecided = ZEROS_WORD
        for word in range(len(out)):
            random_digits = mix_bits(keys[word] + counter_offset)
            threshold_digits = ZEROS_WORD - ((thresholds[word] >> np.uint64(digit)) & np.uint64(1))
            out[word] |= undecided[word] & threshold_digits & ~random_digits
            undecided[word] &= ~(threshold_digits ^ random_digits)
            any_undecided |= undecided[word]
        if not any_undecided:
            return


@inline_subroutine
def sample_leaf_masks(
    graph: Graph, variable: int, leaf: int, parameter_values: Floats, workspace: Words, out: Words
) -> None:
    """Sample a leaf by inverse transform, and write one mask for each state but the first to `out` [state - 1, word].

    All leaves of a variable use the same uniform numbers. Plans that select different leaves therefore differ in as
    few scenarios as possible.

    Args:
        graph: The graph.
        variable: The variable whose diagram holds the leaf.
        leaf: The diagram node.
        parameter_values: [row, word] the parameter sample of each word.
        workspace: The result of `create_rng_workspace`.
        out: Receives the masks in its first rows.
    """
    keys = workspace[_WorkspaceRow.KEY.value]
    thresholds = workspace[_WorkspaceRow.THRESHOLD.value]
    undecided = workspace[_WorkspaceRow.UNDECIDED.value]
    assigned = workspace[_WorkspaceRow.ASSIGNED.value]
    # Each variable has its own range of counters, with one for each digit.
    salt = np.uint64(graph.network_variable[variable] * WORD_BITS) * GOLDEN_GAMMA
    for word in range(out.shape[1]):
        thresholds[word] = ZEROS_WORD
        assigned[word] = ZEROS_WORD
    for plane in range(graph.state_count[variable] - 2, -1, -1):
        for word in range(out.shape[1]):
            probability = get_entry_probability(graph, parameter_values, graph.node_offset[leaf] + plane + 1, word)
            thresholds[word] += np.uint64(np.int64(probability * 2.0**_FRACTION_BITS))
        _compare_with_thresholds(out[plane], undecided, thresholds, keys, salt)
        for word in range(out.shape[1]):
            below_threshold = out[plane, word]
            out[plane, word] = below_threshold & ~assigned[word]
            assigned[word] = below_threshold
