"""Inspection and repair of components with hidden damage: the missions, and an independent NumPy simulator with rules.

The component is that of the example `maintenance`. In a fleet each failed component costs 100 a step, and each
inspection and each repair takes one crew for a step. In a k-out-of-n system only the system's failure costs. The
failure that costs is observed at once, unless the fleet has `hides_failures`.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from stratagem.agent import Mission, Report
from stratagem.agent.requests import StepActions
from stratagem.agent.runtime.arrays import Bools, Floats, Ints
from stratagem.simulations.controllers import Controller

HORIZON = 30
DISCOUNT = 0.95
INSPECTION_COST = 1
REPAIR_COST = 15
STATES = ("intact", "minor", "major", "failed")
FAILED = STATES.index("failed")
DETERIORATION = np.array([[0.88, 0.1, 0.02, 0], [0, 0.8, 0.17, 0.03], [0, 0, 0.7, 0.3], [0, 0, 0, 1]])
"""[state, next state] the probability, without a repair."""
CONFUSION = np.array([[0.85, 0.13, 0.02, 0], [0.15, 0.7, 0.15, 0], [0.03, 0.17, 0.8, 0], [0, 0, 0, 1]])
"""[state, reading] the probability."""
NO_READING = -1
NEVER = HORIZON + 1  # As an interval or an age.

_MAX_INSPECTION_INTERVAL = 8
_MAX_AGES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 13)
_FINAL_STEP_COUNTS = (0, 1, 2)


class System(NamedTuple):
    """A set of components.

    Attributes:
        component_count: Their number.
        failure_cost: The cost for each step, of a failed component or, with `min_working_count`, of a failed system.
        crew_count: The most inspections and repairs in one step, or None for no limit.
        min_working_count: The k of a k-out-of-n system, or None for a fleet.
        hides_failures: Whether only an inspection reveals a failure.
    """

    component_count: int
    failure_cost: float
    crew_count: int | None = None
    min_working_count: int | None = None
    hides_failures: bool = False


SYSTEMS = {
    "4-out-of-5": System(5, 300, min_working_count=4),
    "scarce": System(50, 100, crew_count=8),
    "moderate": System(50, 100, crew_count=15),
    "ample": System(50, 100, crew_count=50),
    "scarce-hidden": System(50, 100, crew_count=8, hides_failures=True),
    "moderate-hidden": System(50, 100, crew_count=15, hides_failures=True),
    "ample-hidden": System(50, 100, crew_count=50, hides_failures=True),
}


class Noise(NamedTuple):
    """Uniform numbers [step - 1, episode, component] for the `deterioration` and for the `readings`."""

    deterioration: Floats
    readings: Floats


class Observations(NamedTuple):
    """What a step reveals.

    Attributes:
        readings: [episode, component] the result of an inspection, or `NO_READING`.
        alarms: [episode, component] whether the component or, in a k-out-of-n system, the system is seen to be down.
    """

    readings: Ints
    alarms: Bools


class Commands(NamedTuple):
    """The `inspections` and the `repairs` [episode, component] of one step."""

    inspections: Bools
    repairs: Bools


class RuleParameters(NamedTuple):
    """The parameters of an inspect-and-repair rule.

    Attributes:
        inspection_interval: A component is due this many steps after its last inspection or repair.
        min_repair_reading: A component is repaired after a reading of this state or a worse one.
        max_age: It is repaired in any case this many steps after its last repair.
        final_step_count: In this many last steps, only the components that are known to have failed get a crew.
        is_staggered: Whether the first inspections are spread evenly over one interval.
    """

    inspection_interval: int
    min_repair_reading: int
    max_age: int
    final_step_count: int
    is_staggered: bool


TUNED_RULES = {
    "4-out-of-5": (
        RuleParameters(2, 2, NEVER, 0, is_staggered=False),
        RuleParameters(2, 2, NEVER, 1, is_staggered=False),
    ),
    "scarce": (RuleParameters(5, 1, NEVER, 0, is_staggered=True), RuleParameters(6, 3, 4, 2, is_staggered=True)),
    "moderate": (RuleParameters(3, 1, NEVER, 0, is_staggered=True), RuleParameters(3, 1, NEVER, 1, is_staggered=True)),
    "ample": (RuleParameters(3, 1, NEVER, 0, is_staggered=False), RuleParameters(3, 1, NEVER, 2, is_staggered=False)),
    "scarce-hidden": (RuleParameters(5, 1, NEVER, 0, is_staggered=True), RuleParameters(5, 2, 3, 1, is_staggered=True)),
    "moderate-hidden": (
        RuleParameters(3, 1, NEVER, 0, is_staggered=True),
        RuleParameters(3, 2, 5, 1, is_staggered=True),
    ),
    "ample-hidden": (
        RuleParameters(2, 1, NEVER, 0, is_staggered=False),
        RuleParameters(2, 1, NEVER, 1, is_staggered=False),
    ),
}
"""By system, the results of `tune_rule` without and with its extension."""

type BatchPolicy = Callable[[int, Observations], Commands]
"""Takes the step and the previous step's observations, and returns the commands."""


