"""Missions with few states whose optimal costs are published, or follow from a short value iteration."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import poisson

from stratagem.agent import Mission

MAX_STOCK = 45
MAX_ORDER = 15
MAX_DEMAND = 25
MEAN_DEMAND = 5
INITIAL_STOCK = 10

_DAMAGE_STATES = ("intact", "minor", "major", "failed")
_DETERIORATION = ((0.88, 0.1, 0.02, 0), (0, 0.8, 0.17, 0.03), (0, 0, 0.7, 0.3), (0, 0, 0, 1))
_CONFUSION = ((0.85, 0.13, 0.02, 0), (0.15, 0.7, 0.15, 0), (0.03, 0.17, 0.8, 0), (0, 0, 0, 1))
_VALUE_TOLERANCE = 1e-10


def create_inventory_mission(
    lead_time: int, penalty: float, discount: float, horizon: int | str = "ongoing"
) -> Mission:
    """Return the lost-sales inventory of Zipkin (2008), in which an order arrives after `lead_time` steps."""
    pipeline = [f"ordered_{age}" for age in range(lead_time)]
    sources = ["order", *(f"prev.{name}" for name in pipeline)]
    effects: dict[str, Any] = {
        name: {"range": f"0..{MAX_ORDER}", "value": source} for name, source in zip(pipeline, sources, strict=False)
    }
    available = f"prev.stock + {sources[-1]}"
    stock = f"clip({available} - demand, 0, {MAX_STOCK})"
    return Mission.parse(
        {
            "horizon": horizon,
            "discount": discount,
            "actions": {
                "order": {"range": f"0..{MAX_ORDER}", "legal": f"prev.stock + {' + '.join(sources)} <= {MAX_STOCK}"}
            },
            "events": {"demand": {"range": f"0..{MAX_DEMAND}", "value": f"min(poisson({MEAN_DEMAND}), {MAX_DEMAND})"}},
            "effects": effects | {"stock": {"range": f"0..{MAX_STOCK}", "initial": INITIAL_STOCK, "value": stock}},
            "rewards": {"holding": "-stock", "lost_sales": f"-{penalty} * max(demand - ({available}), 0)"},
        }
    )


def back_up_inventory_values(values: NDArray[np.float64], penalty: float) -> NDArray[np.float64]:
    """Return the action values [available stock, *later arrivals, order], given the next `values` without the order."""
    demands = np.arange(MAX_DEMAND + 1)
    probabilities = poisson.pmf(demands, MEAN_DEMAND)
    probabilities[-1] += poisson.sf(MAX_DEMAND, MEAN_DEMAND)
    stocks = np.arange(MAX_STOCK + 1)[:, None]
    leftovers = (stocks - demands).clip(0)  # [stock, demand]
    rewards = -(leftovers + penalty * (demands - stocks).clip(0)) @ probabilities
    leftover_probabilities = (leftovers[:, None] == stocks) @ probabilities  # [stock, leftover]
    after_arrival = values[(stocks + np.arange(MAX_ORDER + 1)).clip(max=MAX_STOCK)]  # [leftover, arrival, …]
    action_values = np.tensordot(leftover_probabilities, after_arrival, 1)
    action_values += rewards.reshape(-1, *[1] * values.ndim)
    inventory_positions = sum(np.indices(action_values.shape, np.int8, sparse=True))
    return np.where(inventory_positions <= MAX_STOCK, action_values, -np.inf)


def compute_inventory_action_values(penalty: float, discount: float, lead_time: int = 1) -> NDArray[np.float64]:
    """Return the optimal result of `back_up_inventory_values`. At a `discount` of 1, up to a constant."""
    values = np.zeros((MAX_STOCK + 1, *[MAX_ORDER + 1] * (lead_time - 1)))
    while True:
        action_values = back_up_inventory_values(discount * values, penalty)
        best_values = action_values.max(axis=-1)
        best_values -= best_values.flat[0] if discount == 1 else 0
        best_values[np.isinf(best_values)] = 0  # No legal order leads to these states.
        if np.allclose(best_values, values, rtol=0, atol=_VALUE_TOLERANCE):
            return action_values
        values = best_values


def create_maintenance_mission(required_count: int, component_count: int, downtime_cost: float) -> Mission:
    """Return 30 steps of inspection and repair of a k-out-of-n system with hidden damage."""

    def name_probabilities(row: tuple[float, ...]) -> dict[str, float]:
        return dict(zip(_DAMAGE_STATES, row, strict=True))

    rules = [
        {"if": {"prev.damage_<unit>": state}, "p": name_probabilities(row)}
        for state, row in zip(_DAMAGE_STATES, _DETERIORATION, strict=True)
    ]
    confusion = dict(zip(_DAMAGE_STATES, map(name_probabilities, _CONFUSION), strict=True))
    return Mission.parse(
        {
            "horizon": 30,
            "discount": 0.95,
            "sets": {"unit": f"1..{component_count}"},
            "actions": {"inspect_<unit>": {}, "repair_<unit>": {}},
            "effects": {
                "damage_<unit>": {
                    "states": list(_DAMAGE_STATES),
                    "rules": [{"if": {"repair_<unit>": True}, "is": "intact"}, *rules],
                    "seen": {"when": {"inspect_<unit>": True}, "confusion": confusion},
                },
                "down": {"value": f"sum([damage_<unit> != 'failed']) < {required_count}"},
            },
            "rewards": {
                "downtime": f"-{downtime_cost} * down",
                "inspections": "-sum([inspect_<unit>])",
                "repairs": "-15 * sum([repair_<unit>])",
            },
        }
    )
