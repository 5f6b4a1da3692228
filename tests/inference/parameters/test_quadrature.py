"""Gauss rules for the priors, against closed-form moments and adaptive integration."""

import numpy as np
import pytest
from pytest import approx
from scipy.integrate import quad
from scipy.special import gammaln, logsumexp

from stratagem.agent.inference.parameters.quadrature import build_quadrature, count_quadrature_nodes
from stratagem.agent.model.beta_quadrature import compute_gauss_rule, compute_log_normalizer, tabulate_beta
from stratagem.agent.model.distributions import Dirichlet, DiscreteMixture

TRUNCATED_BETAS = pytest.mark.parametrize(
    ("alpha", "beta", "low", "high"), [(1, 1, 0.6, 1), (1, 1, 0, 1e-6), (0.1, 5, 0, 0.3), (40, 2, 0.1, 0.2)]
)
DISTRIBUTIONS = {
    0: Dirichlet((0.2, 3.0, 0.05)),
    3: DiscreteMixture(np.array([[0.1, 0.9], [0.5, 0.5]]), np.log([3.0, 1.0])),
    5: Dirichlet((0.1, 9.0)),
}
DEGREES = {0: 5, 3: 2, 5: 1}
NODE_COUNT = 3 * 3 * 2  # Three nodes for each of two dimensions, two support points, and only the mean of the last.


def compute_dirichlet_log_moment(counts, powers):
    log_numerator = (gammaln(np.add(counts, powers)) - gammaln(counts)).sum()
    return log_numerator + gammaln(sum(counts)) - gammaln(sum(counts) + sum(powers))


def integrate_scaled_power(power, alpha, beta, low, high):
    """Return the integral of (p / high) ** power under a Beta density that is scaled to avoid underflow."""
    integral, _ = quad(lambda p: (p / high) ** (alpha + power - 1) * (1 - p) ** (beta - 1), low, high, epsabs=0)
    return integral


@pytest.mark.parametrize("seed", range(40))
def test_gauss_rule_gives_beta_moments(seed):
    rng = np.random.default_rng(seed)
    counts = (10 ** rng.uniform(-3, 5, 2)).tolist()
    node_count = int(rng.choice([1, 2, 3, 10, 60, 256]))
    degree = 2 * node_count - 1
    success_count = int(rng.integers(degree + 1))
    powers = [success_count, degree - success_count]

    nodes, log_weights = compute_gauss_rule(*counts, 0.0, 1.0, node_count)

    log_moment = logsumexp(log_weights + powers @ np.log(nodes))
    assert log_moment == approx(compute_dirichlet_log_moment(counts, powers), abs=1e-7)


@TRUNCATED_BETAS
@pytest.mark.parametrize("node_count", [2, 9, 32])
def test_gauss_rule_gives_truncated_beta_moments(alpha, beta, low, high, node_count):
    degree = 2 * node_count - 1
    expected = integrate_scaled_power(degree, alpha, beta, low, high) / integrate_scaled_power(
        0, alpha, beta, low, high
    )

    nodes, log_weights = compute_gauss_rule(alpha, beta, low, high, node_count)

    assert np.exp(log_weights) @ (nodes[0] / high) ** degree == approx(expected, 1e-7)


@TRUNCATED_BETAS
def test_table_gives_truncated_beta_mean(alpha, beta, low, high):
    scaled_mean = integrate_scaled_power(1, alpha, beta, low, high) / integrate_scaled_power(0, alpha, beta, low, high)

    assert tabulate_beta(alpha, beta, low, high).mean == approx(high * scaled_mean, 1e-8)


@TRUNCATED_BETAS
def test_normalizer_matches_adaptive_integration(alpha, beta, low, high):
    expected = np.log(integrate_scaled_power(0, alpha, beta, low, high)) + (alpha - 1) * np.log(high)

    assert compute_log_normalizer(alpha, beta, low, high) == approx(expected, abs=1e-7)


def test_tensor_product_gives_joint_moments():
    powers = np.array([2, 1, 2, 2, 0, 1, 0])
    dirichlet_moment = np.exp(compute_dirichlet_log_moment(DISTRIBUTIONS[0].counts, powers[:3]))
    expected = dirichlet_moment * (0.75 * 0.01 + 0.25 * 0.25) * 0.1 / 9.1

    nodes = build_quadrature(DISTRIBUTIONS, DEGREES, NODE_COUNT)

    assert np.exp(nodes.log_weights + powers @ np.log(nodes.probabilities)).sum() == approx(expected, 1e-10)


def test_node_count_is_product_over_dimensions():
    assert count_quadrature_nodes(DISTRIBUTIONS, DEGREES) == NODE_COUNT


def test_no_rule_is_built_above_node_limit():
    assert build_quadrature(DISTRIBUTIONS, DEGREES, NODE_COUNT - 1) is None
