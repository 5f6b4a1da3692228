"""Statistics of weighted samples: moments, quantiles, effective sample size and resampling.

Weights are passed as logs where they are not normalized, because likelihoods underflow.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats, Ints
from stratagem.agent.runtime.jit import allocating_kernel

_QUANTILE_TOLERANCE = 1e-12  # For the rounding error of a cumulative weight.
_MAX_SQUARED_WEIGHT_SUM = 1 - 1e-9  # Above this, one sample has all the weight, and no variance can be estimated.


class OutputSummary(NamedTuple):
    """The distribution of a query's outputs over the parameter samples, for each plan.

    Attributes:
        mean: [plan, output] the posterior predictive mean.
        std: [plan, output] the standard deviation due to the parameters, without the noise of sampled scenarios.
        stderr: [plan, output] the standard error of `mean`.
        is_possible: [plan] whether the evidence has a positive probability.
        values: [plan, output, sample] the outputs under each parameter sample. Replicates that enumerate the same
            parameter values are merged.
        weights: [plan, sample] normalized weights for `values`.
        raw_std: [plan, output] the standard deviation of `values`. It is the same array as `std` if they have no noise.
        unmerged_values: `values` with the samples of every replicate.
        unmerged_log_weights: [plan, sample] the log weights of `unmerged_values`.
    """

    mean: Floats
    std: Floats
    stderr: Floats
    is_possible: Bools
    values: Floats
    weights: Floats
    raw_std: Floats
    unmerged_values: Floats
    unmerged_log_weights: Floats

    def compute_distribution(self, output: int) -> tuple[Floats, Floats]:
        """Return one output's values [plan, sample] in ascending order, and their weights.

        Noisy values are shrunk toward their mean, so that their standard deviation is `std`.
        """
        values = self.values[:, output]
        if self.raw_std is not self.std:
            mean = self.mean[:, output, None]
            raw_std = self.raw_std[:, output, None]
            shrinkage = self.std[:, output, None] / np.where(raw_std > 0, raw_std, 1)
            values = mean + (values - mean) * shrinkage
        plans = np.arange(len(values))[:, None]
        order = values.argsort(axis=1)
        return values[plans, order], self.weights[plans, order]


class PooledMoments(NamedTuple):
    """Weighted moments of *segments*: equally long runs of consecutive samples. Without weight, they are 0.

    Depending on the caller, a segment is all samples, one replicate, or the half words of one parameter sample.

    Attributes:
        mean: [plan, output, segment]
        variance: [plan, output, segment] the variance among the segment's samples.
        mean_variance: [plan, output, segment] an estimate of the variance of `mean`, if the samples are independent.
        log_weight: [plan, segment] the log of the segment's total weight.
        weights: [plan, sample] weights that sum to 1 in each segment.
    """

    mean: Floats
    variance: Floats
    mean_variance: Floats
    log_weight: Floats
    weights: Floats


@allocating_kernel
def pool_moments(values: Floats, log_weights: Floats, segment_count: int) -> PooledMoments:  # noqa: C901
    """Compute the weighted moments of each of `segment_count` segments (a segmented reduction).

    Args:
        values: [plan, output, sample] a contiguous array.
        log_weights: [plan, sample] a contiguous array.
        segment_count: A divisor of the number of samples.
    """
    plan_count, output_count, sample_count = values.shape
    segment_size = sample_count // segment_count
    shape = plan_count, output_count, segment_count
    pooled = PooledMoments(
        mean=np.zeros(shape),
        variance=np.zeros(shape),
        mean_variance=np.zeros(shape),
        log_weight=np.zeros((plan_count, segment_count)),
        weights=np.zeros(log_weights.shape),
    )
    for plan in range(plan_count):
        for segment in range(segment_count):
            start = segment * segment_size
            logs = log_weights[plan, start : start + segment_size]
            weights = pooled.weights[plan, start : start + segment_size]
            max_log = -np.inf
            for sample in range(segment_size):
                max_log = max(max_log, logs[sample])
            if max_log == -np.inf:
                pooled.log_weight[plan, segment] = -np.inf
                continue
            total = 0.0
            for sample in range(segment_size):
                weights[sample] = 1.0 if logs[sample] == max_log else np.exp(logs[sample] - max_log)
                total += weights[sample]
            pooled.log_weight[plan, segment] = max_log + np.log(total)
            squared_weight_sum = 0.0
            for sample in range(segment_size):
                weights[sample] /= total
                squared_weight_sum += weights[sample] ** 2

            for output in range(output_count):
                row = values[plan, output, start : start + segment_size]
                # Shifted by the first value, so that equal values give exactly that mean and a variance of 0.
                mean = 0.0
                for sample in range(segment_size):
                    mean += weights[sample] * (row[sample] - row[0])
                mean += row[0]
                variance = 0.0
                biased_mean_variance = 0.0
                for sample in range(segment_size):
                    term = weights[sample] * (row[sample] - mean) ** 2
                    variance += term
                    biased_mean_variance += weights[sample] * term
                pooled.mean[plan, output, segment] = mean
                pooled.variance[plan, output, segment] = variance
                if squared_weight_sum < _MAX_SQUARED_WEIGHT_SUM:
                    pooled.mean_variance[plan, output, segment] = biased_mean_variance / (1 - squared_weight_sum)
    return pooled


def compute_relative_weights(log_weights: Floats) -> Floats:
    """Return the weights divided by the greatest, or all 1 if every weight is 0."""
    max_log_weight = log_weights.max()
    return np.exp(log_weights - max_log_weight) if max_log_weight > -np.inf else np.ones(len(log_weights))


def compute_ess_ratio(log_weights: Floats) -> float:
    """Return Kish's effective sample size divided by `len(log_weights)`, or 0 if all weights are 0."""
    if log_weights.max() == -np.inf:
        return 0.0
    weights = compute_relative_weights(log_weights)
    return float(weights.sum() ** 2 / (weights @ weights) / len(weights))


def compute_quantiles(sorted_values: Floats, weights: Floats, levels: Sequence[float]) -> list[float]:
    """Return, for each of `levels`, the first of `sorted_values` at which the normalized `weights` accumulate to it."""
    indices = weights.cumsum()[:-1].searchsorted([level - _QUANTILE_TOLERANCE for level in levels])
    return list(sorted_values[indices].tolist())


def compute_cvar_stderr(sorted_values: Floats, weights: Floats, alpha: float) -> float:
    """Return the standard error of the CVaR at level `alpha` of independent samples, by its influence function."""
    (value_at_risk,) = compute_quantiles(sorted_values, weights, [alpha])
    shortfalls = np.maximum(value_at_risk - sorted_values, 0) / alpha
    return float(np.sqrt(weights**2 @ (shortfalls - weights @ shortfalls) ** 2))


def resample_systematically(log_weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return `count` indices by systematic resampling, in random order."""
    weights = compute_relative_weights(log_weights)
    positions = (np.arange(count) + rng.random()) * weights.sum() / count
    return rng.permutation(weights.cumsum()[:-1].searchsorted(positions, "right"))