def build_mission(system: System) -> Mission:
    """Return the mission of `system`, with rewards and with the sensor as `seen`."""
    return Mission.parse(build_mission_data(system))


def build_mission_data(system: System) -> dict[str, Any]:
    """Return the source of `build_mission`."""
    uses = {} if system.crew_count is None else {"uses": {"crews": 1}}
    rules: list[dict[str, Any]] = [{"if": {"repair_<unit>": True}, "is": STATES[0]}]
    rules += [{"if": {"prev.damage_<unit>": state}, "p": row} for state, row in _name_rows(DETERIORATION).items()]
    alarm_name = "down_<unit>"
    alarm = {"value": "damage_<unit> == 'failed'", "seen": "never" if system.hides_failures else "after"}
    if system.min_working_count is not None:
        alarm_name = "down"
        alarm["value"] = f"sum([damage_<unit> != 'failed']) < {system.min_working_count}"
    return {
        "horizon": HORIZON,
        "discount": DISCOUNT,
        "sets": {"unit": f"1..{system.component_count}"},
        "resources": {} if system.crew_count is None else {"crews": system.crew_count},
        "actions": {"inspect_<unit>": uses, "repair_<unit>": uses},
        "effects": {
            "damage_<unit>": {
                "states": list(STATES),
                "rules": rules,
                "seen": {"when": {"inspect_<unit>": True}, "confusion": _name_rows(CONFUSION)},
            },
            alarm_name: alarm,
        },
        "rewards": {
            "failures": f"-{system.failure_cost} * sum([{alarm_name}])",
            "inspections": f"-{INSPECTION_COST} * sum([inspect_<unit>])",
            "repairs": f"-{REPAIR_COST} * sum([repair_<unit>])",
        },
    }


def _name_rows(matrix: Floats) -> dict[str, dict[str, float]]:
    """Return the positive entries of a `matrix` [state, state] by name."""
    return {
        state: {name: probability for name, probability in zip(STATES, row, strict=True) if probability}
        for state, row in zip(STATES, matrix.tolist(), strict=True)
    }


def sample_noise(system: System, episode_count: int, seed: int) -> Noise:
    """Return the random numbers of `episode_count` episodes."""
    return Noise(*np.random.default_rng(seed).random((2, HORIZON, episode_count, system.component_count)))


def simulate_costs(system: System, policy: BatchPolicy, noise: Noise) -> Floats:
    """Return the discounted cost [episode] of `policy`."""
    states = np.zeros(noise.readings.shape[1:], np.int64)
    observations = Observations(np.full(states.shape, NO_READING), np.zeros(states.shape, np.bool_))
    costs = np.zeros(len(states))
    for step in range(1, HORIZON + 1):
        inspections, repairs = policy(step, observations)
        assert system.crew_count is None or (inspections.sum(axis=1) + repairs.sum(axis=1)).max() <= system.crew_count
        states = np.where(repairs, 0, _sample_rows(DETERIORATION, states, noise.deterioration[step - 1]))
        readings = np.where(inspections, _sample_rows(CONFUSION, states, noise.readings[step - 1]), NO_READING)
        is_down = states == FAILED  # [episode, component], or [episode, 1] for a system
        if system.min_working_count is not None:
            is_down = (~is_down).sum(axis=1, keepdims=True) < system.min_working_count
        observations = Observations(readings, np.broadcast_to(is_down & (not system.hides_failures), states.shape))
        action_costs = INSPECTION_COST * inspections.sum(axis=1) + REPAIR_COST * repairs.sum(axis=1)
        costs += DISCOUNT ** (step - 1) * (system.failure_cost * is_down.sum(axis=1) + action_costs)
    return costs


