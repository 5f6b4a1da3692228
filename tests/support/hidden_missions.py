"""Missions with hidden Markov chains, whose exact posteriors `forward_oracle` computes."""

import numpy as np

from stratagem.agent import parse_mission
from stratagem.simulations import World
from tests.support.filter_driver import build_reports
from tests.support.forward_oracle import FALSE_ALARM_RATE, HIT_RATE, MISSING, REPAIR_PROBABILITY


def build_unit_mission(
    unit_count,
    horizon,
    onset_rules,
    *,
    parameters="{}",
    causes="",
    hit_rate=HIT_RATE,
    false_alarm_rate=FALSE_ALARM_RATE,
    has_memory=True,
    goals="goals: [{node: bad_1, is: false}]",
):
    """Return a mission with the hidden nodes `bad_1`, `bad_2`, ... and their alarms. Strings are YAML fragments."""
    memory_rule = f"{{if: {{prev.bad_<u>: true}}, p: {1 - REPAIR_PROBABILITY}}}, " if has_memory else ""
    return parse_mission(f"""
        horizon: {horizon}
        sets: {{u: 1..{unit_count}}}
        parameters: {parameters}
        effects:
          {causes}
          bad_<u>: {{seen: never, rules: [{memory_rule}{onset_rules}]}}
          alarm_<u>: {{rules: [{{if: {{bad_<u>: true}}, p: {hit_rate}}}, {{p: {false_alarm_rate}}}]}}
        {goals}
    """)


def build_two_cause_mission(unit_count, horizon):
    """Return units whose onset depends on two hidden, constant causes."""
    causes = """
          hot: {initial: 0.3, seen: never, rules: [{keep: true}]}
          damp: {initial: 0.6, seen: never, rules: [{keep: true}]}
          both: {seen: never, rules: [{if: {hot: true, damp: true}, p: 1}, {p: 0}]}
    """
    rules = "{if: {both: true}, p: 0.3}, {if: {hot: true}, p: 0.06}, {if: {damp: true}, p: 0.1}, {p: 0.02}"
    return build_unit_mission(unit_count, horizon, rules, causes=causes)


def build_switching_cause_mission(unit_count, horizon, has_memory=True):
    """Return units whose onset depends on a hidden Markov chain, so that all of them become dependent."""
    cause = "storm: {seen: never, rules: [{if: {prev.storm: true}, p: 0.8}, {p: 0.1}]}"
    rules = "{if: {storm: true}, p: 0.4}, {p: 0.01}"
    return build_unit_mission(unit_count, horizon, rules, causes=cause, has_memory=has_memory)


def build_reading_reports(readings):
    """Return one report for each step of `readings` [step, unit]."""
    return build_reports(
        {f"alarm_{unit}": bool(reading) for unit, reading in enumerate(step_readings, 1) if reading != MISSING}
        for step_readings in readings
    )


def get_unit_probabilities(states, unit_count):
    """Return the probability that each unit is bad, from marginals by node and state name."""
    return [states[f"bad_{unit}"]["true"] for unit in range(1, unit_count + 1)]


def build_wear_mission(onset, hit_rate, horizon=1000):
    """Return a single unit, `worn` with the alarm `noise`, whose parameters `onset` and `hit` are YAML fragments."""
    return parse_mission(f"""
        horizon: {horizon}
        parameters: {{onset: {onset}, hit: {hit_rate}}}
        effects:
          worn: {{seen: never, rules: [{{if: {{prev.worn: true}}, p: 0.8}}, {{p: onset}}]}}
          noise: {{rules: [{{if: {{worn: true}}, p: hit}}, {{p: 0.1}}]}}
        goals: [{{node: worn}}]
    """)


def get_wear_readings(reports):
    """Return the readings [step, 1] in the reports of a wear mission."""
    return np.array([[report.observed["noise"] == "true"] for report in reports], int)


def build_event_mission(prior):
    """Return a mission with only the observable event `a`, whose probability is the YAML fragment `prior`."""
    return parse_mission(f"{{horizon: 200, events: {{a: {{p: {prior}}}}}, goals: [{{node: a}}]}}")


def simulate_idle_reports(mission, seed):
    """Return the reports of one simulated episode without actions."""
    world = World(mission, np.random.default_rng(seed))
    return [world.advance({}) for _ in range(mission.horizon)]
