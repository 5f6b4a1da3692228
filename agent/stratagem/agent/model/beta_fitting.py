"""Moment matching for a truncated Beta distribution, by a damped Newton's method with midpoint quadrature."""

import numpy as np

from stratagem.agent.runtime.arrays import Floats

_GRID_SIZE = 128
_GRID = (np.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE  # Midpoints in [0, 1].
_GRID_RADIUS_STDS = 12  # Around the target mean.
_MAX_ITERATIONS = 8
_RESIDUAL_TOLERANCE = 1e-4  # For the standardized moments.
_MIN_DAMPED_COUNT = 0.1  # A damped step does not lower a pseudo-count below this.


def fit_truncated_beta(mean: float, std: float, low: float, high: float, initial_counts: Floats) -> tuple[float, float]:
    """Return the (alpha, beta) for which Beta(alpha, beta) truncated to [low, high] has `mean` and `std`.

    If no positive pseudo-counts give that standard deviation, the result matches only the mean.

    Args:
        mean: The target mean.
        std: The target standard deviation.
        low: The lower bound of the support.
        high: Its upper bound.
        initial_counts: The (alpha, beta) to start from.
    """
    grid_start = max(low, mean - _GRID_RADIUS_STDS * std)
    grid_end = min(high, mean + _GRID_RADIUS_STDS * std)
    points = grid_start + (grid_end - grid_start) * _GRID
    sufficient_statistics = np.log([points, 1 - points])
    z_scores = (points - mean) / std
    moment_conditions = np.array([z_scores, z_scores**2 - 1])  # Both have expectation 0 at the solution.

    counts = initial_counts
    for _ in range(_MAX_ITERATIONS):
        log_density = (counts - 1) @ sufficient_statistics
        density = np.exp(log_density - log_density.max())
        density /= density.sum()
        residuals = moment_conditions @ density
        if abs(residuals).max() < _RESIDUAL_TOLERANCE:
            break
        # In an exponential family, the derivative of an expectation is a covariance with the sufficient statistics.
        jacobian = ((moment_conditions - residuals[:, None]) * density) @ sufficient_statistics.T
        step = _compute_newton_step(counts, residuals, jacobian)
        counts = np.maximum(counts + step, counts / 2)  # At most halving keeps the counts positive.
    return counts.item(0), counts.item(1)


def _compute_newton_step(counts: Floats, residuals: Floats, jacobian: Floats) -> Floats:
    """Return the change of `counts`. If it would more than halve one, damp that and match the mean with the other."""
    # Solve jacobian @ step = -residuals by Cramer's rule. A divisor of 0 is replaced by 1.
    (a, b), (c, d) = jacobian.tolist()
    determinant = (a * d - b * c) or 1.0
    step: Floats = np.array([b * residuals[1] - d * residuals[0], c * residuals[0] - a * residuals[1]]) / determinant
    if (counts + step < counts / 2).any():
        damped = int((step / counts).argmin())
        other = 1 - damped
        step[damped] = max(-counts[damped] / 2, min(_MIN_DAMPED_COUNT - counts[damped], 0))
        step[other] = (-residuals[0] - jacobian[0, damped] * step[damped]) / (jacobian[0, other] or 1.0)
    return step