def _sample_rows(matrix: Floats, rows: Ints, uniforms: Floats) -> Ints:
    """Return a column of the stochastic `matrix` for each of `rows`, by inverse transform sampling."""
    columns: Ints = (uniforms >= matrix.cumsum(axis=1).T[:-1, rows]).sum(axis=0)
    return columns


class InspectAndRepairRule:
    """Inspects at an interval, and repairs after a bad reading or at an age.

    A component's alarm counts as the reading `failed`. A system's alarm makes all inspections due.
    With too few crews, the repairs come first, the worst reading and then the oldest first. The inspections that are
    most overdue follow.
    """

    def __init__(self, system: System, parameters: RuleParameters, episode_count: int) -> None:
        shape = (episode_count, system.component_count)
        self._crew_count = system.crew_count or system.component_count
        self._is_fleet = system.min_working_count is None
        self._parameters = parameters
        self._last_readings = np.zeros(shape, np.int64)
        self._last_repair_steps = np.zeros(shape, np.int64)
        self._last_visit_steps = np.zeros(shape, np.int64)
        if parameters.is_staggered:
            self._last_visit_steps -= np.arange(system.component_count) % parameters.inspection_interval

    def __call__(self, step: int, observations: Observations) -> Commands:
        """Return the commands of `step`, given the `observations` of the previous one."""
        parameters = self._parameters
        readings = np.where(observations.alarms & self._is_fleet, FAILED, observations.readings)
        self._last_readings = np.where(readings == NO_READING, self._last_readings, readings)
        ages = step - self._last_repair_steps
        waiting_times = step - self._last_visit_steps
        needs_repair = (self._last_readings >= parameters.min_repair_reading) | (ages >= parameters.max_age)
        is_due = needs_repair | observations.alarms | (waiting_times >= parameters.inspection_interval)
        if step > HORIZON - parameters.final_step_count:
            is_due = self._last_readings == FAILED
        priorities = np.where(needs_repair, 2 * HORIZON * (1 + self._last_readings) + ages, waiting_times) * is_due
        is_visited = np.zeros_like(is_due)
        np.put_along_axis(is_visited, np.argsort(-priorities, kind="stable")[:, : self._crew_count], True, axis=1)
        is_visited &= is_due
        repairs = is_visited & needs_repair
        self._last_visit_steps[is_visited] = step
        self._last_repair_steps[repairs] = step
        self._last_readings[repairs] = 0
        return Commands(is_visited & ~repairs, repairs)


def evaluate_rule(system: System, parameters: RuleParameters, noise: Noise) -> Floats:
    """Return the cost [episode] of the rule with `parameters`."""
    return simulate_costs(system, InspectAndRepairRule(system, parameters, noise.readings.shape[1]), noise)


def tune_rule(system: System, noise: Noise, *, is_extended: bool) -> RuleParameters:
    """Return the best inspection interval and repair threshold and, if `is_extended`, age limit and final steps."""
    grid = product(
        (*range(1, _MAX_INSPECTION_INTERVAL + 1), NEVER),
        range(1, len(STATES)),
        (*_MAX_AGES, NEVER) if is_extended else (NEVER,),
        _FINAL_STEP_COUNTS if is_extended else (0,),
        (False, True),
    )
    return min(map(RuleParameters._make, grid), key=lambda parameters: evaluate_rule(system, parameters, noise).mean())


def adapt_controller(controller: Controller, system: System) -> BatchPolicy:
    """Return `controller`, for the mission of `system`, as the policy of a batch with one episode."""
    units = range(1, system.component_count + 1)
    alarm_names = [f"down_{unit}" if system.min_working_count is None else "down" for unit in units]
    executed_actions: list[StepActions] = []

    def select_commands(step: int, observations: Observations) -> Commands:
        if step > 1:
            reports = zip(units, observations.readings[0].tolist(), strict=True)
            observed = {f"damage_{unit}": STATES[reading] for unit, reading in reports if reading != NO_READING}
            if not system.hides_failures:
                alarms = zip(alarm_names, observations.alarms[0].tolist(), strict=True)
                observed |= {name: str(is_down).lower() for name, is_down in alarms}
            controller.observe(Report(step=step - 1, done=executed_actions[-1], observed=observed))
        act = controller.select_action(step)
        executed_actions.append(act)
        return Commands(*(np.array([[f"{verb}_{unit}" in act for unit in units]]) for verb in ("inspect", "repair")))

    return select_commands
