"""Brute-force enumeration of a small mission dictionary: the second method that validates the families' oracles.

Probabilities are decimals, which do not underflow. A path carries the outcome counts of each prior, and the prior is
integrated out at the end, numerically if it is continuous.
"""

import math
from collections import Counter, defaultdict
from decimal import Decimal
from itertools import product

from scipy.integrate import quad

from tests.support.enumeration_oracle import compute_plan_cost, get_states, list_chance_nodes

PRIOR_KEYS = {"beta", "uniform", "experts", "dirichlet"}


def integrate_beta_kernel(alpha, beta, low, high):
    """Return the integral of p**(alpha - 1) * (1 - p)**(beta - 1), with endpoint singularities as QUADPACK weights."""
    left_power = min(0, alpha - 1) if low == 0 else 0
    right_power = min(0, beta - 1) if high == 1 else 0

    def evaluate_kernel(p):
        return p ** (alpha - 1 - left_power) * (1 - p) ** (beta - 1 - right_power)

    powers = (left_power, right_power)
    return quad(evaluate_kernel, low, high, weight="alg", wvar=powers, epsabs=0, epsrel=1e-9, limit=500)[0]


def integrate_prior(prior, counts):
    """Return the probability of one sequence of outcomes with these `{state: count}`."""
    if "dirichlet" in prior:
        urn = dict(prior["dirichlet"])
        probability = 1.0
        for state in counts.elements():
            probability *= urn[state] / sum(urn.values())
            urn[state] += 1
        return probability
    if "experts" in prior:
        weights = prior.get("weights", [1] * len(prior["experts"]))
        likelihoods = [p ** counts["true"] * (1 - p) ** counts["false"] for p in prior["experts"]]
        return math.sumprod(weights, likelihoods) / sum(weights)
    alpha, beta = prior.get("beta", [1, 1])
    support = prior.get("uniform") or prior.get("within", [0, 1])
    numerator = integrate_beta_kernel(alpha + counts["true"], beta + counts["false"], *support)
    return numerator / integrate_beta_kernel(alpha, beta, *support)


def matches_rule(rule, step, values):
    condition = dict(rule.get("if", {}))
    min_count = condition.pop("at_least", 0)
    true_count = sum(values[name] == "true" for name in condition.pop("of", []))
    return step in rule.get("at", [step]) and true_count >= min_count and condition.items() <= values.items()


def get_probability_entry(mission, node, step, values):
    """Return the number, distribution, prior or parameter name that applies to `node`."""
    first_state = get_states(mission, node)[0]
    if event := mission.get("events", {}).get(node):
        return event["p"] if step > 0 and step in event.get("at", [step]) else {first_state: 1}
    effect = mission["effects"][node]
    if step == 0:
        initial = effect.get("initial", first_state)
        return {initial: 1} if isinstance(initial, str) else initial
    if "table" in effect:
        rows = list(product(*(get_states(mission, parent.removeprefix("prev.")) for parent in effect["parents"])))
        return effect["table"][rows.index(tuple(values[parent] for parent in effect["parents"]))]
    rule = next(rule for rule in effect["rules"] if matches_rule(rule, step, values))
    if rule.get("keep"):
        return {values[f"prev.{node}"]: 1}
    return {rule["is"]: 1} if "is" in rule else rule["p"]


