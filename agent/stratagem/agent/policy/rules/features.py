"""Builds the features that conditions read: observed states, probabilities, integers, their sums, and the step."""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations
from math import ceil
from typing import NamedTuple

from stratagem.agent.model.nodes import BOOLEAN_STATES, PREVIOUS_PREFIX, Node
from stratagem.agent.policy.rules.language import MEMBER_PLACEHOLDER, Feature, Quantity, Term

_TAIL_THRESHOLDS = (0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.12, 0.15)
_PROBABILITY_THRESHOLDS = (*_TAIL_THRESHOLDS, *(index / 20 for index in range(4, 19)), 0.93, 0.95, 0.97, 0.98, 0.99)
_BOOLEAN_THRESHOLDS = (0.5,)
_MAX_THRESHOLD_COUNT = 1024
_MAX_ORDERED_STATE_COUNT = 8  # With more states, a condition names only one.
_MAX_COMBINED_AMOUNT_COUNT = 5  # With more integer nodes, only their total is a feature.
_OTHER_PLACEHOLDER = "<j>"


class Source(NamedTuple):
    """A node that a rule may read, or one for each member of a family.

    Attributes:
        text: The node's name or pattern.
        nodes: [member] the nodes, which have equal states.
        lag: As in `Term`.
        is_known: Whether the agent knows their states.
    """

    text: str
    nodes: tuple[Node, ...]
    lag: int
    is_known: bool


def create_step_feature(horizon: int) -> Feature:
    """Return the number of the current step."""
    return Feature("step", ((),), _list_integer_thresholds(1, horizon))


def list_features(sources: Sequence[Source]) -> list[Feature]:
    """Return the features of each of `sources`, which have the same members, and the sums of the integer ones."""
    features = [feature for source in sources for feature in _iterate_source_features(source)]
    amounts = [feature for feature in features if feature.is_amount]
    sizes = range(2, len(amounts) + 1) if len(amounts) <= _MAX_COMBINED_AMOUNT_COUNT else (len(amounts),)
    return features + [_add_amounts(group) for size in sizes for group in combinations(amounts, size)]


def sum_over_members(feature: Feature) -> Feature:
    """Return the total of a family's `feature` over all members."""
    quantity = tuple(chain(*feature.quantities))
    text = f"sum([{feature.text.replace(MEMBER_PLACEHOLDER, _OTHER_PLACEHOLDER)}])"
    return Feature(text, (quantity,), _list_sum_thresholds(feature, quantity))


def sum_over_parents(feature: Feature, parents: Sequence[Sequence[int]]) -> Feature:
    """Return the total of a family's `feature` over the other members `parents` [member] of each member."""
    (own_term,) = feature.quantities[0]
    zero: Quantity = (own_term._replace(weights=(0.0,) * len(own_term.weights)),)
    quantities = tuple(tuple(chain(*map(feature.get_quantity, members))) or zero for members in parents)
    summand = feature.text.replace(MEMBER_PLACEHOLDER, _OTHER_PLACEHOLDER)
    text = f"sum([{summand} for each parent {_OTHER_PLACEHOLDER} of {MEMBER_PLACEHOLDER}])"
    return Feature(text, quantities, _list_sum_thresholds(feature, max(quantities, key=len)))


def _iterate_source_features(source: Source) -> Iterator[Feature]:
    """Yield the value of an integer source, and the tests of single states and of the last few."""
    node = source.nodes[0]
    name = PREVIOUS_PREFIX * source.lag + source.text
    state_count = len(node.states)

    def create_quantities(weights: Sequence[float]) -> tuple[Quantity, ...]:
        return tuple((Term(member.name, source.lag, tuple(weights)),) for member in source.nodes)

    if node.is_integer:
        values = [float(state) for state in node.states]
        thresholds = _list_integer_thresholds(int(values[0]), int(values[-1]))
        yield Feature(name if source.is_known else f"E[{name}]", create_quantities(values), thresholds, is_amount=True)
        if source.is_known or state_count > _MAX_ORDERED_STATE_COUNT:
            return
    subsets = [range(state, state + 1) for state in range(state_count == len(BOOLEAN_STATES), state_count)]
    if state_count <= _MAX_ORDERED_STATE_COUNT:
        subsets += [range(first, state_count) for first in range(2, state_count - 1)]
    for subset in subsets:
        text, negated_text = _format_state_test(name, node, subset)
        quantities = create_quantities([float(state in subset) for state in range(state_count)])
        if source.is_known:
            yield Feature(text, quantities, _BOOLEAN_THRESHOLDS, negated_text)
        else:
            yield Feature(f"P({text})", quantities, _PROBABILITY_THRESHOLDS)


def _format_state_test(name: str, node: Node, states: range) -> tuple[str, str]:
    """Return the expression for `name` being in one of `states`, and its negation."""
    if node.states == BOOLEAN_STATES:
        return name, f"not {name}"
    labels = [node.states[state] for state in states]
    negation = f"neither {' nor '.join(labels)}" if len(labels) > 1 else f"not {labels[0]}"
    return f"{name} is {' or '.join(labels)}", f"{name} is {negation}"


def _add_amounts(features: Sequence[Feature]) -> Feature:
    quantities = tuple(tuple(chain(*parts)) for parts in zip(*(item.quantities for item in features), strict=True))
    text = " + ".join(feature.text for feature in features)
    return Feature(text, quantities, _list_integer_thresholds(*_find_range(quantities[0])), is_amount=True)


def _list_sum_thresholds(summand: Feature, quantity: Quantity) -> tuple[float, ...]:
    """Return the thresholds of the `quantity` that sums several members' `summand`."""
    low, high = _find_range(quantity)
    if summand.thresholds == _PROBABILITY_THRESHOLDS:
        return (*_PROBABILITY_THRESHOLDS, *(doubled / 2 for doubled in range(2, 2 * high)))
    return _list_integer_thresholds(low, high)


def _find_range(quantity: Quantity) -> tuple[int, int]:
    return int(sum(min(term.weights) for term in quantity)), int(sum(max(term.weights) for term in quantity))


def _list_integer_thresholds(low: int, high: int) -> tuple[float, ...]:
    """Return evenly spaced integers from `low` to `high`."""
    return tuple(map(float, range(low, high + 1, ceil((high - low + 1) / _MAX_THRESHOLD_COUNT))))
