"""The kernels that compute a batch's λ-returns, and fit the network to them by Adam (Kingma and Ba, 2015).

A minibatch is one step of one batch. Its mean error is removed, as in a regression with a fixed effect for each step.

The lanes of a stream share their random numbers, and differ only through exploration. The mean error of a stream is
therefore mostly chance, and the differences within it show the effects of actions. The loss gives these far more
weight, as in differential training (Bertsekas, 1997).
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.sampling.simd import find_lowest_bit
from stratagem.agent.lookahead.value_learning.episodes import Episodes
from stratagem.agent.lookahead.value_learning.network import (
    BIAS_ROW,
    FIRST_FEATURE_ROW,
    OUTPUT_ROW,
    add_feature,
    compute_output,
    find_active_units,
    find_nonzero_lanes,
)
from stratagem.agent.lookahead.value_learning.vectors import (
    FIRST_LANE,
    LANE_COUNT,
    Singles,
    Vector,
    add_to_row,
    broadcast_number,
    load_row,
    select_lanes,
    store_row,
    sum_lanes,
    take_square_root,
)
from stratagem.agent.runtime.arrays import Ints
from stratagem.agent.runtime.jit import inline_subroutine, kernel

_STREAM_MEAN_WEIGHT = 0.1  # In the loss, relative to the differences within a stream.
_FIRST_MOMENT_DECAY = 0.9
_SECOND_MOMENT_DECAY = 0.99
# These keep the moments of an unused feature above the subnormal range, and its steps near 0.
_MIN_GRADIENT = 1e-20
_MIN_SQUARED_GRADIENT = 1e-6


class Optimizer(NamedTuple):
    """Adam's state, and the memory of one update.

    Attributes:
        first_moments: [row, unit] the moving average of each weight's gradient.
        second_moments: [row, unit] that of its square.
        hidden_rows: [lane, unit] the preactivations, and then their gradients.
        errors: [lane] the outputs, and then their errors.
    """

    first_moments: Singles
    second_moments: Singles
    hidden_rows: Singles
    errors: Singles


class StepSizes(NamedTuple):
    """The settings of some updates.

    Attributes:
        hidden_rate: The learning rate of the hidden layer.
        output_rate: That of the output's weights, in units of `target_scale`.
        target_scale: The typical size of a target.
        update_count: The number of earlier updates.
        stream_count: `Scenarios.stream_count` of the minibatches.
    """

    hidden_rate: float
    output_rate: float
    target_scale: float
    update_count: int
    stream_count: int


@inline_subroutine
def _subtract_mean(vector: Vector) -> Vector:
    return vector - sum_lanes(vector) / LANE_COUNT


@kernel
def compute_targets(
    episodes: Episodes, value_scales: Singles, first_step: int, discount: float, trace_decay: float, targets: Singles
) -> float:
    """Write the network's `targets` [step, lane] from `first_step` to the last but one, and return their variance.

    They are λ-returns of the expected rewards. Adding back the regret of each exploring action makes them estimate the
    greedy policy's value, as in Q*(λ) (Harutyunyan and others, 2016).
    """
    errors = broadcast_number(0.0)
    variance = 0.0
    last_step = len(value_scales) - 1
    for step in range(last_step, first_step, -1):
        returns = load_row(episodes.expected_rewards, step) + load_row(episodes.regrets, step)
        returns += (load_row(episodes.values, step) + errors * trace_decay) * discount
        errors = _subtract_mean(returns - load_row(episodes.values, step - 1))
        returns = _subtract_mean(returns) * (1 / value_scales[step - 1] if value_scales[step - 1] else 0.0)
        store_row(targets, step - 1, returns)
        variance += sum_lanes(returns * returns) / LANE_COUNT / (last_step - first_step)
    return variance


@inline_subroutine
def _update_row(weights: Singles, optimizer: Optimizer, row: int, direction: Vector, rate: float) -> None:
    """Take one step of Adam for a row of `weights`, whose negative gradient is `direction`."""
    first_moment = load_row(optimizer.first_moments, row) * _FIRST_MOMENT_DECAY
    first_moment += direction * (1 - _FIRST_MOMENT_DECAY) + _MIN_GRADIENT
    second_moment = load_row(optimizer.second_moments, row) * _SECOND_MOMENT_DECAY
    second_moment += (direction * direction + _MIN_SQUARED_GRADIENT) * (1 - _SECOND_MOMENT_DECAY)
    store_row(optimizer.first_moments, row, first_moment)
    store_row(optimizer.second_moments, row, second_moment)
    add_to_row(weights, row, first_moment / take_square_root(second_moment) * rate)


@inline_subroutine
def _compute_outputs(weights: Singles, optimizer: Optimizer, inputs: Singles) -> Vector:
    """Return the outputs for `inputs` [feature, lane], and leave the preactivations in `optimizer.hidden_rows`."""
    for lane in range(LANE_COUNT):
        store_row(optimizer.hidden_rows, lane, load_row(weights, BIAS_ROW))
    for feature in range(len(inputs)):
        lanes = find_nonzero_lanes(load_row(inputs, feature))
        add_feature(optimizer.hidden_rows, load_row(weights, FIRST_FEATURE_ROW + feature), inputs[feature], lanes)
    output_weights = load_row(weights, OUTPUT_ROW)
    for lane in range(LANE_COUNT):
        optimizer.errors[lane] = compute_output(load_row(optimizer.hidden_rows, lane), output_weights)
    return load_row(optimizer.errors, 0)


@inline_subroutine
def _shrink_stream_means(errors: Singles, stream_count: int) -> None:
    """Scale the mean of each stream's `errors` [lane] by `_STREAM_MEAN_WEIGHT`."""
    for stream in range(stream_count):
        mean = 0.0
        for lane in range(stream, LANE_COUNT, stream_count):
            mean += errors[lane] * (stream_count / LANE_COUNT)
        for lane in range(stream, LANE_COUNT, stream_count):
            errors[lane] -= (1 - _STREAM_MEAN_WEIGHT) * mean


