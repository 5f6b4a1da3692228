"""A greedy heuristic for the multiple-choice multidimensional knapsack problem, after Toyoda (1975).

Each component starts with its option of the least usage. The change of one component's option with the highest gain
for each unit of additional usage is then applied, as long as one fits. Usage is relative to each slot's capacity.
"""

import numpy as np

from stratagem.agent.lookahead.decomposition.backups import RELATIVE_TIE_TOLERANCE
from stratagem.agent.runtime.arrays import Floats, Ints
from stratagem.agent.runtime.jit import kernel, subroutine

_MIN_AMOUNT = 1e-30  # Avoids a division by 0, and ranks the changes without additional usage first.


def select_options(values: Floats, usage: Floats, capacity: Floats) -> Ints:
    """Return the option [problem, component] of each component in a batch of problems.

    Args:
        values: [problem, component, option] the values. Minus infinity rules an option out, but not all of a component.
        usage: [component, option, slot] the demands.
        capacity: [problem, slot] the capacities. They are exceeded only if the options of the least usage do that.
    """
    options = np.where(values > -np.inf, usage.sum(axis=2), np.inf).argmin(axis=2)
    remaining = np.ascontiguousarray(capacity - usage[np.arange(len(usage)), options].sum(axis=1))
    weights = 1 / np.maximum(remaining, _MIN_AMOUNT)
    _improve_options(values, np.ascontiguousarray(usage), weights, remaining, options)
    return options


@kernel
def _improve_options(values: Floats, usage: Floats, weights: Floats, remaining: Floats, options: Ints) -> None:
    """Apply the greedy changes to `options` and to the `remaining` capacity. `weights` are [problem, slot]."""
    for problem in range(len(values)):
        while True:
            best_efficiency = 0.0
            best_component = -1
            best_option = -1
            for component in range(values.shape[1]):
                current = options[problem, component]
                current_value = values[problem, component, current]
                for option in range(values.shape[2]):
                    gain = values[problem, component, option] - current_value
                    if gain > RELATIVE_TIE_TOLERANCE * abs(current_value):
                        amount = _weigh_change(usage[component], current, option, weights[problem], remaining[problem])
                        if gain / amount > best_efficiency:
                            best_efficiency = gain / amount
                            best_component = component
                            best_option = option
            if best_component < 0:
                break
            previous_usage = usage[best_component, options[problem, best_component]]
            for slot in range(len(previous_usage)):
                remaining[problem, slot] -= usage[best_component, best_option, slot] - previous_usage[slot]
            options[problem, best_component] = best_option


@subroutine
def _weigh_change(usage: Floats, current: int, option: int, weights: Floats, remaining: Floats) -> float:
    """Return the weighted additional `usage` [option, slot] of `option` over `current`; infinite if it does not fit."""
    amount = _MIN_AMOUNT
    for slot in range(len(weights)):
        increase = usage[option, slot] - usage[current, slot]
        if increase > 0:
            amount += increase * weights[slot] if increase <= remaining[slot] else np.inf
    return amount