class Enumeration:
    """The posterior of a mission under the actions `steps`, given its `observed` and `reports`."""

    def __init__(self, mission, steps, reports=()):
        self._mission = mission
        self._steps = steps
        self._priors = {}
        self._likelihoods = {}
        for report in [{"step": 1, "observed": mission.get("observed", {})}, *reports]:
            for node, likelihoods in report.get("likelihoods", {}).items():
                self._likelihoods[node, report["step"]] = likelihoods
            for node, state in report["observed"].items():
                self._likelihoods[node, report["step"]] = {state: 1}

    def _list_outcomes(self, node, step, values):
        """Return `(state, factor, uses of priors)` for each possible state of `node`."""
        entry = get_probability_entry(self._mission, node, step, values)
        if isinstance(entry, str):
            entry = self._mission["parameters"][entry]
        if not isinstance(entry, dict):
            entry = {"false": 1 - Decimal(entry), "true": entry}
        states = get_states(self._mission, node)
        likelihoods = self._likelihoods.get((node, step), dict.fromkeys(states, 1))
        if entry.keys() & PRIOR_KEYS:
            key = (id(entry), step if entry.get("redraw") else 0)
            self._priors[key] = entry
            return [(state, Decimal(likelihood), ((key, state),)) for state, likelihood in likelihoods.items()]
        return [
            (state, Decimal(entry[state]) * Decimal(likelihood), ())
            for state, likelihood in likelihoods.items()
            if entry.get(state)
        ]

    def _expand_step(self, step, previous_values):
        actions = self._steps[step - 1] if step else {}
        values = {f"prev.{node}": state for node, state in previous_values}
        for action in self._mission.get("actions", {}):
            values[action] = actions.get(action, get_states(self._mission, action)[0])
        branches = [(values, Decimal(1), ())]
        for node in list_chance_nodes(self._mission):
            branches = [
                (values | {node: state}, weight * factor, uses + new_uses)
                for values, weight, uses in branches
                for state, factor, new_uses in self._list_outcomes(node, step, values)
            ]
        return branches

    def _integrate_priors(self, uses):
        counts_by_prior = defaultdict(Counter)
        for key, state in uses:
            counts_by_prior[key][state] += 1
        return Decimal(math.prod(integrate_prior(self._priors[key], counts) for key, counts in counts_by_prior.items()))

    def compute_probability(self, literals):
        """Return the probability that all `(node, states, step)` in `literals` hold, as a decimal."""
        nodes = list_chance_nodes(self._mission)
        mission_text = repr(self._mission)
        persistent_nodes = [
            node
            for node in nodes
            if f"prev.{node}'" in mission_text or "keep" in repr(self._mission["effects"].get(node))
        ]
        paths = {((), (), True): Decimal(1)}
        for step in range(len(self._steps) + 1):
            next_paths = defaultdict(Decimal)
            for (previous_values, uses, holds), weight in paths.items():
                for values, factor, new_uses in self._expand_step(step, previous_values):
                    holds_now = all(values[node] in states for node, states, at in literals if at == step)
                    kept_values = tuple((node, values[node]) for node in persistent_nodes)
                    next_paths[kept_values, tuple(sorted(uses + new_uses)), holds and holds_now] += weight * factor
            paths = next_paths
        prior_factors = {uses: self._integrate_priors(uses) for uses in {uses for _, uses, _ in paths}}
        totals = defaultdict(Decimal)
        for (_, uses, holds), weight in paths.items():
            totals[holds] += weight * prior_factors[uses]
        return totals[True] / sum(totals.values())

    def _list_literals(self, predicate):
        states = predicate.get("is", "true")
        steps = predicate.get("during") or predicate.get("at", [self._mission["horizon"]])
        return [(predicate["node"], [states] if isinstance(states, str) else states, step) for step in steps]

    def compute_expected_count(self, predicate):
        """Return the probability of a goal or a constraint, summed over the steps of its `at`."""
        if "by" in predicate:
            literals = [(predicate["node"], ["false"], step) for step in range(1, predicate["by"] + 1)]
            return float(1 - self.compute_probability(literals))
        literals = self._list_literals(predicate)
        if "during" in predicate:
            return float(self.compute_probability(literals))
        return float(sum(self.compute_probability([literal]) for literal in literals))

    def compute_mean(self):
        goals = self._mission["goals"]
        if self._mission.get("objective") == "sum":
            objective = sum(goal.get("weight", 1) * self.compute_expected_count(goal) for goal in goals)
        else:
            objective = self.compute_probability([literal for goal in goals for literal in self._list_literals(goal)])
        return float(objective) - self._mission.get("cost_weight", 0) * compute_plan_cost(self._mission, self._steps)
