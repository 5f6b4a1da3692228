"""The exact value of a printed decision list, by enumeration of all histories. It shares no code with the product.

It reads only the text of the rules, and follows docs/decision-lists.md. A mission is given as Python functions, and
its belief is the exact posterior.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable
from math import floor
from typing import NamedTuple

_RULE_PATTERN = re.compile(
    r"(?:for each <i> in (?P<members>\[.*?\]|\d+\.\.\d+)(?:, (?P<order>highest|lowest) (?P<key>.*?) first)?: )?"
    r"(?:if (?P<condition>.*) then |always )?(?P<action>.*)"
)
_COMPARISONS = {" > ": operator.gt, " <= ": operator.le}
_DECIMALS = 6  # To which a probability is rounded before a comparison.


class Process(NamedTuple):
    """A POMDP whose states are frozensets of (node name, value), and whose joint actions are dictionaries.

    Attributes:
        horizon: The number of steps.
        discount: The discount factor.
        initial_state: The value of each node before step 1.
        members: The texts that `<j>` ranges over.
        is_allowed: Takes the state, the earlier joint actions and a joint action, and checks the limits and `legal`.
        list_outcomes: Takes the state and a joint action, and yields (probability, next state, observation, reward).
    """

    horizon: int
    discount: float
    initial_state: dict
    members: list
    is_allowed: Callable
    list_outcomes: Callable


def compute_list_value(process, rule_texts):
    """Return the expected discounted return of the rules."""

    def compute_value(belief, earlier_actions):
        step = len(earlier_actions) + 1
        if step > process.horizon:
            return 0.0
        action = _select_action(process, rule_texts, belief, earlier_actions)
        value = 0.0
        beliefs = defaultdict(lambda: defaultdict(float))
        for state, weight in belief.items():
            for probability, next_state, observation, reward in process.list_outcomes(dict(state), action):
                if probability:
                    value += weight * probability * reward
                    beliefs[observation][frozenset(next_state.items())] += weight * probability
        later_values = (compute_value(next_belief, [*earlier_actions, action]) for next_belief in beliefs.values())
        return value + process.discount * sum(later_values)

    return compute_value({frozenset(process.initial_state.items()): 1.0}, [])


def _select_action(process, rule_texts, belief, earlier_actions):
    reader = _ExpressionReader(belief, len(earlier_actions) + 1, process.members)
    state = dict(next(iter(belief)))
    action = {}
    for text in rule_texts:
        rule = _RULE_PATTERN.fullmatch(text)
        for member in _order_members(rule, reader):
            conditions = rule["condition"].replace("<i>", member).split(" and ") if rule["condition"] else []
            name, values = _list_values(rule["action"].replace("<i>", member), reader)
            if name not in action and all(map(reader.test_condition, conditions)):
                allowed = (
                    value for value in values if process.is_allowed(state, earlier_actions, action | {name: value})
                )
                if value := next(allowed, None):
                    action[name] = value
    return action


def _order_members(rule, reader):
    text = rule["members"] or "[]"
    first, separator, last = text.partition("..")
    members = list(map(str, range(int(first), int(last) + 1))) if separator else text[1:-1].split(", ")
    if rule["order"]:
        sign = -1 if rule["order"] == "highest" else 1
        members.sort(key=lambda member: sign * reader.compute_number(rule["key"].replace("<i>", member)))
    return members


def _list_values(text, reader):
    """Return the action's name, and the values to try in order."""
    name, _, value = text.partition(" = ")
    if match := re.fullmatch(r"min\((.*) - (.*), (\d+)\)", value):
        distance = reader.compute_number(match[1]) - reader.compute_number(match[2])
        return name, range(min(floor(distance), int(match[3])), 0, -1)
    return name, [int(value) if value.isdecimal() else value or True]


class _ExpressionReader(NamedTuple):
    belief: dict
    step: int
    members: list

    def test_condition(self, text):
        for symbol, compare in _COMPARISONS.items():
            if symbol in text:
                return compare(*map(self.compute_number, text.split(symbol)))
        return self.compute_number(text) > 0.5

    def compute_number(self, text):
        if text == "step":
            return self.step
        if re.fullmatch(r"[\d.]+", text):
            return float(text)
        if match := re.fullmatch(r"sum\(\[(.*)\]\)", text):
            return round(
                sum(self.compute_number(match[1].replace("<j>", member)) for member in self.members), _DECIMALS
            )
        if match := re.fullmatch(r"P?\((.*)\)", text):
            return self.compute_number(match[1])
        if " + " in text:
            return sum(map(self.compute_number, text.split(" + ")))
        total = sum(weight * _evaluate_state(text, dict(state)) for state, weight in self.belief.items())
        return round(total / sum(self.belief.values()), _DECIMALS)


def _evaluate_state(text, state):
    if text.startswith("not "):
        return not _evaluate_state(text.removeprefix("not "), state)
    name, _, labels = text.removeprefix("prev.").partition(" is ")
    if not labels:
        return state[name]
    words = labels.split()
    return (state[name] in words) != (words[0] in ("not", "neither"))
