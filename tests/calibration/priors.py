"""Skewed priors of one probability, and their exact moments."""

import math

from scipy.special import betainc, betaincc, betaln

from tests.calibration.generation import sample_log_uniform


def sample_skewed_prior(rng):
    """Return a prior, in mission syntax, with most of its mass near 0."""
    kind = rng.choice(["beta", "beta", "beta", "within", "uniform", "experts"])
    if kind == "experts":
        return sample_skewed_experts(rng)
    if kind == "uniform":
        return {"uniform": [0, sample_log_uniform(rng, 0.001, 0.9)]}
    prior = {"beta": [sample_log_uniform(rng, 0.02, 2), sample_log_uniform(rng, 0.5, 50)]}
    if kind == "within":
        prior["within"] = [rng.choice([0, 1e-4, 0.02]), rng.choice([0.1, 0.5, 0.9])]
    return prior


def sample_skewed_experts(rng):
    return {
        "experts": [sample_log_uniform(rng, 1e-5, 0.05), sample_log_uniform(rng, 0.2, 0.95)],
        "weights": [1, sample_log_uniform(rng, 1e-7, 0.3)],
    }


def list_expert_weights(prior):
    weights = prior.get("weights", [1] * len(prior["experts"]))
    return [weight / sum(weights) for weight in weights]


def get_beta_form(prior):
    """Return `alpha, beta, low, high` of a continuous prior as a truncated Beta distribution."""
    if "uniform" in prior:
        return 1, 1, *prior["uniform"]
    return *prior["beta"], *prior.get("within", [0, 1])


def compute_beta_mass(alpha, beta, low, high):
    """Return the probability of [low, high] under Beta(alpha, beta), from the tail that avoids cancellation."""
    if betainc(alpha, beta, low) > 0.5:
        return betaincc(alpha, beta, low) - betaincc(alpha, beta, high)
    return betainc(alpha, beta, high) - betainc(alpha, beta, low)


def compute_moment(prior, true_count, false_count):
    """Return E[p**true_count * (1 - p)**false_count] for p distributed as `prior`."""
    if "experts" in prior:
        pairs = zip(prior["experts"], list_expert_weights(prior), strict=True)
        return sum(weight * p**true_count * (1 - p) ** false_count for p, weight in pairs)
    alpha, beta, low, high = get_beta_form(prior)
    untruncated_moment = math.exp(betaln(alpha + true_count, beta + false_count) - betaln(alpha, beta))
    posterior_mass = compute_beta_mass(alpha + true_count, beta + false_count, low, high)
    return float(untruncated_moment * posterior_mass / compute_beta_mass(alpha, beta, low, high))
