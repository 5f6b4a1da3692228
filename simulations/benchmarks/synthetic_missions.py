"""Seeded missions with other structures than the campaigns, to check that the search is not tuned to one family."""

import random
from collections.abc import Callable
from itertools import product
from typing import Any

MissionData = dict[str, Any]


def _sample_beta_prior(rng: random.Random, min_mean: float, max_mean: float) -> MissionData:
    mean = rng.uniform(min_mean, max_mean)
    concentration = rng.uniform(8, 30)
    return {"beta": [round(mean * concentration, 2), round((1 - mean) * concentration, 2)]}


def _sample_schedule(rng: random.Random) -> MissionData:
    first_step = rng.randint(1, 16)
    length = rng.randint(1, 5)
    return {"at": list(range(first_step, first_step + length)), "cost": length + rng.randint(1, 4)}


def generate_promotions(seed: int, promotion_count: int = 40) -> MissionData:
    """Return promotions that each run on one of six schedules, and may win some of twelve markets."""
    rng = random.Random(seed)
    market_count = 12
    actions = {
        f"ad_{index}": {"schedules": {f"s{option}": _sample_schedule(rng) for option in range(6)}, "uses": {"slots": 1}}
        for index in range(promotion_count)
    }
    effects = {}
    for market in range(market_count):
        causes: MissionData = {name: _sample_beta_prior(rng, 0.05, 0.35) for name in rng.sample(list(actions), 6)}
        causes |= {f"prev.won_{market}": 0.9, f"prev.won_{(market + 1) % market_count}": 0.08}
        effects[f"won_{market}"] = {"noisy_or": {"causes": causes}}
    return {
        "horizon": 20,
        "budget": 3 * promotion_count,
        "resources": {"slots": 4},
        "actions": actions,
        "effects": effects,
        "goals": [{"node": name, "at": [10, 20], "weight": rng.randint(1, 5)} for name in effects],
        "objective": "sum",
    }


def generate_project(seed: int, job_count: int = 30) -> MissionData:
    """Return a resource-constrained project: jobs with durations and predecessors, which may fail."""
    rng = random.Random(seed)
    actions = {}
    effects = {}
    for job in range(job_count):
        predecessors = rng.sample(range(max(0, job - 8), job), min(job, rng.randint(0, 2)))
        demands = {"crews": rng.randint(1, 2), "steel": rng.randint(0, 2)}
        after = [f"job_{predecessor}" for predecessor in predecessors]
        actions[f"job_{job}"] = {"duration": rng.randint(1, 4), "after": after, "uses": demands}
        finished = {f"finished.job_{job}": True, f"prev.done_{job}": False}
        effects[f"done_{job}"] = {
            "rules": [
                {"if": finished | {"rain": True}, "p": 0.4},
                {"if": finished, "p": _sample_beta_prior(rng, 0.7, 0.95)},
                {"keep": True},
            ]
        }
    return {
        "horizon": 30,
        "resources": {"crews": 4, "steel": {"stock": 12, "deliveries": {10: 12, 20: 12}}},
        "actions": actions,
        "events": {"rain": {"p": {"by_step": [round(rng.uniform(0, 0.8), 2) for _ in range(30)]}}},
        "effects": effects,
        "goals": [{"node": f"done_{job}", "weight": rng.randint(1, 1 + job)} for job in range(job_count)],
        "objective": "sum",
    }


def generate_tanks(seed: int, tank_count: int = 8) -> MissionData:
    """Return multi-state nodes: tanks of eight levels that drain at random, and are filled at one of three rates."""
    rng = random.Random(seed)
    levels = [f"l{level}" for level in range(8)]
    rates = {"off": 0, "low": 1, "mid": 2, "high": 4}
    effects = {}
    for tank in range(tank_count):
        drain_probability = rng.uniform(0.3, 0.8)
        table: list[dict[str, float]] = []
        for level, rate, evaporation in product(range(len(levels)), rates.values(), (0, 1)):
            filled_level = min(level + rate, len(levels) - 1)
            drained_level = max(filled_level - 1 - evaporation, 0)
            if drained_level < filled_level:
                table.append({levels[filled_level]: 1 - drain_probability, levels[drained_level]: drain_probability})
            else:
                table.append({levels[filled_level]: 1})
        parents = [f"prev.tank_{tank}", f"fill_{tank}", "heat"]
        effects[f"tank_{tank}"] = {"states": levels, "initial": "l4", "parents": parents, "table": table}
    fill_action = {
        "states": list(rates),
        "uses": {"water": {state: rate for state, rate in rates.items() if rate}},
        "cost": {"low": 2, "mid": 3, "high": 4},
    }
    return {
        "horizon": 20,
        "resources": {"water": 6},
        "actions": {f"fill_{tank}": fill_action for tank in range(tank_count)},
        "events": {"heat": {"p": {"uniform": [0.2, 0.5]}}},
        "effects": effects,
        "goals": [{"node": name, "is": levels[2:7], "at": "1..20"} for name in effects],
        "objective": "sum",
        "cost_weight": 0.1,
    }


