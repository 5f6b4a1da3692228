"""k-out-of-n systems whose failure rates have skewed priors, shared or separate.

The oracle convolves the failure counts of the parameter groups, whose distributions are moments of the priors.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product

import numpy as np

from tests.calibration.generation import (
    COST_RATIOS,
    build_idle_plan,
    format_boolean,
    list_steps,
    sample_bound,
    sample_loss_weight,
)
from tests.calibration.plan_checks import PlanCase, PlanOracle, TrueValue
from tests.calibration.priors import compute_moment, sample_skewed_prior
from tests.support.enumeration_oracle import compute_plan_cost, iterate_feasible_plans

MIN_OUTAGE_PROBABILITY = 1e-9
READING_PROBABILITIES = {"true": 0.9, "false": 0.05}  # P(reading is true), by the hidden trial's state.


def convolve_counts(first, second):
    """Return the full convolution of two arrays, without the cancellation error of an FFT."""
    smaller, larger = sorted([first, second], key=np.size)
    total = np.zeros(np.add(smaller.shape, larger.shape) - 1)
    for offsets in np.ndindex(smaller.shape):
        window = tuple(slice(offset, offset + size) for offset, size in zip(offsets, larger.shape, strict=True))
        total[window] += smaller[offsets] * larger
    return total


def compute_group_distribution(prior, evidence_terms, unit_count, horizon):
    """Return the posterior of the failure counts of units that share `prior`, with one axis for each step.

    `evidence_terms` is the likelihood at step 1, as `(coefficient, true_count, false_count)` monomials.
    """

    @cache
    def compute_weight(failure_count, trial_count):
        return sum(
            coefficient * compute_moment(prior, true_count + failure_count, false_count + trial_count - failure_count)
            for coefficient, true_count, false_count in evidence_terms
        )

    counts = range(unit_count + 1)
    if prior.get("redraw"):
        first_step = [compute_weight(count, unit_count) for count in counts]
        later_step = [compute_moment(prior, count, unit_count - count) for count in counts]
        weights = reduce(np.multiply.outer, [later_step] * (horizon - 1), np.array(first_step))
    else:
        trial_count = unit_count * horizon
        weight_by_total = np.array([compute_weight(total, trial_count) for total in range(trial_count + 1)])
        weights = weight_by_total[np.indices([unit_count + 1] * horizon).sum(axis=0)]
    binomials = np.array([math.comb(unit_count, count) for count in counts], dtype=float)
    return weights * reduce(np.multiply.outer, [binomials] * horizon) / compute_weight(0, 0)


@dataclass
class System:
    """Units that cause an outage when at least `threshold` fail in one step.

    Attributes:
        unit_parameters: The parameter name of each unit. A replaced unit uses `spare`.
        leak: The probability that such a failure causes an outage despite the backup.
        aggregation: How the goal combines the steps: `during`, `by` or `at`.
    """

    horizon: int
    priors: dict[str, dict]
    unit_parameters: list[str]
    replaceable_count: int
    leak: float
    aggregation: str
    threshold: int = 1

    def __post_init__(self):
        self.evidence_terms = {name: [(1.0, 0, 0)] for name in self.priors}
        self._compute_count_distribution = cache(self._convolve_groups)

    def _convolve_groups(self, parameter_names):
        distributions = [
            compute_group_distribution(self.priors[name], self.evidence_terms[name], unit_count, self.horizon)
            for name, unit_count in Counter(parameter_names).items()
        ]
        return reduce(convolve_counts, distributions)

    def compute_outage_probability(self, steps):
        """Return the probability of the goal's predicate; for `at`, its sum over the steps."""
        names = ["spare" if f"replace_{unit}" in steps[0] else name for unit, name in enumerate(self.unit_parameters)]
        distribution = self._compute_count_distribution(tuple(names))
        is_covered = np.logical_or.accumulate(["backup" in step for step in steps])
        total = 0.0
        for pattern in product([False, True], repeat=self.horizon):
            window = tuple(slice(self.threshold, None) if is_down else slice(self.threshold) for is_down in pattern)
            step_probabilities = np.where(pattern, np.where(is_covered, self.leak, 1.0), 0.0)
            if self.aggregation == "during":
                probability = step_probabilities.prod()
            elif self.aggregation == "by":
                probability = 1 - (1 - step_probabilities).prod()
            else:
                probability = step_probabilities.sum()
            total += distribution[window].sum() * probability
        return float(total)


def sample_system(rng, is_small):
    unit_count = rng.randint(1, 3) if is_small else rng.choice([1, 2, 2, 3, 3, 4, 6, 9, 14, 20])
    parameter_count = rng.choice([1, rng.randint(1, unit_count), unit_count, unit_count])
    names = [f"rate_{index}" for index in range(parameter_count)]
    replaceable_count = rng.randint(0, min(2, unit_count))
    priors = {name: sample_skewed_prior(rng) for name in names}
    if replaceable_count:
        priors["spare"] = sample_skewed_prior(rng)
    for prior in priors.values():
        if rng.random() < 0.15:
            prior["redraw"] = True
    return System(
        horizon=rng.randint(1, 2 if is_small else 3),
        priors=priors,
        unit_parameters=[names[unit % parameter_count] for unit in range(unit_count)],
        replaceable_count=replaceable_count,
        leak=rng.choice([0, 0, 0.001, 0.2]),
        aggregation=rng.choice(["during", "during", "by", "at"]),
    )


