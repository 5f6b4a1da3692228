"""Fréchet bounds on marginals, against enumeration."""

from functools import cache
from itertools import product

import numpy as np
import pytest

from stratagem.agent import parse_mission
from stratagem.agent.inference.belief.history import History
from stratagem.agent.inference.pruning import prune_network
from stratagem.agent.inference.rare_events.frechet_bounds import bound_marginals
from stratagem.agent.model.lowering.compiler import compile_mission

NAMES = [f"node_{index}" for index in range(8)]


def generate_effects(seed):
    """Return Boolean nodes with up to three parents, whose probabilities span four orders of magnitude."""
    rng = np.random.default_rng(seed)
    effects = {}
    for index, name in enumerate(NAMES):
        parents = rng.permutation(NAMES[:index])[:3].tolist()
        effects[name] = {"parents": parents, "table": (10 ** rng.uniform(-4, 0, 2 ** len(parents))).tolist()}
    return effects


def enumerate_marginals(effects):
    """Return the probability [node] that each node is true."""
    marginals = np.zeros(len(NAMES))
    for states in product((0, 1), repeat=len(NAMES)):
        probability = 1.0
        for state, effect in zip(states, effects.values(), strict=True):
            row = sum(states[NAMES.index(parent)] << bit for bit, parent in enumerate(reversed(effect["parents"])))
            probability *= effect["table"][row] if state else 1 - effect["table"][row]
        marginals += probability * np.array(states)
    return marginals


@cache
def compute_bounds(seed):
    """Return the bound [node] on the probability that each node of `generate_effects(seed)` is true."""
    mission = {"effects": generate_effects(seed), "goals": [{"node": name} for name in NAMES]}
    model = compile_mission(parse_mission(mission))
    variables = model.objective.predicate_variables
    pruned = prune_network(model, History.create_initial(model), model.actions.make_idle_plan(), variables)
    (bounds,) = bound_marginals(pruned.graph, np.zeros((1, 0), np.int16), np.empty((0, 1)), np.ones(1))
    return bounds[pruned.graph.slot_start[pruned.propagation.graph_index[variables]] + 1]


@pytest.mark.parametrize("seed", range(30))
def test_bounds_are_at_least_the_marginals(seed):
    assert (compute_bounds(seed) >= enumerate_marginals(generate_effects(seed)) * (1 - 1e-12)).all()


@pytest.mark.parametrize("seed", range(30))
def test_bound_is_tight_for_a_root_node(seed):
    (expected,) = generate_effects(seed)[NAMES[0]]["table"]
    assert compute_bounds(seed)[0] == pytest.approx(expected)
