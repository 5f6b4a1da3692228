"""Runs with a hidden common cause of up to 50 hidden units.

The oracle enumerates the trajectories of the cause. Given one, the units are independent two-state Markov chains.
"""

import random
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from tests.calibration.belief_checks import Posterior, RunCase, build_boolean_marginal
from tests.calibration.generation import (
    build_idle_plan,
    format_boolean,
    sample_index,
    sample_log_uniform,
    sample_settings,
)
from tests.calibration.plan_checks import PlanOracle, TrueValue

LOSS_WEIGHT = -10


@dataclass(frozen=True)
class Cause:
    """The hidden cause, as mission nodes and as weighted scenarios.

    Attributes:
        parents: The node that each unit depends on.
        activity: For each cause node, whether it is true, with shape [scenario, step]. Index 0 is step 1.
        is_tractable: The belief has a small treewidth at any horizon.
    """

    parents: list[str]
    weights: np.ndarray
    activity: dict[str, np.ndarray]
    events: dict = field(default_factory=dict)
    effects: dict = field(default_factory=dict)
    is_tractable: bool = True


def sample_cause(rng, unit_count, horizon):
    kind = rng.choice(["event", "static", "hierarchy", "onset"])
    p = sample_log_uniform(rng, 0.02, 0.5)
    parents = ["cause"] * unit_count
    if kind == "event":
        activity = np.zeros((2, horizon), dtype=bool)
        activity[1, 0] = True
        events = {"cause": {"p": p, "at": [1], "seen": "never"}}
        return Cause(parents, np.array([1 - p, p]), {"cause": activity}, events=events)
    if kind == "onset":
        weights = np.append(p * (1 - p) ** np.arange(horizon), (1 - p) ** horizon)
        activity = np.arange(horizon + 1)[:, None] <= np.arange(horizon)
        effects = {"cause": {"seen": "never", "rules": [{"if": {"prev.cause": "true"}, "p": 1}, {"p": p}]}}
        return Cause(parents, weights, {"cause": activity}, effects=effects, is_tractable=False)
    effects = {"cause": {"initial": p, "seen": "never", "rules": [{"keep": True}]}}
    group_count = min(unit_count, rng.randint(2, 3)) if kind == "hierarchy" else 0
    scenarios = np.array(list(product([False, True], repeat=1 + group_count)))
    weights = np.where(scenarios[:, 0], p, 1 - p)
    for group in range(group_count):
        p_active = rng.uniform(0.6, 0.95)
        p_inactive = rng.uniform(0.01, 0.2)
        rules = [{"if": {"cause": "true"}, "at": [1], "p": p_active}, {"at": [1], "p": p_inactive}, {"keep": True}]
        effects[f"group_{group}"] = {"seen": "never", "rules": rules}
        group_probabilities = np.where(scenarios[:, 0], p_active, p_inactive)
        weights *= np.where(scenarios[:, 1 + group], group_probabilities, 1 - group_probabilities)
    if group_count:
        parents = [f"group_{unit % group_count}" for unit in range(unit_count)]
    activity = {name: np.repeat(scenarios[:, [index]], horizon, axis=1) for index, name in enumerate(effects)}
    return Cause(parents, weights, activity, effects=effects)