def add_evidence(rng, system, mission, name):
    """Add trials of parameter `name` at step 1 to `mission`, and their likelihood to `system`."""
    outcomes = [rng.random() < 0.3 for _ in range(rng.randint(0, 4))]
    for index, outcome in enumerate(outcomes):
        mission["events"][f"trial_{name}_{index}"] = {"p": name, "at": [1]}
        mission["observed"][f"trial_{name}_{index}"] = format_boolean(outcome)
    true_count = sum(outcomes)
    false_count = len(outcomes) - true_count
    system.evidence_terms[name] = [(1.0, true_count, false_count)]
    if outcomes and rng.random() < 0.5:
        return
    mission["events"][f"hidden_{name}"] = {"p": name, "at": [1]}
    rules = [{"if": {f"hidden_{name}": state}, "p": p} for state, p in READING_PROBABILITIES.items()]
    mission["effects"][f"reading_{name}"] = {"rules": rules}
    mission["observed"][f"reading_{name}"] = "true"
    system.evidence_terms[name] = [
        (READING_PROBABILITIES["true"], true_count + 1, false_count),
        (READING_PROBABILITIES["false"], true_count, false_count + 1),
    ]


def add_system_nodes(system, mission):
    for unit, name in enumerate(system.unit_parameters):
        if unit < system.replaceable_count:
            rules = [{"if": {f"replace_{unit}": "true"}, "p": "spare"}, {"p": name}]
            mission["effects"][f"fails_{unit}"] = {"rules": rules}
        else:
            mission["events"][f"fails_{unit}"] = {"p": name}
    is_down = {"at_least": system.threshold, "of": [f"fails_{unit}" for unit in range(len(system.unit_parameters))]}
    mission["effects"]["covered"] = {"rules": [{"if": {"backup": "true"}, "p": 1}, {"keep": True}]}
    mission["effects"]["outage"] = {
        "rules": [{"if": is_down | {"covered": "true"}, "p": system.leak}, {"if": is_down, "p": 1}, {"p": 0}]
    }


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    system = sample_system(rng, is_small)
    all_steps = list_steps(system.horizon)
    mission = {"horizon": system.horizon, "parameters": system.priors, "events": {}, "effects": {}, "observed": {}}
    for name in list(system.priors)[: rng.choice([0, 0, 1, 2])]:
        add_evidence(rng, system, mission, name)

    idle_plan = build_idle_plan(system.horizon)
    unit_count = len(system.unit_parameters)
    system.threshold = rng.choice([unit_count, rng.randint(1, unit_count)])
    while system.threshold > 1 and system.compute_outage_probability(idle_plan) < MIN_OUTAGE_PROBABILITY:
        system.threshold -= 1
    add_system_nodes(system, mission)
    idle_probability = system.compute_outage_probability(idle_plan)
    weight = sample_loss_weight(rng, idle_probability)

    def sample_cost(steps):
        return abs(weight * (idle_probability - system.compute_outage_probability(steps))) * rng.choice(COST_RATIOS)

    backup_plan = [{"backup": "true"}, *idle_plan[1:]]
    mission["actions"] = {"backup": {"cost": sample_cost(backup_plan), "at": all_steps[:2], "max_times": 1}}
    for unit in range(system.replaceable_count):
        schedule = {"at": all_steps, "cost": sample_cost([{f"replace_{unit}": "true"}] * system.horizon)}
        mission["actions"][f"replace_{unit}"] = {"schedules": {"always": schedule}}
    predicate = {"node": "outage", system.aggregation: system.horizon if system.aggregation == "by" else all_steps}
    mission |= {"objective": "sum", "cost_weight": 1, "goals": [predicate | {"weight": weight}]}
    if system.aggregation != "at" and rng.random() < 0.5:
        bound = sample_bound(rng, idle_probability)
        if 2 * system.compute_outage_probability(backup_plan) < bound:
            mission["constraints"] = [predicate | {"max": bound}]
    if rng.random() < 0.1:
        mission["tolerance"] = -0.01 * weight * idle_probability

    def compute_value(steps):
        probability = system.compute_outage_probability(steps)
        constraint_probabilities = (probability,) if "constraints" in mission else ()
        return TrueValue(weight * probability - compute_plan_cost(mission, steps), constraint_probabilities)

    oracle = PlanOracle(mission, compute_value, list(iterate_feasible_plans(mission)))
    return PlanCase(oracle, {"evaluations": 200, "seed": seed}, idle_plan)
