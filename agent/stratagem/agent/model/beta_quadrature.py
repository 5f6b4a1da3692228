"""Numerical integration over a Beta distribution, optionally truncated to an interval.

`tabulate_beta` gives the moments by Simpson's rule, and the distribution function by the midpoint rule.
`compute_gauss_rule` gives Gaussian quadrature rules by the algorithm of Golub and Welsch (1969): the nodes are the
eigenvalues of the *Jacobi matrix*, the tridiagonal matrix of the orthonormal polynomials' three-term recurrence.

In every function, `alpha` and `beta` are the positive shape parameters, and [`low`, `high`] is the support within
[0, 1].
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from math import lgamma
from typing import NamedTuple

import numpy as np

from stratagem.agent.runtime.arrays import Floats

MAX_NODE_COUNT = 256  # Quadrature nodes in one Gauss rule.
MAX_TRUNCATED_NODE_COUNT = 32  # Higher degrees are not resolved by the grid of `_discretize_density`.

_SIMPSON_PANEL_COUNT = 1024
_LEGENDRE_PANEL_COUNT = 256
_LEGENDRE_ORDER = 8
_NEGLIGIBLE_LOG_DENSITY = 45.0  # Nats below the mode.
_LOG_ODDS_MARGIN = 60  # Added to the range of an unbounded side.
_CACHE_SIZE = 2048
_MIN_PROBABILITY = 1e-300
_MAX_PROBABILITY = 1 - 1e-16


@dataclass(frozen=True)
class BetaTable:
    """A tabulated Beta distribution.

    Attributes:
        cumulative: [point] the distribution function at `values`.
        values: [point] ascending probabilities that span the support.
        mean: The mean.
        std: The standard deviation.
        log_normalizer: The logarithm of the integral of p^(alpha-1) (1-p)^(beta-1) over the support.
    """

    cumulative: Floats
    values: Floats
    mean: float
    std: float
    log_normalizer: float


class GaussRule(NamedTuple):
    """A Gaussian quadrature rule. With n nodes, it integrates every polynomial of degree below 2n exactly.

    Attributes:
        nodes: [label, node] the abscissas p, then 1 - p.
        log_weights: [node] the logarithms of weights that sum to 1.
    """

    nodes: Floats
    log_weights: Floats


class _DensitySamples(NamedTuple):
    """An unnormalized density at some positions in [0, 1].

    Attributes:
        probabilities: [position] the point of the support that the position maps to.
        density: [position] the density per unit of position, divided by a common scale.
        log_scale: The logarithm of that scale.
    """

    probabilities: Floats
    density: Floats
    log_scale: float


def _evaluate_density(alpha: float, beta: float, low: float, high: float, positions: Floats) -> _DensitySamples:
    """Map `positions` in [0, 1] onto the support, and evaluate the density per unit of position.

    The map is a sinh transform of the log odds, in which the density is smooth and log-concave for all counts.
    The incomplete beta function would underflow where the counts put the mode far outside [low, high].
    """
    bounds = np.clip([low, high], _MIN_PROBABILITY, _MAX_PROBABILITY)
    min_log_odds, max_log_odds = np.log(bounds) - np.log1p(-bounds)
    if low == 0:
        min_log_odds = -_NEGLIGIBLE_LOG_DENSITY / alpha - _LOG_ODDS_MARGIN
    if high == 1:
        max_log_odds = _NEGLIGIBLE_LOG_DENSITY / beta + _LOG_ODDS_MARGIN
    mode = min(max(np.log(alpha / beta), min_log_odds), max_log_odds)
    p_at_mode = np.exp(-np.logaddexp(0, -mode))
    total = alpha + beta
    # The derivatives of the log density set the peak's width. The slope is nonzero only for a mode at a bound.
    curvature = total * p_at_mode * (1 - p_at_mode)
    slope = alpha - total * p_at_mode
    width = 1 / max(np.sqrt(curvature), abs(slope), 1.0)
    # In the log odds, the left tail decays at the rate alpha and the right tail at the rate beta.
    left_extent = _NEGLIGIBLE_LOG_DENSITY * (width + 1 / alpha)
    right_extent = _NEGLIGIBLE_LOG_DENSITY * (width + 1 / beta)
    start = np.arcsinh(max(min_log_odds - mode, -left_extent) / width)
    stop = np.arcsinh(min(max_log_odds - mode, right_extent) / width)

    transformed = start + (stop - start) * positions
    log_odds = mode + width * np.sinh(transformed)
    log_p = -np.logaddexp(0, -log_odds)
    log_density = total * log_p - beta * log_odds
    peak = log_density.max()
    density = np.exp(log_density - peak) * np.cosh(transformed)  # The last factor is the derivative of sinh.
    return _DensitySamples(np.exp(log_p).clip(*bounds), density, float(peak + np.log(width * (stop - start))))


@cache
def _get_simpson_grid() -> tuple[Floats, Floats]:
    """Return the edges and midpoints of the panels of [0, 1], and their weights under Simpson's rule."""
    weights = np.tile([2.0, 4.0], _SIMPSON_PANEL_COUNT + 1)[:-1]
    weights[[0, -1]] = 1
    return np.linspace(0, 1, len(weights)), weights / weights.sum()


