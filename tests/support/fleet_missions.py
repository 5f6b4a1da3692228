"""Random weakly coupled missions: machines with hidden wear, which share crews, parts, a budget and the weather."""

import numpy as np

from stratagem.agent import Mission


def generate_fleet_data(seed, machine_count, horizon, *, is_coupled=True):
    """Return a mission in which the seed selects the probabilities, the kind of weather and the limits."""
    rng = np.random.default_rng(seed)
    kinds = [{"wear": round(rng.uniform(0.2, 0.5), 2), "earns": int(rng.integers(6, 12))} for _ in range(2)]
    repair = [
        {},
        {"duration": 2},
        {"max_times": 1},
        {"after": "inspect_<machine>"},
        {"legal": "not prev.running_<machine>"},
        {"requires": {"prev.running_<machine>": False}},
    ][seed % 6]
    weather = [{"p": 0}, {"p": 0.4, "seen": "before"}, {"p": {"by_step": [0.2, 0.6]}}, {"p": 0}][seed % 4]
    data = {
        "horizon": horizon,
        "discount": [1, 0.9][seed % 2],
        "sets": {"machine": {f"m{index}": kinds[index % 2] for index in range(machine_count)}},
        "actions": {"inspect_<machine>": {"cost": 0.2}, "repair_<machine>": {"cost": 2, **repair}},
        "events": {"rain": weather},
        "effects": {
            "worn_<machine>": {
                "initial": 0.4,
                "seen": {"when": {"inspect_<machine>": True}, "accuracy": 0.9},
                "rules": [
                    {"if": {"finished.repair_<machine>": True, "rain": False}, "is": False},
                    {"if": {"prev.worn_<machine>": False}, "p": "<machine.wear>"},
                    {"keep": True},
                ],
            },
            "running_<machine>": {"rules": [{"if": {"worn_<machine>": True}, "p": 0.4}, {"p": 0.9}]},
        },
        "objective": "sum",
        "cost_weight": 1,
        "goals": [{"node": "running_<machine>", "at": "all", "weight": "<machine.earns>"}],
        "rewards": {"rent": "1 - rain"},
    }
    if is_coupled:
        data["resources"] = {
            "crews": max(machine_count // 3, 1),
            "parts": {"stock": machine_count, "deliveries": {3: 2}},
        }
        data["actions"]["inspect_<machine>"]["uses"] = {"crews": 1}
        data["actions"]["repair_<machine>"]["uses"] = {"crews": 1, "parts": 1}
        if seed % 5 < 2:
            data["budget"] = 2.2 * machine_count
    return data


def generate_fleet(seed, machine_count, horizon, *, is_coupled=True):
    """Return the mission of `generate_fleet_data`."""
    return Mission.parse(generate_fleet_data(seed, machine_count, horizon, is_coupled=is_coupled))
