"""Random missions that mix the features of the mission file, with an expectimax oracle that shares no product code.

A belief maps each `State` to its probability. Nodes are Boolean, and are listed in topological order.
"""

from collections import defaultdict
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

ACTIONS = ("a", "b")
SENSOR_ACCURACY = 0.8
PRIOR_VALUES = (0.1, 0.8)


class State(NamedTuple):
    """The true state before a decision.

    Attributes:
        values: (name, value) of each node and action at the previous step, and of the `seen: before` nodes now.
        parameter: The value of the uncertain probability.
        has_met_goal: Whether the `by` goal has held.
        is_terminated: Whether `terminal` has held.
    """

    values: tuple
    parameter: float
    has_met_goal: bool = False
    is_terminated: bool = False


def generate_mixed_mission(seed, *, is_observed=False, has_limits=False, has_prior=False):
    """Return a mission as a dictionary. `has_limits` adds a limit across steps."""
    rng = np.random.default_rng(seed)

    def choose_option(*options):
        return options[rng.integers(len(options))]

    def sample_effect(candidates, observability):
        parents = rng.choice(candidates, 2, replace=False).tolist()
        table = [choose_option(0, 1, 0.2, 0.5, 0.7, 0.9) for _ in range(4)]
        return {"parents": parents, "table": table, "initial": choose_option(0, 1, 0.4), "seen": observability}

    def sample_observability():
        sensors = [{"accuracy": SENSOR_ACCURACY}, {"when": {"b": True}}, {"at": [2]}, "never", "after"]
        return "after" if is_observed else choose_option(*sensors)

    horizon = 4 if is_observed else 3
    effects = {
        "w": sample_effect(["prev.w", "prev.x", "prev.y", "prev.a"], choose_option("before", sample_observability())),
        "x": sample_effect(["prev.x", "a", "w", "prev.b"], sample_observability()),
        "y": sample_effect(["prev.y", "x", "a", "b", "prev.w"], choose_option("after", sample_observability())),
    }
    actions = {name: {"cost": choose_option(0.2, 0.5, 1), "uses": {"crews": 1}} for name in ACTIONS}
    actions["a"] |= choose_option({}, {}, {"at": [1, 3]}, {"requires": {"prev.x": False}})
    if effects["y"]["seen"] == "after":
        effects["y"]["initial"] = choose_option(0, 1)
        actions["b"] |= choose_option({}, {"legal": "prev.y"}, {"legal": "not prev.y"})
    mission = {
        "horizon": horizon,
        "discount": choose_option(1, 0.8),
        "cost_weight": choose_option(1, 0.5),
        "objective": "sum",
        "resources": {"crews": choose_option(1, 2, {"by_step": [2, 0, 1]})},
        "actions": actions,
        "effects": effects,
        "goals": [{"node": "x", "weight": choose_option(4, -3)} | choose_option({"at": [2, horizon]}, {"by": 3})],
    }
    terms = ["3 * y", "-2 * prev.x", "4 * a * (w - 0.5)", "step * x * prev.y", "5 * b * (prev.x - y)"]
    mission |= choose_option({}, *[{"rewards": {"first": choose_option(*terms), "second": choose_option(*terms)}}] * 3)
    mission |= choose_option({}, {}, {"terminal": "x and y"} if "at" in mission["goals"][0] else {})
    if has_limits:
        choose_option(actions["a"], actions["b"])["max_times"] = choose_option(1, 2)
        mission |= choose_option({}, {"budget": 1.5})
    if has_prior:
        mission["parameters"] = {"rate": {"experts": list(PRIOR_VALUES)}}
        effects["x"]["table"][rng.integers(4)] = "rate"
    return mission


class _Previous:
    """Gives an expression the attribute `prev.NAME`."""

    def __init__(self, values):
        self.__dict__ = {name.removeprefix("prev."): value for name, value in values.items() if "." in name}