@lru_cache(maxsize=_CACHE_SIZE)
def tabulate_beta(alpha: float, beta: float, low: float, high: float) -> BetaTable:
    """Tabulate Beta(alpha, beta) truncated to [low, high]."""
    positions, weights = _get_simpson_grid()
    p, density, log_scale = _evaluate_density(alpha, beta, low, high, positions)
    mass = density * weights
    total = mass.sum()
    mean = float(mass @ p / total)
    std = float(np.sqrt(mass @ (p - mean) ** 2 / total))
    # Even positions are the panels' edges, and odd ones their midpoints.
    cumulative = np.concatenate(([0.0], density[1::2].cumsum()))
    return BetaTable(cumulative / cumulative[-1], p[::2].copy(), mean, std, log_scale + float(np.log(total)))


def compute_log_normalizer(alpha: float, beta: float, low: float, high: float) -> float:
    """Return the logarithm of the integral of p^(alpha-1) (1-p)^(beta-1) over [low, high]."""
    if (low, high) == (0, 1):
        return lgamma(alpha) + lgamma(beta) - lgamma(alpha + beta)
    return tabulate_beta(alpha, beta, low, high).log_normalizer


@lru_cache(maxsize=_CACHE_SIZE)
def compute_gauss_rule(alpha: float, beta: float, low: float, high: float, node_count: int) -> GaussRule:
    """Return the Gauss rule with `node_count` nodes for Beta(alpha, beta) truncated to [low, high]."""
    if (low, high) != (0, 1):
        diagonal, off_diagonal = _run_lanczos(*_discretize_density(alpha, beta, low, high), node_count)
    elif alpha <= beta:
        diagonal, off_diagonal = _compute_jacobi_recurrence(alpha, beta, node_count)
    else:  # Solve for the smaller of p and 1 - p, which keeps its relative precision.
        mirrored = compute_gauss_rule(beta, alpha, low, high, node_count)
        return GaussRule(mirrored.nodes[::-1], mirrored.log_weights)
    nodes = np.linalg.eigvalsh(np.diag(diagonal) + np.diag(off_diagonal, -1))
    log_weights = _compute_log_christoffel_numbers(diagonal, off_diagonal, nodes)
    nodes = nodes.clip(_MIN_PROBABILITY, _MAX_PROBABILITY)
    return GaussRule(np.array([nodes, 1 - nodes]), log_weights)


def _compute_jacobi_recurrence(alpha: float, beta: float, node_count: int) -> tuple[Floats, Floats]:
    """Return the diagonal and off-diagonal of the Jacobi matrix, from the canonical moments of Beta(alpha, beta)."""
    index = np.arange(2 * node_count - 1)
    canonical_moments = np.where(index % 2, (index + 1) // 2, alpha + index // 2) / (alpha + beta + index)
    chain_sequence = canonical_moments * np.append(1, 1 - canonical_moments[:-1])
    diagonal = chain_sequence[::2] + np.append(0, chain_sequence[1::2])
    off_diagonal = np.sqrt(chain_sequence[:-1:2] * chain_sequence[1::2])
    return diagonal, off_diagonal


@cache
def _get_legendre_grid() -> tuple[Floats, Floats]:
    """Return the positions and weights of a composite Gauss-Legendre rule on [0, 1].

    The panels shrink towards the ends, where a polynomial of high degree varies fastest.
    """
    offsets, weights = np.polynomial.legendre.leggauss(_LEGENDRE_ORDER)
    edges = (1 - np.cos(np.linspace(0, np.pi, _LEGENDRE_PANEL_COUNT + 1))) / 2
    widths = np.diff(edges)[:, None]
    return (edges[:-1, None] + widths * (offsets + 1) / 2).ravel(), (widths * weights).ravel()


def _discretize_density(alpha: float, beta: float, low: float, high: float) -> tuple[Floats, Floats]:
    """Return points and normalized masses that approximate the truncated distribution."""
    positions, weights = _get_legendre_grid()
    p, density, _ = _evaluate_density(alpha, beta, low, high, positions)
    mass = density * weights
    return p, mass / mass.sum()


def _run_lanczos(points: Floats, mass: Floats, node_count: int) -> tuple[Floats, Floats]:
    """Return the diagonal and off-diagonal of the Jacobi matrix of a discrete distribution, by Lanczos iteration."""
    diagonal = np.empty(node_count)
    norms = np.zeros(node_count + 1)
    previous = np.zeros(len(points))
    current = np.sqrt(mass)
    for degree in range(node_count):
        diagonal[degree] = current**2 @ points
        residual = (points - diagonal[degree]) * current - norms[degree] * previous
        norms[degree + 1] = max(np.sqrt(residual @ residual), _MIN_PROBABILITY)
        previous = current
        current = residual / norms[degree + 1]
    return diagonal, norms[1:-1]


def _compute_log_christoffel_numbers(diagonal: Floats, off_diagonal: Floats, nodes: Floats) -> Floats:
    """Return the log weights as -log(sum of squared orthonormal polynomials).

    Eigenvectors would give a tiny weight no relative precision, and evidence can move the posterior onto its node.
    """
    log_weights = np.zeros(len(nodes))
    previous = np.zeros(len(nodes))
    current = np.ones(len(nodes))
    for degree, norm in enumerate(off_diagonal):
        following = ((nodes - diagonal[degree]) * current - off_diagonal[degree - 1] * previous) / norm
        scale = np.hypot(1, following)  # The squares so far sum to 1 after each division by it.
        log_weights -= 2 * np.log(scale)
        previous = current / scale
        current = following / scale
    return log_weights
