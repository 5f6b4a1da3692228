"""Constrained runs with too many weather histories to enumerate, some beside a wide network that needs sampling.

The risk is a Rao-Blackwellized Monte Carlo estimate: the weather is sampled, and the risk given the weather is exact.
"""

import random

from tests.calibration.families.constrained_runs import ConstrainedRunCase, build_mission, sample_route
from tests.calibration.families.rare_wide import sample_network
from tests.calibration.generation import list_steps, sample_settings

EPISODE_COUNT = 8
UNIT_COUNT = 20


def sample_history(rng, route):
    storms = [False]
    for _ in range(route.horizon):
        storms.append(rng.random() < route.storm_probabilities[storms[-1]])
    return tuple(storms[1:])


def add_hidden_network(rng, mission):
    """Add units whose repairs compete with speed for one crew."""
    mission["resources"] = {"crews": 1}
    mission["actions"]["speed"]["uses"] = {"crews": 1}
    for unit, (name, effect) in enumerate(sample_network(rng, UNIT_COUNT).build_effects().items()):
        mission["effects"][name] = effect | {"seen": "never"}
        mission["actions"][f"fix_{unit}"] = {"uses": {"crews": 1}}
        mission["goals"].append({"node": name, "at": list_steps(mission["horizon"]), "weight": 0.1})


def generate_case(seed):
    rng = random.Random(seed)
    has_network = seed % 3 == 2
    route = sample_route(rng, horizon=6 if has_network else rng.randint(8, 14), has_weather=True)
    mission, bound = build_mission(rng, route)
    if has_network:
        add_hidden_network(rng, mission)
    histories = [sample_history(rng, route) for _ in range(EPISODE_COUNT)]
    settings = sample_settings(rng, seed, evaluations=30)
    return ConstrainedRunCase(route, mission, bound, settings, histories, is_sampled=True)