class MixedOracle:
    """Filtering and expectimax for a result of `generate_mixed_mission`.

    A joint action is a tuple with a 0 or 1 for each of `ACTIONS`. All values are discounted to step 1.

    Args:
        mission: The mission.
        pins: By (step, action name), the value that the operator requires.
    """

    def __init__(self, mission, pins=None):
        self._mission = mission
        self._pins = pins or {}
        effects = mission["effects"]
        self._early_nodes = [name for name, effect in effects.items() if effect["seen"] == "before"]
        self._late_nodes = [name for name in effects if name not in self._early_nodes]
        self._list_outcomes = cache(self._enumerate_outcomes)
        self._get_value = cache(self._compute_value)

    def list_initial_beliefs(self):
        """Return the unnormalized belief for each observation before the first decision."""
        effects = self._mission["effects"]
        beliefs = defaultdict(lambda: defaultdict(float))
        for parameter, initial_values in product(PRIOR_VALUES, product((0, 1), repeat=len(effects))):
            values = dict(zip(effects, initial_values, strict=True))
            weight = np.prod([_get_likelihood(effects[name]["initial"], value) for name, value in values.items()])
            state = State((), parameter if "parameters" in self._mission else 0)
            for successor, observed, probability in self._start_step(state, values | dict.fromkeys(ACTIONS, 0), 1):
                if weight:
                    beliefs[observed][successor] += weight * probability / len(PRIOR_VALUES)
        return beliefs

    def compute_optimum(self):
        """Return the value of the optimal policy."""
        return sum(self._weigh_value(belief, ()) for belief in self.list_initial_beliefs().values())

    def compute_action_values(self, belief, past_actions):
        """Return the optimal value of the remaining steps for each feasible joint action, in a normalized belief."""
        values = {}
        for action in product((0, 1), repeat=len(ACTIONS)):
            if self._is_feasible(belief, (*past_actions, action)):
                reward, posteriors = self.update_belief(belief, len(past_actions) + 1, action)
                later_values = (self._weigh_value(entry, (*past_actions, action)) for entry in posteriors.values())
                values[action] = reward + sum(later_values)
        return values

    def update_belief(self, belief, step, action):
        """Return the expected reward, and the unnormalized belief for each (late, next early) observation."""
        total_reward = 0.0
        posteriors = defaultdict(lambda: defaultdict(float))
        for state, weight in belief.items():
            for successor, observed, probability, reward in self._list_outcomes(state, step, action):
                total_reward += weight * probability * reward
                posteriors[observed][successor] += weight * probability
        return total_reward, posteriors

    def _weigh_value(self, belief, past_actions):
        if len(past_actions) == self._mission["horizon"]:
            return 0.0
        total = sum(belief.values())
        items = frozenset((state, round(weight / total, 12)) for state, weight in belief.items())
        return total * self._get_value(items, past_actions)

    def _compute_value(self, items, past_actions):
        return max(self.compute_action_values(dict(items), past_actions).values(), default=-np.inf)

    def _is_feasible(self, belief, plan):
        mission = self._mission
        step = len(plan)
        capacity = mission["resources"]["crews"]
        capacity = capacity["by_step"][:step][-1] if isinstance(capacity, dict) else capacity
        cost = 0
        for name, column in zip(ACTIONS, zip(*plan, strict=True), strict=True):
            spec = mission["actions"][name]
            cost += spec["cost"] * sum(column)
            is_legal = all(_evaluate_expression(spec.get("legal", "1"), dict(state.values), step) for state in belief)
            can_start = is_legal and step in spec.get("at", [step]) and sum(column) <= spec.get("max_times", step)
            if (column[-1] and not can_start) or self._pins.get((step, name), column[-1]) != column[-1]:
                return False
        return sum(plan[-1]) <= capacity and cost <= mission.get("budget", np.inf) + 1e-9

    def _enumerate_outcomes(self, state, step, action):
        mission = self._mission
        values = dict(state.values)
        cost = 0
        for name, value in zip(ACTIONS, action, strict=True):
            spec = mission["actions"][name]
            cost += value * spec["cost"] * mission["cost_weight"]
            values[name] = value * all(values[node] == is_true for node, is_true in spec.get("requires", {}).items())
        (goal,) = mission["goals"]
        outcomes = []
        for states, probability in self._enumerate_nodes(self._late_nodes, values, state.parameter):
            has_met_goal = state.has_met_goal or bool(states["x"])
            is_goal_paid = (
                (step in goal["at"] and states["x"]) if "at" in goal else (step == goal["by"] and has_met_goal)
            )
            rewards = sum(_evaluate_expression(text, states, step) for text in mission.get("rewards", {}).values())
            reward = (rewards + goal["weight"] * is_goal_paid - cost) * mission["discount"] ** (step - 1)
            is_terminated = state.is_terminated or bool(
                _evaluate_expression(mission.get("terminal", "0"), states, step)
            )
            ended = state._replace(has_met_goal=has_met_goal and "by" in goal, is_terminated=is_terminated)
            for (late, likelihood), (successor, early, early_probability) in product(
                self._enumerate_reports(states, step), self._start_step(ended, states, step + 1)
            ):
                weight = probability * likelihood * early_probability
                outcomes.append((successor, (late, early), weight, 0 if state.is_terminated else reward))
        return outcomes

    def _start_step(self, state, last_values, step):
        """Return each (state, observation, probability) after the `seen: before` nodes of `step` are sampled."""
        values = {f"prev.{name}": value for name, value in last_values.items() if "." not in name}
        names = self._early_nodes if step <= self._mission["horizon"] else []
        return [
            (state._replace(values=tuple(states.items())), tuple((name, states[name]) for name in names), probability)
            for states, probability in self._enumerate_nodes(names, values, state.parameter)
        ]

    def _enumerate_nodes(self, names, values, parameter):
        outcomes = [(values, 1.0)]
        for name in names:
            effect = self._mission["effects"][name]
            first, second = effect["parents"]
            table = [parameter if entry == "rate" else entry for entry in effect["table"]]
            outcomes = [
                (states | {name: value}, weight * probability)
                for states, weight in outcomes
                for value in (0, 1)
                if (probability := _get_likelihood(table[2 * states[first] + states[second]], value))
            ]
        return outcomes

    def _enumerate_reports(self, states, step):
        reports = [((), 1.0)]
        for name in self._late_nodes:
            seen = self._mission["effects"][name]["seen"]
            sensor = seen if isinstance(seen, dict) else {}
            if seen == "never" or step not in sensor.get("at", [step]) or ("when" in sensor and not states["b"]):
                continue
            accuracy = sensor.get("accuracy", 1)
            reports = [
                ((*report, (name, value)), weight * likelihood)
                for report, weight in reports
                for value in (0, 1)
                if (likelihood := _get_likelihood(accuracy, value == states[name]))
            ]
        return reports


def _get_likelihood(probability, is_true):
    return probability if is_true else 1 - probability


def _evaluate_expression(text, values, step):
    return eval(text, {"prev": _Previous(values), "step": step}, values)
