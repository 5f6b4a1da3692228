"""Equivalent spellings of the missions of `maintenance_fleets`, which must all get the same advice."""

import json
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple, override

from stratagem.agent import Report
from stratagem.agent.requests import StepActions
from stratagem.simulations.controllers import Controller

type MissionData = dict[str, Any]

_IDLE_STEP_COUNT = 8
_REWARD_PATTERN = re.compile(r"(?P<weight>\S+) \* sum\(\[(?P<node>\S+)\]\)")
_REVERSING_NAMES = {"damage": "wear", "down": "alarm", "inspect": "survey", "repair": "mend"}  # Of the sorted order.


class Spelling(NamedTuple):
    """A way to write a mission.

    Attributes:
        rewrite: Returns the mission in this spelling.
        names: By its own prefix, the prefix of each action or observed node whose name it changes.
    """

    rewrite: Callable[[MissionData], MissionData]
    names: Mapping[str, str]


def write_sensor_as_effect(data: MissionData) -> MissionData:
    """Replace the `seen` of the damage by an effect that has the reading."""
    data = deepcopy(data)
    damage = data["effects"]["damage_<unit>"]
    rules = [{"if": {"inspect_<unit>": False}, "is": "none"}]
    rules += [{"if": {"damage_<unit>": state}, "p": row} for state, row in damage["seen"]["confusion"].items()]
    data["effects"]["reading_<unit>"] = {"states": ["none", *damage["states"]], "rules": rules}
    damage["seen"] = "never"
    return data


def write_rewards_as_goals(data: MissionData) -> MissionData:
    """Replace the rewards and the discount by one weighted goal for each step."""
    data = deepcopy(data)
    discount = data.pop("discount")
    data["goals"] = [
        {"node": node, "at": step, "weight": weight * discount ** (step - 1)}
        for node, weight in _parse_rewards(data.pop("rewards")).items()
        for step in range(1, data["horizon"] + 1)
    ]
    return data | {"objective": "sum"}


def write_rewards_as_costs(data: MissionData) -> MissionData:
    """Replace the rewards on the actions by their `cost`."""
    data = deepcopy(data)
    for node, weight in _parse_rewards(
        {name: data["rewards"].pop(name) for name in ("inspections", "repairs")}
    ).items():
        data["actions"][node] = data["actions"][node] | {"cost": -weight}
    return data | {"cost_weight": 1}


def add_idle_steps(data: MissionData) -> MissionData:
    """Write the rewards as goals, and append steps without any."""
    return write_rewards_as_goals(data) | {"horizon": data["horizon"] + _IDLE_STEP_COUNT}


def reverse_node_order(data: MissionData) -> MissionData:
    """Reverse the order of the nodes, both in the file and by name."""
    data = data | {section: dict(reversed(data[section].items())) for section in ("actions", "effects")}
    pattern = rf"\b({'|'.join(_REVERSING_NAMES)})(?=_|\b)"
    renamed: MissionData = json.loads(re.sub(pattern, lambda match: _REVERSING_NAMES[match[0]], json.dumps(data)))
    return renamed


def _parse_rewards(rewards: Mapping[str, str]) -> dict[str, float]:
    """Return the weight of each node in `rewards`, which have the form `WEIGHT * sum([NODE])`."""
    matches = filter(None, map(_REWARD_PATTERN.fullmatch, rewards.values()))
    return {match["node"]: float(match["weight"]) for match in matches}


SPELLINGS = {
    "sensor as effect": Spelling(write_sensor_as_effect, {"damage": "reading"}),
    "goals": Spelling(write_rewards_as_goals, {}),
    "action costs": Spelling(write_rewards_as_costs, {}),
    "idle steps": Spelling(add_idle_steps, {}),
    "order and names": Spelling(reverse_node_order, _REVERSING_NAMES),
}


class RenamingController(Controller):
    """Presents a `controller` of a mission in some `spelling` as one of the original mission."""

    def __init__(self, controller: Controller, spelling: Spelling) -> None:
        self._controller = controller
        self._new_prefixes = spelling.names
        self._old_prefixes = {new: old for old, new in spelling.names.items()}

    @override
    def select_action(self, step: int) -> StepActions:
        return _rename_nodes(self._controller.select_action(step), self._old_prefixes)

    @override
    def observe(self, report: Report) -> Report:
        fields = {"done": report.done or {}, "observed": report.observed}
        renamed = {field: _rename_nodes(states, self._new_prefixes) for field, states in fields.items()}
        self._controller.observe(report.model_copy(update=renamed))
        return report


def _rename_nodes(states: Mapping[str, str], prefixes: Mapping[str, str]) -> dict[str, str]:
    """Return `states` with the part of each name before its underscore replaced according to `prefixes`."""
    parts = ((name.partition("_"), state) for name, state in states.items())
    return {prefixes.get(prefix, prefix) + separator + unit: state for (prefix, separator, unit), state in parts}