@kernel
def fit_network(
    weights: Singles, optimizer: Optimizer, inputs: Singles, targets: Singles, minibatches: Ints, sizes: StepSizes
) -> None:
    """Update `weights` once for each of `minibatches`, to reduce the squared error.

    Args:
        weights: `ValueNetwork.weights`.
        optimizer: Adam's state.
        inputs: [minibatch, feature, lane] the centered features.
        targets: [minibatch, lane] the outputs to fit.
        minibatches: The indices into those two arrays.
        sizes: The step sizes.
    """
    hidden_rows = optimizer.hidden_rows
    for update in range(len(minibatches)):
        features = inputs[minibatches[update]]
        errors = load_row(targets, minibatches[update]) - _compute_outputs(weights, optimizer, features)
        store_row(optimizer.errors, 0, _subtract_mean(errors) * (1 / sizes.target_scale))
        if sizes.stream_count < LANE_COUNT:
            _shrink_stream_means(optimizer.errors, sizes.stream_count)

        output_weights = load_row(weights, OUTPUT_ROW) * (1 / sizes.target_scale)
        bias_direction = broadcast_number(0.0)
        output_direction = broadcast_number(0.0)
        for lane in range(LANE_COUNT):
            preactivation = load_row(hidden_rows, lane)
            unit_errors = select_lanes(find_active_units(preactivation), optimizer.errors[lane], 0.0)
            output_direction += unit_errors * preactivation
            bias_direction += unit_errors * output_weights
            store_row(hidden_rows, lane, unit_errors * output_weights)

        correction = np.sqrt(1 - _SECOND_MOMENT_DECAY ** (sizes.update_count + update + 1.0))
        hidden_rate = correction * sizes.hidden_rate
        _update_row(weights, optimizer, BIAS_ROW, bias_direction, hidden_rate)
        _update_row(
            weights, optimizer, OUTPUT_ROW, output_direction, correction * sizes.output_rate * sizes.target_scale
        )
        for feature in range(len(features)):
            lanes = find_nonzero_lanes(load_row(features, feature))
            if lanes:
                direction = broadcast_number(0.0)
                while lanes:
                    lane = find_lowest_bit(lanes)
                    direction += load_row(hidden_rows, lane) * features[feature, lane]
                    lanes &= lanes - FIRST_LANE
                _update_row(weights, optimizer, FIRST_FEATURE_ROW + feature, direction, hidden_rate)
