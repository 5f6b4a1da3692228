"""Small missions in which a closed-loop policy beats every open-loop plan, and a generator of random POMDPs."""

import math
import random

from stratagem.agent import Mission
from tests.support import enumeration_oracle
from tests.support.random_missions import generate_mission

# Replace COST. Sensing raises the expected reward from 0.5 to 0.9.
SENSING = """
    horizon: 2
    objective: sum
    cost_weight: 1
    resources: {legs: 1}
    actions: {look: {cost: COST, at: 1}, left: {at: 2, uses: {legs: 1}}, right: {at: 2, uses: {legs: 1}}}
    effects:
      gold_left: {initial: 0.5, rules: [{keep: true}], seen: {when: {look: true}, accuracy: 0.9}}
      rich:
        rules: [{if: {left: true, gold_left: true}, p: 1}, {if: {right: true, gold_left: false}, p: 1}, {p: 0}]
    goals: [{node: rich}]
"""
# Sailing at once succeeds with probability 0.6. Waiting for calm weather succeeds with 1 − 0.4².
WAITING = """
    horizon: 3
    objective: sum
    actions: {sail: {max_times: 1}}
    events: {calm: {p: 0.6, seen: before}}
    effects: {across: {rules: [{if: {sail: true, calm: true}, p: 1}, {keep: true}]}}
    goals: [{node: across, at: 1, weight: 0.05}, {node: across, at: 3}]
"""
# An open-loop plan pays for all retries, so buying looks better: 1 − 0.45 against 0.75 − 0.3 or 0.875 − 0.45.
RETRYING = """
    horizon: 3
    objective: sum
    cost_weight: 1
    actions: {attempt: {cost: 0.15}, buy: {cost: 0.45, at: 1}}
    effects: {open: {rules: [{if: {buy: true}, p: 1}, {if: {prev.open: false, attempt: true}, p: 0.5}, {keep: true}]}}
    goals: [{node: open}]
"""

_MAX_TRAJECTORY_COUNT = 15_000
_PLAN_COUNT_RANGE = range(4, 50)


def generate_observable_mission(seed):
    """Return a random mission with some observable nodes, which is small enough for the expectimax oracle."""
    rng = random.Random(seed)
    while True:
        mission = generate_mission(rng.random(), prior_count=1) | {"criterion": "mean", "tolerance": 1e-9}
        if _suits_expectimax(mission):
            break
    mission["events"]["wind"]["seen"] = rng.choice(["before", "after", "never"])
    for effect in mission["effects"].values():
        effect["seen"] = rng.choice(["after", "never"])
    mission["effects"]["fire"]["seen"] = "after"
    return mission


def _suits_expectimax(mission):
    has_evidence_action = any(action.get("as") for action in mission["actions"].values())
    if has_evidence_action or mission["horizon"] == 1 or mission.keys() & {"observed", "constraints"}:
        return False
    nodes = enumeration_oracle.list_chance_nodes(mission)
    state_count = math.prod(len(enumeration_oracle.get_states(mission, name)) for name in nodes)
    if state_count ** mission["horizon"] >= _MAX_TRAJECTORY_COUNT:
        return False
    return len(list(enumeration_oracle.iterate_feasible_plans(mission))) in _PLAN_COUNT_RANGE


def build_shelter_mission(rain_probability, action_name="umbrella"):
    """Return a mission in which rain is observed before acting. It costs 1, or 0.5 with the action."""
    return Mission.parse(
        {
            "horizon": 2,
            "objective": "sum",
            "cost_weight": 1,
            "actions": {action_name: {"cost": 0.5}},
            "events": {"rain": {"p": rain_probability, "seen": "before"}, "mood": {"p": 0.5, "seen": "never"}},
            "effects": {"dry": {"parents": ["rain", action_name], "table": [1, 1, 0, 1]}},
            "goals": [{"node": "dry", "at": "1..2"}],
        }
    )
