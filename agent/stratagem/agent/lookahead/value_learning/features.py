"""The inputs of the value function, which describe an afterstate.

They are the marginals of everything that a later step reads, the choices of the actions that control a sensor, the
used fraction of each limit that spans steps, and functions of the time until the last reward. Each has a name that
depends only on the mission, so that a saved network can be matched to them.
"""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.value_learning.information import InformationStructure
from stratagem.agent.lookahead.value_learning.layout import RowLayout
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.runtime.arrays import Floats

_TIME_CONSTANTS = (3.0, 10.0)  # Steps, of the features that decay with the remaining time.


class Accumulator(NamedTuple):
    """A feature that sums an amount over all starts so far.

    Attributes:
        name: The feature's name.
        row: Its row.
        amounts: What one start adds, by (action, choice).
    """

    name: str
    row: int
    amounts: dict[tuple[int, int], float]


class FeatureSet:
    """The features of a mission.

    Attributes:
        rows: The row of each feature, by its name.
        accumulators: The features that the actions increase.
        time_rows: The rows of the features of the remaining time.
        time_values: [step, time feature] their values.
        row_count: The end of the layout's rows and of those that it adds.
    """

    def __init__(self, model: CompiledMission, information: InformationStructure, layout: RowLayout) -> None:
        slots = [(node, lag) for node, max_lag in layout.max_lags.items() for lag in range(max_lag)]
        slots += [(action, 0) for action in _find_sensing_actions(model, information, layout)]
        self.rows: dict[str, int] = {}
        for node, lag in dict.fromkeys(slots):
            name = f"#{node}" if model.nodes[node].kind == "auxiliary" else model.nodes[node].name
            for state, row in list(enumerate(layout.planes[node, lag]))[1:]:
                self.rows[f"{model.nodes[node].kind} {name}, lag {lag}, state {state}"] = row

        self.row_count = layout.row_count
        self.accumulators = [
            Accumulator(name, self._add_row(name), amounts) for name, amounts in _list_limits(model, layout).items()
        ]
        remaining_steps = (layout.last_reward_step - np.arange(model.horizon + 1)).clip(0)
        time_features = {"remaining steps": remaining_steps / layout.last_reward_step}
        time_features |= {f"end within {steps:g} steps": np.exp(-remaining_steps / steps) for steps in _TIME_CONSTANTS}
        self.time_rows = [self._add_row(name) for name in time_features]
        self.time_values: Floats = np.column_stack(list(time_features.values()))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names, in the order of the network's inputs."""
        return tuple(self.rows)

    def _add_row(self, name: str) -> int:
        """Allocate the row of the derived feature `name`."""
        self.rows[name] = self.row_count
        self.row_count += 1
        return self.rows[name]


def _find_sensing_actions(model: CompiledMission, information: InformationStructure, layout: RowLayout) -> list[int]:
    """Return the actions that affect a sensor of hidden state other than through a node that a later step reads."""
    if information.known_nodes.issuperset(layout.max_lags):
        return []
    sensors = {node for sensor in information.sensors.values() for node in sensor.nodes}
    sensors = sensors.intersection(layout.nodes).difference(layout.max_lags, layout.reward_nodes)
    return sorted(find_step_ancestors(model, sensors, boundary=layout.max_lags).intersection(layout.actions))


def _list_limits(model: CompiledMission, layout: RowLayout) -> dict[str, dict[tuple[int, int], float]]:
    """Return, for each limit across steps, the fraction of it that each (action, choice) uses."""
    actions = model.actions
    stock_totals = actions.resources.compute_stock_totals()
    limits: dict[str, dict[tuple[int, int], float]] = defaultdict(dict)
    for action in layout.actions:
        spec = actions.specs[action]
        for choice in spec.start_choices:
            if 0 < actions.cost_budget < np.inf and spec.costs[choice]:
                limits["used budget"][action, choice] = spec.costs[choice] / actions.cost_budget
            if actions.is_predecessor[action]:
                limits[f"starts of {actions.names[action]}"][action, choice] = 1.0
            elif 0 < spec.max_times < len(spec.allowed_steps):
                limits[f"starts of {actions.names[action]}"][action, choice] = 1 / spec.max_times
            for name, amount in spec.resource_demands[choice].items():
                if stock_totals.get(name):
                    limits[f"used stock of {name}"][action, choice] = amount / stock_totals[name]
    return limits
