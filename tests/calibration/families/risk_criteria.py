"""Serial stages with a choice of method in each, ranked by `snr` or `cvar`.

A plan's value is a product of powers of independent parameters, so its moments factorize. CVaR is exact for
`experts` priors by enumeration, and for one continuous parameter by a partial moment.
"""

import math
import random
from itertools import product

from scipy.special import betainc, betaincinv

from tests.calibration.generation import list_steps, sample_log_uniform
from tests.calibration.plan_checks import PlanCase, PlanOracle, TrueValue
from tests.calibration.priors import compute_moment, get_beta_form, list_expert_weights, sample_skewed_prior
from tests.support.enumeration_oracle import compute_discrete_cvar, iterate_feasible_plans

MAX_ENUMERATED_COMBINATIONS = 256  # The manual's limit for listing all combinations of `experts`.


def compute_snr(priors, exponent):
    mean = math.prod(compute_moment(prior, 0, exponent) for prior in priors)
    second_moment = math.prod(compute_moment(prior, 0, 2 * exponent) for prior in priors)
    relative_variance = second_moment / mean**2 - 1
    return 20 * math.log10(mean) - 10 * math.log10(1 + 3 * relative_variance)


def compute_cvar(priors, exponent, alpha):
    """Return the mean of the lowest fraction `alpha` of the product of (1 - p)**exponent over `priors`."""
    if "experts" in priors[0]:
        values = product(*([(1 - p) ** exponent for p in prior["experts"]] for prior in priors))
        weights = product(*map(list_expert_weights, priors))
        return compute_discrete_cvar(list(zip(map(math.prod, values), map(math.prod, weights), strict=True)), alpha)
    (prior,) = priors
    *shape, low, high = get_beta_form(prior)
    quantile = betaincinv(*shape, alpha * betainc(*shape, low) + (1 - alpha) * betainc(*shape, high))
    return compute_moment({"beta": shape, "within": [quantile, high]}, 0, exponent)


def sample_failure_prior(rng, is_discrete):
    if is_discrete:
        return {
            "experts": [sample_log_uniform(rng, 0.01, 0.2), sample_log_uniform(rng, 0.3, 0.95)],
            "weights": [1, sample_log_uniform(rng, 1e-4, 0.5)],
        }
    while "experts" in (prior := sample_skewed_prior(rng)):
        pass
    return prior


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    criterion = rng.choice(["snr", {"cvar": rng.choice([0.01, 0.05, 0.2])}])
    is_discrete = rng.random() < 0.4
    stage_count = rng.randint(1, 2 if is_small else 5)
    if criterion != "snr" and not is_discrete:
        stage_count = 1
    horizon = rng.randint(1, 2 if is_small else 6)
    mission = {"horizon": horizon, "actions": {}, "effects": {}, "goals": [], "criterion": criterion}
    stage_priors = []
    for stage in range(stage_count):
        default_prior = sample_failure_prior(rng, is_discrete)
        alternative_prior = sample_failure_prior(rng, is_discrete)
        if "beta" in default_prior and rng.random() < 0.5:
            # A near-tie: almost the same mean with a different variance.
            alpha, beta = default_prior["beta"]
            scale = rng.choice([0.5, 1.2, 4])
            alternative_prior = default_prior | {"beta": [alpha * scale * rng.uniform(0.95, 1.05), beta * scale]}
        stage_priors.append((default_prior, alternative_prior))
        mission["actions"][f"switch_{stage}"] = {"schedules": {"always": {"at": list_steps(horizon), "cost": 1}}}
        rules = [{"if": {f"switch_{stage}": "true"}, "p": alternative_prior}, {"p": default_prior}]
        mission["effects"][f"fails_{stage}"] = {"rules": rules}
        mission["goals"].append({"node": f"fails_{stage}", "is": "false", "at": list_steps(horizon)})
    mission["budget"] = rng.randint(1, stage_count)

    def compute_value(steps):
        priors = [
            alternative_prior if f"switch_{stage}" in steps[0] else default_prior
            for stage, (default_prior, alternative_prior) in enumerate(stage_priors)
        ]
        mean = math.prod(compute_moment(prior, 0, horizon) for prior in priors)
        if criterion == "snr":
            return TrueValue(mean, risk_score=compute_snr(priors, horizon))
        return TrueValue(mean, risk_score=compute_cvar(priors, horizon, criterion["cvar"]))

    oracle = PlanOracle(mission, compute_value, list(iterate_feasible_plans(mission)))
    is_enumerable = is_discrete and 4**stage_count <= MAX_ENUMERATED_COMBINATIONS
    settings = {"evaluations": 200, "seed": seed}
    return PlanCase(oracle, settings, rng.choice(oracle.candidates), is_enumerable=is_enumerable)
