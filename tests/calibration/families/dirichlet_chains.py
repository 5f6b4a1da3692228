"""Degradation chains whose transition rows have skewed Dirichlet priors.

The oracle sums the Dirichlet-multinomial probability of every state path.
"""

import random
from itertools import product

import numpy as np
from scipy.special import gammaln

from tests.calibration.generation import (
    COST_RATIOS,
    build_idle_plan,
    label_states,
    list_steps,
    sample_bound,
    sample_log_uniform,
    sample_loss_weight,
)
from tests.calibration.plan_checks import PlanCase, PlanOracle, TrueValue
from tests.support.enumeration_oracle import compute_plan_cost, iterate_feasible_plans


def compute_path_probabilities(concentrations, paths, is_serviced):
    """Return the prior predictive probability of each path from state 0.

    Args:
        concentrations: [row, state]. The last row applies in a step with service, row i after state i otherwise.
        paths: [path, step] state indices.
        is_serviced: One Boolean for each step.
    """
    previous_states = np.pad(paths[:, :-1], [(0, 0), (1, 0)])
    rows = np.where(is_serviced, len(concentrations) - 1, previous_states)
    counts = np.zeros((len(paths), *concentrations.shape))
    np.add.at(counts, (np.arange(len(paths))[:, None], rows, paths), 1)
    row_totals = concentrations.sum(axis=1)
    log_numerators = (gammaln(concentrations + counts) - gammaln(concentrations)).sum(axis=(1, 2))
    log_denominators = (gammaln(row_totals + counts.sum(axis=2)) - gammaln(row_totals)).sum(axis=1)
    return np.exp(log_numerators - log_denominators)


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    states = rng.choice([["new", "worn", "failed"], ["new", "worn", "cracked", "failed"]])
    horizon = rng.randint(2, 3 if is_small else 5)
    concentrations = np.array([[sample_log_uniform(rng, 0.02, 1) for _ in states] for _ in range(len(states) + 1)])
    for row in concentrations:
        row[rng.choice([0, 0, 1])] = sample_log_uniform(rng, 2, 200)
    conditions = [{"prev.condition": state} for state in states] + [{"service": "true"}]
    rules = [
        {"if": condition, "p": {"dirichlet": label_states(states, row)}}
        for condition, row in zip(conditions, concentrations, strict=True)
    ]
    mission = {"horizon": horizon, "effects": {"condition": {"states": states, "rules": rules[::-1]}}}
    paths = np.array(list(product(range(len(states)), repeat=horizon)))
    if rng.random() < 0.3:
        observed_state = rng.randrange(len(states) - 1)
        mission["observed"] = {"condition": states[observed_state]}
        paths = paths[paths[:, 0] == observed_state]
    loss_steps = list_steps(horizon)[rng.randint(1, horizon - 1) :]
    is_failed = paths == len(states) - 1
    has_loss = is_failed[:, loss_steps[0] - 1 :].all(axis=1)
    reward = rng.choice([0.1, 1])

    def compute_expectations(steps):
        """Return the probability of the loss, and the expected number of steps in the first state."""
        probabilities = compute_path_probabilities(concentrations, paths, ["service" in step for step in steps])
        probabilities /= probabilities.sum()
        return float(probabilities @ has_loss), float(probabilities @ (paths == 0).sum(axis=1))

    idle_plan = build_idle_plan(horizon)
    idle_probability, _ = compute_expectations(idle_plan)
    weight = sample_loss_weight(rng, idle_probability)

    def compute_value(steps):
        probability, new_step_count = compute_expectations(steps)
        mean = weight * probability + reward * new_step_count - compute_plan_cost(mission, steps)
        return TrueValue(mean, (probability,) if "constraints" in mission else ())

    predicate = {"node": "condition", "is": "failed", "during": loss_steps}
    mission["objective"] = "sum"
    mission["cost_weight"] = 1
    mission["goals"] = [
        predicate | {"weight": weight},
        {"node": "condition", "is": "new", "at": list_steps(horizon), "weight": reward},
    ]
    mission["actions"] = {"service": {"at": list_steps(horizon)[1:], "max_times": 2}}
    candidates = list(iterate_feasible_plans(mission))
    best_single_mean = max(compute_value(steps).mean for steps in candidates if sum(map(len, steps)) == 1)
    benefit = abs(best_single_mean - compute_value(idle_plan).mean)
    mission["actions"]["service"]["cost"] = benefit * rng.choice(COST_RATIOS)
    bound = sample_bound(rng, idle_probability)
    if rng.random() < 0.5 and 2 * min(compute_expectations(steps)[0] for steps in candidates) < bound:
        mission["constraints"] = [predicate | {"max": bound}]
    oracle = PlanOracle(mission, compute_value, candidates)
    return PlanCase(oracle, {"evaluations": 200, "seed": seed}, rng.choice(candidates))