def generate_production_line(seed: int, horizon: int = 400) -> MissionData:
    """Return a long horizon: four machines in series, and one mechanic."""
    rng = random.Random(seed)
    machines = range(4)
    effects = {}
    for machine in machines:
        rules: list[MissionData] = [
            {"if": {f"mend_{machine}": True}, "p": 0.95},
            {"if": {f"prev.up_{machine}": False}, "is": False},
        ]
        if machine > 0:
            rules.append({"if": {f"prev.up_{machine - 1}": False}, "p": 0.9})
        rules.append({"p": rng.uniform(0.96, 0.995)})
        effects[f"up_{machine}"] = {"initial": True, "rules": rules}
    return {
        "horizon": horizon,
        "resources": {"mechanic": 1},
        "actions": {f"mend_{machine}": {"cost": 1, "uses": {"mechanic": 1}} for machine in machines},
        "effects": effects,
        "goals": [{"node": name, "at": f"1..{horizon}"} for name in effects],
        "objective": "sum",
        "cost_weight": 1,
    }


def generate_raids(seed: int, site_count: int = 16) -> MissionData:
    """Return tight chance constraints: each raid may set off an alarm, whose probability is bounded at every step."""
    rng = random.Random(seed)
    sites = range(site_count)
    causes = {f"raid_{site}": round(rng.uniform(0.01, 0.08), 3) for site in sites}
    causes |= {f"prev.taken_{site}": 0.004 for site in sites}
    effects: MissionData = {
        "noise": {"noisy_or": {"causes": causes | {"prev.alarm": 0.8}}},
        "alarm": {"rules": [{"if": {"noise": False}, "p": 0}, {"if": {"calm": True}, "p": 0.3}, {"p": 1}]},
    }
    for site in sites:
        effects[f"taken_{site}"] = {
            "rules": [
                {"if": {f"prev.taken_{site}": True}, "p": 1},
                {"if": {f"raid_{site}": False}, "p": 0},
                {"if": {"prev.alarm": True}, "p": 0.1},
                {"p": _sample_beta_prior(rng, 0.4, 0.9)},
            ]
        }
    return {
        "horizon": 12,
        "actions": {f"raid_{site}": {} for site in sites} | {"calm": {"max_times": 3}},
        "effects": effects,
        "goals": [{"node": f"taken_{site}", "weight": rng.randint(1, 9)} for site in sites],
        "constraints": [{"node": "alarm", "at": "1..12", "max": 0.1}],
        "objective": "sum",
    }


def generate_combination_lock(seed: int, length: int = 10, success_probability: float = 0.9) -> MissionData:
    """Return a sparse reward: `length` keys of three times as many must be turned in order, one at each step."""
    keys = range(3 * length)
    combination = random.Random(seed).sample(keys, length)
    effects = {}
    for position, key in enumerate(combination):
        condition = {f"key_{key}": True}
        if position > 0:
            condition[f"prev.open_{position - 1}"] = True
        jamming_keys = [other for other in keys if other % length == position and other not in combination]
        jam_rules = [{"if": {f"key_{other}": True}, "is": False} for other in jamming_keys]
        effects[f"open_{position}"] = {
            "rules": [*jam_rules, {"if": condition, "p": success_probability}, {"keep": True}]
        }
    return {
        "horizon": length + 2,
        "budget": length,
        "resources": {"hands": 1},
        "actions": {f"key_{key}": {"cost": 1, "uses": {"hands": 1}} for key in keys},
        "effects": effects,
        "goals": [{"node": f"open_{length - 1}"}],
    }


GENERATORS: dict[str, Callable[[int], MissionData]] = {
    "promotions": generate_promotions,
    "project": generate_project,
    "tanks": generate_tanks,
    "production line": generate_production_line,
    "raids": generate_raids,
    "combination lock": generate_combination_lock,
}