@dataclass(frozen=True)
class Fleet:
    """Units that become bad at a rate that depends on the cause. Unit i has an alarm if i < `alarm_count`."""

    cause: Cause
    active_rates: list[float]
    inactive_rate: float
    persistence: float
    alarm_count: int
    alarm_probabilities: tuple[float, float]  # P(alarm), for a good and for a bad unit.

    def build_effects(self):
        effects = dict(self.cause.effects)
        for unit, parent in enumerate(self.cause.parents):
            rules = [
                {"if": {f"prev.bad_{unit}": "true"}, "p": self.persistence},
                {"if": {parent: "true"}, "p": self.active_rates[unit]},
                {"p": self.inactive_rate},
            ]
            effects[f"bad_{unit}"] = {"seen": "never", "rules": rules}
        for unit in range(self.alarm_count):
            effects[f"alarm_{unit}"] = {"parents": [f"bad_{unit}"], "table": list(self.alarm_probabilities)}
        return effects

    def get_rates(self, step):
        """Return the probability that a good unit becomes bad at `step`, with shape [scenario, unit]."""
        is_active = np.stack([self.cause.activity[parent][:, step - 1] for parent in self.cause.parents], axis=1)
        return np.where(is_active, self.active_rates, self.inactive_rate)

    def compute_marginals(self, reports, last_step):
        """Return the posterior weight of each scenario, and each unit's P(bad) at `last_step`."""
        likelihoods = np.ones((last_step + 1, 2, len(self.active_rates)))  # [step, is bad, unit]
        for report in reports:
            for node, state in report["observed"].items():
                kind, unit = node.split("_")
                p_true = np.array(self.alarm_probabilities if kind == "alarm" else [0.0, 1.0])
                likelihoods[report["step"], :, int(unit)] *= p_true if state == "true" else 1 - p_true
        good = np.ones_like(self.get_rates(1))
        bad = np.zeros_like(good)
        for step in range(1, last_step + 1):
            rates = self.get_rates(step)
            next_good = (good * (1 - rates) + bad * (1 - self.persistence)) * likelihoods[step, 0]
            bad = (good * rates + bad * self.persistence) * likelihoods[step, 1]
            good = next_good
        totals = good + bad
        weights = self.cause.weights * totals.prod(axis=1)
        weights /= weights.sum()
        return weights, weights @ np.divide(bad, totals, out=np.zeros_like(bad), where=totals > 0)

    def sample_reports(self, rng, step_count):
        """Simulate one scenario, and report a few of its states. Some reports arrive late."""
        scenario = sample_index(rng, np.sqrt(self.cause.weights))
        unit_count = len(self.active_rates)
        is_bad = [False] * unit_count
        reports = []
        late_reports = []
        for step in range(1, step_count + 1):
            probabilities = np.where(is_bad, self.persistence, self.get_rates(step)[scenario])
            is_bad = [rng.random() < probability for probability in probabilities.tolist()]
            observed = {}
            for unit in rng.sample(range(unit_count - 1), min(unit_count - 1, rng.choice([0, 0, 1, 1, 3]))):
                if unit < self.alarm_count:
                    has_alarm = rng.random() < self.alarm_probabilities[is_bad[unit]]
                    observed[f"alarm_{unit}"] = format_boolean(has_alarm)
                else:
                    observed[f"bad_{unit}"] = format_boolean(is_bad[unit])
            if observed and rng.random() < 0.15:
                late_reports.append({"step": step, "observed": observed})
                observed = {}
            reports.append({"step": step, "observed": observed, "done": {}})
        return reports + late_reports


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    unit_count = 2 if is_small else rng.choice([5, 12, 26, 30, 40, 50, 50])
    horizon = 3 if is_small else rng.choice([5, 8, 12, 20])
    cause = sample_cause(rng, unit_count, horizon)
    max_rate = 0.95 if cause.events else 0.4
    fleet = Fleet(
        cause=cause,
        active_rates=[rng.uniform(max_rate / 2, max_rate) for _ in range(unit_count)],
        inactive_rate=rng.choice([0, 0.002, 0.02]),
        persistence=rng.choice([1, 1, 0.9]),
        alarm_count=rng.choice([0, unit_count // 2, unit_count]),
        alarm_probabilities=(rng.uniform(0.01, 0.2), rng.uniform(0.7, 0.99)),
    )
    recall_cost = round(rng.uniform(1, 8), 2)
    loss_rules = [{"if": {"recall": "false", f"bad_{unit_count - 1}": "true"}, "p": 1}, {"p": 0}]
    mission = {
        "horizon": horizon,
        "actions": {"recall": {"cost": recall_cost, "at": [horizon]}},
        "events": cause.events,
        "effects": fleet.build_effects() | {"loss": {"rules": loss_rules}},
        "objective": "sum",
        "cost_weight": 1,
        "goals": [{"node": "loss", "weight": LOSS_WEIGHT}],
    }

    def compute_posterior(reports):
        step = max(report["step"] for report in reports)
        weights, bad_probabilities = fleet.compute_marginals(reports, step)
        marginals = {f"bad_{unit}": build_boolean_marginal(p) for unit, p in enumerate(bad_probabilities)}
        for name, activity in cause.activity.items():
            marginals[name] = build_boolean_marginal(weights @ activity[:, step - 1])
        idle_mean = LOSS_WEIGHT * float(fleet.compute_marginals(reports, horizon)[1][-1])

        def compute_value(steps):
            return TrueValue(-recall_cost if "recall" in steps[-1] else idle_mean)

        candidates = [build_idle_plan(horizon), [*build_idle_plan(horizon - 1), {"recall": "true"}]]
        return Posterior(marginals, PlanOracle(mission, compute_value, candidates))

    reports = fleet.sample_reports(rng, horizon - 1)
    checked_counts = {len(reports), *rng.choices(range(1, len(reports)), k=4)}
    settings = sample_settings(rng, seed, evaluations=4)
    return RunCase(mission, settings, reports, checked_counts, compute_posterior, cause.is_tractable)
