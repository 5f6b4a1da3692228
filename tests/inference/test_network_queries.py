"""Marginal queries on static Bayesian networks, against enumeration and closed forms."""

import random
from itertools import product

import pytest
from pytest import approx

from stratagem.agent import ImpossibleObservation, Question, Settings
from stratagem.agent.networks import parse_network
from tests.support.chain_network import CHAIN_BIF
from tests.support.joint_distribution_oracle import enumerate_posterior, generate_network, sample_states, sum_marginal

GRID_SIZE = 30
CORNER_PROBABILITY = 0.3


@pytest.mark.parametrize("seed", range(60))
def test_marginals_match_the_joint_distribution(any_agent, seed):
    rng = random.Random(seed)
    network = generate_network(seed, zero_fraction=0.3, has_odd_names=seed % 2 == 1, has_noisy_max=seed % 3 == 0)
    states = list(sample_states(rng, network, rng.randrange(5)).items())
    question = Question(given=dict(states[::2]), do=dict(states[1::2]))
    posterior = enumerate_posterior(network, question.given, question.do)
    if not posterior:
        with pytest.raises(ImpossibleObservation):
            any_agent.query(network, question)
        return
    exact = any_agent.query(network, question)
    sampled = any_agent.query(network, question, Settings(method="sampled", seconds=0.005))
    for name, variable in network.variables.items():
        expected = {state: sum_marginal(posterior, **{name: state}) for state in variable.states}
        assert exact.marginals[name] == approx(expected, abs=1e-12)
        assert sampled.marginals[name] == approx(expected, abs=6 * sampled.stderr.get(name, 1e-12))


def test_impossible_evidence_error_names_only_the_conflict(any_agent):
    with pytest.raises(ImpossibleObservation, match=r"given: the evidence \{a: no, b: yes\} has probability 0"):
        any_agent.query(parse_network(CHAIN_BIF), Question(given={"a": "no", "b": "yes", "e": "yes"}))


def build_grid_network():
    """Return a grid in which each node copies its upper or its left neighbor, so all have the corner's marginal."""
    positions = list(product(range(GRID_SIZE), repeat=2))
    lines = [f"variable g{row}_{column} {{type discrete [2] {{no, yes}};}}" for row, column in positions]
    lines.append(f"probability (g0_0) {{table {1 - CORNER_PROBABILITY} {CORNER_PROBABILITY};}}")
    for row, column in positions[1:]:
        neighbors = [(row - 1, column), (row, column - 1)]
        parents = [f"g{position[0]}_{position[1]}" for position in neighbors if min(position) >= 0]
        table = "table 1 0 0 1;" if len(parents) == 1 else "table 1 .5 .5 0  0 .5 .5 1;"
        lines.append(f"probability (g{row}_{column} | {', '.join(parents)}) {{{table}}}")
    return parse_network("".join(lines))


@pytest.fixture(scope="module")
def grid_answer(agent):
    return agent.query(build_grid_network(), Question(nodes=["g1_1", "g29_29"]), Settings(seconds=0.3))


def test_only_the_node_with_high_treewidth_is_sampled(grid_answer):
    assert (grid_answer.method, list(grid_answer.stderr)) == ("sampled", ["g29_29"])
    assert grid_answer.marginals["g1_1"]["yes"] == approx(CORNER_PROBABILITY, abs=1e-12)


def test_sampled_marginal_is_within_its_stderr(grid_answer):
    stderr = grid_answer.stderr["g29_29"]
    assert grid_answer.marginals["g29_29"]["yes"] == approx(CORNER_PROBABILITY, abs=5 * stderr)
    assert stderr < 0.01
