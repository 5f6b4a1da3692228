"""The value function: a neural network with one hidden layer, whose units fill one vector.

Its inputs are the features minus their `centers`, so that most are 0 in most scenarios. The hidden layer is updated
only for the inputs that differ, one lane at a time. Some units are linear, and the others are rectified. The output has
no intercept: it estimates the later return up to a constant for each step, which no choice of an action depends on.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.sampling.simd import find_lowest_bit
from stratagem.agent.lookahead.value_learning.vectors import (
    FIRST_LANE,
    LANE_COUNT,
    Mask,
    Singles,
    Vector,
    add_to_row,
    copy_aligned,
    find_greater,
    select_lanes,
    sum_lanes,
    take_magnitude,
)
from stratagem.agent.runtime.jit import inline_subroutine

UNIT_COUNT = LANE_COUNT
LINEAR_UNITS = np.uint64(0xFF)
BIAS_ROW = 0
OUTPUT_ROW = 1
FIRST_FEATURE_ROW = 2
INPUT_TOLERANCE = 2e-3  # A smaller difference in a feature is ignored.


class ValueNetwork(NamedTuple):
    """The parameters of the network.

    Attributes:
        weights: [row, unit] the units' biases, their weights in the output, and then their weights for each feature.
            The output's weights are in units of value.
        centers: [feature] what is subtracted from the feature.
    """

    weights: Singles
    centers: Singles

    def move_centers(self, centers: Singles) -> ValueNetwork:
        """Return a new network with the given `centers` that computes the same function."""
        weights = copy_aligned(self.weights)
        weights[BIAS_ROW] += np.einsum("f,fu->u", centers - self.centers, weights[FIRST_FEATURE_ROW:])
        return ValueNetwork(weights, centers)


@inline_subroutine
def find_nonzero_lanes(inputs: Vector) -> Mask:
    """Return the lanes in which `inputs` exceeds the tolerance."""
    lanes: Mask = find_greater(take_magnitude(inputs), INPUT_TOLERANCE)
    return lanes


@inline_subroutine
def add_feature(preactivations: Singles, weights: Vector, inputs: Singles, lanes: Mask) -> None:
    """Add a feature's `weights` [unit], times its `inputs` [lane], to the `preactivations` [lane, unit] of `lanes`."""
    while lanes:
        lane = find_lowest_bit(lanes)
        add_to_row(preactivations, lane, weights * inputs[lane])
        lanes &= lanes - FIRST_LANE


@inline_subroutine
def find_active_units(preactivation: Vector) -> Mask:
    """Return the units that pass their `preactivation` [unit] on."""
    units: Mask = find_greater(preactivation, 0.0) | LINEAR_UNITS
    return units


@inline_subroutine
def compute_output(preactivation: Vector, output_weights: Vector) -> float:
    """Return the network's output for one `preactivation` [unit]."""
    output: float = sum_lanes(select_lanes(find_active_units(preactivation), preactivation * output_weights, 0.0))
    return output
