"""Cascading failures of a few barriers, with probabilities down to 1e-8 and weights up to 1e9.

The oracle multiplies transition matrices over the joint state of the barriers.
"""

import random
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from tests.calibration.generation import (
    COST_RATIOS,
    build_idle_plan,
    list_steps,
    sample_bound,
    sample_log_uniform,
    sample_loss_weight,
)
from tests.calibration.plan_checks import PlanCase, PlanOracle, TrueValue
from tests.calibration.priors import list_expert_weights
from tests.support.enumeration_oracle import compute_plan_cost, iterate_feasible_plans


@dataclass(frozen=True)
class Cascade:
    """Barriers that stay down until repaired, and fail faster after their predecessor in a ring has failed.

    Attributes:
        trigger: An `experts` prior of the probability of a disaster while at least `threshold` barriers are down.
        shield_leak: The probability of that disaster in a step with `shield`.
    """

    failure_rates: tuple[float, ...]
    cascade_rates: tuple[float, ...]
    threshold: int
    trigger: dict
    shield_leak: float

    def build_effects(self):
        barrier_count = len(self.failure_rates)
        effects = {}
        for index in range(barrier_count):
            rules = [
                {"if": {f"prev.down_{index}": "true"}, "p": 1},
                {"if": {f"prev.down_{(index - 1) % barrier_count}": "true"}, "p": self.cascade_rates[index]},
                {"p": self.failure_rates[index]},
            ]
            if index == 0:
                rules.insert(0, {"if": {"repair": "true"}, "p": self.failure_rates[0] / 100})
            effects[f"down_{index}"] = {"rules": rules}
        is_exposed = {"at_least": self.threshold, "of": list(effects)}
        rules = [
            {"if": {"prev.disaster": "true"}, "p": 1},
            {"if": is_exposed | {"shield": "true"}, "p": self.shield_leak},
            {"if": is_exposed, "p": self.trigger},
            {"p": 0},
        ]
        return effects | {"disaster": {"rules": rules}}

    def build_oracle(self):
        """Return a function from a plan's steps to the probability of a disaster by the horizon."""
        is_down = np.array(list(product([False, True], repeat=len(self.failure_rates))))  # [state, barrier]
        is_exposed = is_down.sum(axis=1) >= self.threshold

        @cache
        def build_transition_matrix(is_repaired):
            rates = np.where(np.roll(is_down, 1, axis=1), self.cascade_rates, self.failure_rates)
            rates[is_down] = 1
            if is_repaired:
                rates[:, 0] = self.failure_rates[0] / 100
            return np.where(is_down[None], rates[:, None], 1 - rates[:, None]).prod(axis=2)

        def compute_disaster_probability(steps):
            surviving_mass = np.zeros((len(self.trigger["experts"]), len(is_down)))  # [expert, state]
            surviving_mass[:, 0] = list_expert_weights(self.trigger)
            probability = 0.0
            for step in steps:
                surviving_mass = surviving_mass @ build_transition_matrix("repair" in step)
                trigger = self.shield_leak if "shield" in step else np.array(self.trigger["experts"])[:, None]
                hazard = np.where(is_exposed, trigger, 0.0)
                probability += (surviving_mass * hazard).sum()
                surviving_mass *= 1 - hazard
            return float(probability)

        return compute_disaster_probability


def sample_cascade(rng, is_small):
    barrier_count = rng.randint(2, 3 if is_small else 5)
    threshold = rng.randint(1, barrier_count)
    min_rate = 1e-8 ** (1 / threshold)
    return Cascade(
        failure_rates=tuple(sample_log_uniform(rng, min_rate, 30 * min_rate**1.2) for _ in range(barrier_count)),
        cascade_rates=tuple(sample_log_uniform(rng, min_rate, 0.5) for _ in range(barrier_count)),
        threshold=threshold,
        trigger={
            "experts": [sample_log_uniform(rng, 1e-3, 1), 1],
            "weights": [1, sample_log_uniform(rng, 1e-6, 1)],
        },
        shield_leak=rng.choice([0, 1e-8, 1e-4]),
    )


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    cascade = sample_cascade(rng, is_small)
    horizon = rng.randint(2, 3 if is_small else 5)
    compute_disaster_probability = cascade.build_oracle()
    idle_plan = build_idle_plan(horizon)
    idle_probability = compute_disaster_probability(idle_plan)
    weight = sample_loss_weight(rng, idle_probability)

    def sample_cost(action):
        benefit = weight * (compute_disaster_probability([*idle_plan[1:], {action: "true"}]) - idle_probability)
        return abs(benefit) * rng.choice(COST_RATIOS)

    mission = {
        "horizon": horizon,
        "actions": {
            "shield": {"cost": sample_cost("shield"), "at": list_steps(horizon)},
            "repair": {"cost": sample_cost("repair"), "at": list_steps(horizon)[-2:], "max_times": 1},
        },
        "effects": cascade.build_effects(),
        "objective": "sum",
        "cost_weight": 1,
        "goals": [{"node": "disaster", "weight": weight}],
    }
    candidates = list(iterate_feasible_plans(mission))
    bound = sample_bound(rng, compute_disaster_probability(rng.choice(candidates)))
    if rng.random() < 0.6 and 2 * compute_disaster_probability([{"shield": "true"}] * horizon) < bound:
        mission["constraints"] = [{"node": "disaster", "max": bound}]

    def compute_value(steps):
        probability = compute_disaster_probability(steps)
        constraint_probabilities = (probability,) if "constraints" in mission else ()
        return TrueValue(weight * probability - compute_plan_cost(mission, steps), constraint_probabilities)

    oracle = PlanOracle(mission, compute_value, candidates)
    return PlanCase(oracle, {"evaluations": 400, "seed": seed}, rng.choice(candidates), is_enumerable=True)
