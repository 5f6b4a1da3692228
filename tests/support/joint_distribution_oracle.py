"""Random Bayesian networks, and an oracle that enumerates their joint distributions.

An *assignment* maps each variable's name to that of its state. The oracle shares no inference code with the product.
"""

from itertools import product
from math import prod

import numpy as np

from stratagem.agent.formats.networks.bayesian_network import NetworkVariable, NodeDefinition, make_parent_links
from stratagem.agent.formats.networks.validation import build_network

# Names that a file format must quote or escape.
ODD_NAMES = ["a b", 'say "so"', "<5", "x,y", "é", "table", "1", "a|b", "//c", "(0;5]", "back\\slash", "{}", "%", "a_b"]
STATE_COUNTS = [1, 2, 2, 2, 3, 3]
MAX_PARENT_COUNT = 3
MIN_UNNORMALIZED_ENTRY = 0.01
MIN_EVIDENCE_PROBABILITY = 1e-14  # Less is rounding error from the subtraction in noisy-MAX.


def generate_network(seed, node_count=6, zero_fraction=0.0, has_odd_names=False, has_noisy_max=False):
    """Return a random network in which about `zero_fraction` of the entries are 0, but no row is all 0."""
    rng = np.random.default_rng(seed)
    if has_odd_names:
        names = rng.permutation(ODD_NAMES)[:node_count].tolist()
    else:
        names = [f"n{index}" for index in range(node_count)]
    variables = {}
    for name in names:
        state_count = int(rng.choice(STATE_COUNTS))
        states = tuple(rng.permutation(ODD_NAMES if has_odd_names else list("abc"))[:state_count].tolist())
        parents = rng.permutation(list(variables))[: rng.integers(MAX_PARENT_COUNT + 1)].tolist()
        cardinalities = [len(variables[parent].states) for parent in parents]
        form = "noisy-max" if has_noisy_max and parents else "table"
        row_count = prod(cardinalities) if form == "table" else sum(cardinalities) + 1
        rows = rng.random((row_count, state_count)) + MIN_UNNORMALIZED_ENTRY
        is_kept = (rng.random(rows.shape) >= zero_fraction) | (rows == rows.max(axis=1, keepdims=True))
        rows = np.where(is_kept, rows, 0.0)
        definition = NodeDefinition(make_parent_links(parents), rows / rows.sum(axis=1, keepdims=True), form)
        variables[name] = NetworkVariable(name, states, definition=definition)
    return build_network("random", variables)


def sample_states(rng, network, count):
    """Return a uniformly random state for each of `count` random variables. `rng` is a `random.Random`."""
    return {name: rng.choice(network.variables[name].states) for name in rng.sample(list(network.variables), count)}


def get_conditional_probability(network, name, assignment):
    """Return the probability of the variable's state in `assignment`, given its parents' states."""
    variable = network.variables[name]
    definition = variable.initial_definition
    state = variable.states.index(assignment[name])
    cardinalities = network.get_parent_cardinalities(definition)
    parent_states = [network.variables[parent].states.index(assignment[parent]) for parent in variable.parents]
    if definition.form == "table":
        row = np.ravel_multi_index(parent_states, cardinalities) if parent_states else 0
        return definition.values[row, state]
    # Noisy-MAX has one row for each state of each parent, then the leak. Its state 0 is the highest.
    rows = [sum(cardinalities[:index]) + parent_state for index, parent_state in enumerate(parent_states)]
    causes = definition.values[[*rows, -1]]
    return causes[:, state:].sum(axis=1).prod() - causes[:, state + 1 :].sum(axis=1).prod()


def enumerate_posterior(network, given, do):
    """Return (assignment, probability) pairs under the evidence `given` and the interventions `do`.

    The list is empty if the evidence is impossible.
    """
    if any(given[name] != state for name, state in do.items() if name in given):
        return []
    fixed = given | do
    domains = [[fixed[name]] if name in fixed else variable.states for name, variable in network.variables.items()]
    assignments = [dict(zip(network.variables, states, strict=True)) for states in product(*domains)]
    weights = [
        prod(get_conditional_probability(network, name, assignment) for name in assignment if name not in do)
        for assignment in assignments
    ]
    total = sum(weights)
    if total <= MIN_EVIDENCE_PROBABILITY:
        return []
    return [(assignment, weight / total) for assignment, weight in zip(assignments, weights, strict=True)]


def sum_marginal(posterior, /, **states):
    """Return the probability of `states` under the result of `enumerate_posterior`."""
    return sum(probability for assignment, probability in posterior if states.items() <= assignment.items())


def sample_columns(network, row_count, seed, missing_fraction=0.0):
    """Return a data set by ancestral sampling, as a list of state names for each variable; "" is a missing value."""
    rng = np.random.default_rng(seed)
    state_indices = {}
    for name, variable in network.variables.items():
        definition = variable.initial_definition
        rows = 0
        if variable.parents:
            parent_states = [state_indices[parent] for parent in variable.parents]
            rows = np.ravel_multi_index(parent_states, network.get_parent_cardinalities(definition))
        thresholds = definition.values.cumsum(axis=1)[rows, :-1]
        state_indices[name] = (rng.random((row_count, 1)) > thresholds).sum(axis=1)
    columns = {}
    for name, indices in state_indices.items():
        is_missing = rng.random(row_count) < missing_fraction
        columns[name] = np.where(is_missing, "", np.array(network.variables[name].states)[indices]).tolist()
    return columns
