"""A rare disaster beside or downstream of a network that is too wide for exact inference.

Each unit's probability is linear in its parents' states, so the marginals follow a linear recurrence although the
joint distribution does not factorize. There are too many plans to enumerate; guarding at every step is feasible.
"""

import math
import random
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy.stats import binom

from tests.calibration.generation import (
    MIN_BOUND,
    list_steps,
    sample_distribution,
    sample_log_uniform,
    sample_loss_weight,
)
from tests.calibration.plan_checks import PlanCase, PlanOracle, TrueValue
from tests.calibration.priors import compute_moment
from tests.support.enumeration_oracle import compute_plan_cost

BASE_UP_PROBABILITY = 0.05
REPAIRED_UP_PROBABILITY = 0.95


@dataclass(frozen=True)
class LinearNetwork:
    """Units that start up, with P(up) = BASE_UP_PROBABILITY + coupling @ previous states unless they are repaired."""

    coupling: np.ndarray  # [unit, parent unit]

    def build_effects(self):
        effects = {}
        for unit, row in enumerate(self.coupling):
            parents = np.flatnonzero(row)
            table = [
                BASE_UP_PROBABILITY + float(row[parents] @ states) for states in product([0, 1], repeat=len(parents))
            ]
            effects[f"up_{unit}"] = {
                "initial": "true",
                "parents": [f"fix_{unit}", *(f"prev.up_{parent}" for parent in parents)],
                "table": table + [REPAIRED_UP_PROBABILITY] * len(table),
            }
        return effects

    def compute_marginals(self, steps):
        """Return P(up), with shape [step, unit]."""
        marginals = [np.ones(len(self.coupling))]
        for step in steps:
            is_repaired = [f"fix_{unit}" in step for unit in range(len(self.coupling))]
            unrepaired = BASE_UP_PROBABILITY + self.coupling @ marginals[-1]
            marginals.append(np.where(is_repaired, REPAIRED_UP_PROBABILITY, unrepaired))
        return np.array(marginals[1:])


def sample_network(rng, unit_count):
    coupling = np.zeros((unit_count, unit_count))
    for row in coupling:
        parents = rng.sample(range(unit_count), min(3, unit_count))
        row[parents] = sample_distribution(rng, len(parents)) * rng.uniform(0.7, 0.9)
    return LinearNetwork(coupling)


def sample_trigger(rng, allows_prior, is_small):
    """Return events, a rule condition on them that rarely holds, and its probability in one step."""
    kind = rng.choice(["single", "conjunction", "count", "prior" if allows_prior else "single"])
    target_probability = sample_log_uniform(rng, 1e-8, 1e-5)
    if kind == "single":
        return {"spark": {"p": target_probability}}, {"spark": "true"}, target_probability
    event_count = rng.randint(2, 3) if is_small or kind != "count" else rng.randint(6, 10)
    names = [f"spark_{index}" for index in range(event_count)]
    threshold = event_count // 2 + 1 if kind == "count" else event_count
    if kind == "prior":
        alpha = sample_log_uniform(rng, 0.02, 0.5)
        p = {"beta": [alpha, alpha / target_probability ** (1 / event_count)]}
        probability = compute_moment(p, 1, 0) ** event_count
        events = {name: {"p": dict(p)} for name in names}
    else:
        p = (target_probability / math.comb(event_count, threshold)) ** (1 / threshold)
        probability = float(binom.sf(threshold - 1, event_count, p))
        events = {name: {"p": p} for name in names}
    return events, {"at_least": threshold, "of": names}, probability


def sample_repair_plan(rng, horizon, unit_count, crew_count, guard_probability):
    steps = []
    for _ in range(horizon):
        names = [f"fix_{unit}" for unit in rng.sample(range(unit_count), crew_count)]
        if rng.random() < guard_probability:
            names[0] = "guard"
        steps.append(dict.fromkeys(names, "true"))
    return steps


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    unit_count = 2 if is_small else rng.randint(22, 32)
    horizon = 2 if is_small else rng.randint(6, 9)
    network = sample_network(rng, unit_count)
    # Downstream, a disaster needs unit 0 to be down and lasts one step. Otherwise it is independent and absorbing.
    is_downstream = rng.random() < 0.5
    events, condition, trigger_probability = sample_trigger(rng, is_downstream, is_small)
    guard_leak = rng.choice([0, 0, 1e-4])
    if is_downstream:
        condition["up_0"] = "false"
    rules = [{"if": condition | {"guard": "true"}, "p": guard_leak}, {"if": condition, "p": 1}, {"p": 0}]
    if not is_downstream:
        rules.insert(0, {"if": {"prev.disaster": "true"}, "p": 1})
    risk_steps = list_steps(horizon)[-3:] if is_downstream else [horizon]

    def compute_risks(steps):
        hazards = trigger_probability * np.array([guard_leak if "guard" in step else 1.0 for step in steps])
        if is_downstream:
            return (hazards * (1 - network.compute_marginals(steps)[:, 0]))[-3:]
        return -np.expm1([np.log1p(-hazards).sum()])

    unit_weights = [rng.randint(1, 3) for _ in range(unit_count)]
    idle_risk = float(compute_risks([{}] * horizon).max())
    # Under `objective: all`, the rare event is the only goal, so no other term hides the error of its estimate.
    is_conjunctive = is_downstream and rng.random() < 0.3
    has_constraint = not is_conjunctive and rng.random() < 0.7
    loss_weight = -1 if has_constraint and rng.random() < 0.5 else sample_loss_weight(rng, idle_risk)
    crew_count = min(unit_count, rng.randint(2, 3))
    actions = {f"fix_{unit}": {"cost": 1, "uses": {"crews": 1}} for unit in range(unit_count)}
    actions["guard"] = {"cost": sample_log_uniform(rng, 0.3, 10), "uses": {"crews": 1}}
    goals = [
        {"node": f"up_{unit}", "at": list_steps(horizon), "weight": weight} for unit, weight in enumerate(unit_weights)
    ]
    mission = {
        "horizon": horizon,
        "resources": {"crews": crew_count},
        "actions": actions,
        "events": events,
        "effects": network.build_effects() | {"disaster": {"rules": rules}},
        "objective": "sum",
        "cost_weight": 1,
        "goals": [*goals, {"node": "disaster", "at": risk_steps, "weight": loss_weight}],
    }
    if is_conjunctive:
        mission |= {"objective": "all", "criterion": "mean", "cost_weight": 0, "goals": [{"node": "disaster"}]}
    if has_constraint:
        bound = max(MIN_BOUND, idle_risk * rng.choice([0.02, 0.1, 0.4, 0.8]))
        mission["constraints"] = [{"node": "disaster", "at": [step], "max": bound} for step in risk_steps]

    def compute_value(steps):
        risks = compute_risks(steps)
        if is_conjunctive:
            return TrueValue(float(risks[-1]))
        mean = (network.compute_marginals(steps) @ unit_weights).sum() + loss_weight * risks.sum()
        return TrueValue(
            float(mean) - compute_plan_cost(mission, steps), tuple(risks.tolist()) if has_constraint else ()
        )

    sample_plan = partial(sample_repair_plan, rng, horizon, unit_count, crew_count)
    candidates = [[{}] * horizon, [{"guard": "true"}] * horizon, *map(sample_plan, [0, 0.5, 1, 1, 1])]
    oracle = PlanOracle(mission, compute_value, candidates)
    return PlanCase(oracle, {"evaluations": 2000, "seed": seed}, sample_plan(0.3), is_tractable=False)
