"""Multi-start EM learns the tables of a structure with latent nodes."""

from collections import Counter
from dataclasses import replace
from math import prod

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput
from stratagem.agent.formats.networks.bayesian_network import NetworkVariable, NodeDefinition, make_parent_links
from stratagem.agent.formats.networks.validation import build_network
from stratagem.agent.networks import Learning, learn
from tests.support.joint_distribution_oracle import enumerate_posterior, sample_columns, sum_marginal

CORRELATED_DATA = {name: ["yes"] * 20 + ["no"] * 20 for name in "ABC"}
INFORMATIVE_TABLE = [[0.9, 0.1], [0.15, 0.85]]
UNIFORM_TABLE = [[0.5, 0.5], [0.5, 0.5]]


def build_from_families(**families):
    """Build a network from each node's `(parents, table)`."""
    variables = {}
    for name, (parents, table) in families.items():
        states = ("no", "yes", "maybe")[: len(table[0])]
        definition = NodeDefinition(make_parent_links(parents), np.array(table))
        variables[name] = NetworkVariable(name, states, definition=definition)
    return build_network("latent", variables)


def build_latent_class_model(child_table, children="ABC", latent_node="H"):
    """Build a network in which one binary node is the only parent of all others."""
    families = {latent_node: ([], [[0.7, 0.3]]), **dict.fromkeys(children, ([latent_node], child_table))}
    return build_from_families(**families)


def make_tables_uniform(network):
    variables = {}
    for name, variable in network.variables.items():
        uniform_table = np.full_like(variable.initial_definition.values, 1 / len(variable.states))
        variables[name] = replace(variable, definition=replace(variable.initial_definition, values=uniform_table))
    return build_network("uniform", variables)


def compute_log_likelihood(network, data):
    """Return the log likelihood of the data by enumeration of the joint distribution."""
    pattern_probabilities = Counter()
    for assignment, probability in enumerate_posterior(network, {}, {}):
        pattern_probabilities[tuple(assignment[name] for name in data)] += probability
    return sum(np.log(pattern_probabilities[row]) for row in zip(*data.values(), strict=True))


@pytest.mark.parametrize("child_table", [INFORMATIVE_TABLE, UNIFORM_TABLE], ids=["informative", "uniform"])
@pytest.mark.parametrize(
    "data", [CORRELATED_DATA, CORRELATED_DATA | {"H": [""] * 40}], ids=["no column", "empty column"]
)
def test_latent_cause_explains_correlated_children(data, child_table):
    network, notes = learn(data, build_latent_class_model(child_table))
    assert notes.latent == ["H"]
    assert sum_marginal(enumerate_posterior(network, {"A": "yes"}, {}), B="yes") == approx(0.95, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_latent_states_keep_their_meaning_in_the_structure(seed):
    network = learn(CORRELATED_DATA, build_latent_class_model(INFORMATIVE_TABLE), Learning(seed=seed)).network
    assert sum_marginal(enumerate_posterior(network, {"A": "yes"}, {}), H="yes") > 0.9


def test_few_observed_values_override_the_meaning_of_latent_states():
    data = {name: values * 10 for name, values in CORRELATED_DATA.items()}
    data["H"] = ["no"] * 3 + [""] * 397
    network = learn(data, build_latent_class_model(INFORMATIVE_TABLE)).network
    assert sum_marginal(enumerate_posterior(network, {"A": "yes"}, {}), H="no") > 0.9


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "parents",
    [
        {"H": "", "A": "H", "B": "H", "C": "H", "D": "H", "E": "H"},
        {"H": "", "G": "H", "A": "H", "B": "H", "C": "G", "D": "G"},
        {"A": "", "B": "", "H": "AB", "C": "H", "D": "H"},
    ],
    ids=["latent class", "two latent nodes", "mediator"],
)
def test_fit_is_as_likely_as_the_generating_network(parents, seed):
    rng = np.random.default_rng(seed)
    cardinalities = dict.fromkeys(parents, 2) | {"H": 3}
    families = {}
    for name, node_parents in parents.items():
        row_count = prod(cardinalities[parent] for parent in node_parents)
        concentration = 0.7 if node_parents else 10
        families[name] = (node_parents, rng.dirichlet(np.full(cardinalities[name], concentration), row_count))
    true_network = build_from_families(**families)
    data = {name: values for name, values in sample_columns(true_network, 1500, seed).items() if name not in "GH"}
    network = learn(data, make_tables_uniform(true_network)).network
    assert compute_log_likelihood(network, data) > compute_log_likelihood(true_network, data) - 1


@pytest.mark.slow
def test_latent_cause_is_recovered_when_rows_need_gibbs_sampling():
    true_network = build_latent_class_model(INFORMATIVE_TABLE, children=[f"S{index}" for index in range(16)])
    data = sample_columns(true_network, 2000, 0, missing_fraction=0.6)
    del data["H"]
    variables = learn(data, make_tables_uniform(true_network)).network.variables
    assert np.sort(variables["H"].initial_definition.values[0]) == approx([0.3, 0.7], abs=0.04)
    assert np.sort(variables["S0"].initial_definition.values[:, 1]) == approx([0.1, 0.85], abs=0.06)


def test_node_with_a_misspelled_column_is_not_latent():
    structure = build_latent_class_model(INFORMATIVE_TABLE, latent_node="cause")
    with pytest.raises(InvalidInput, match="did you mean 'cuase'"):
        learn(CORRELATED_DATA | {"cuase": CORRELATED_DATA["A"]}, structure)
