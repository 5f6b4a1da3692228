"""Structure learning recovers a graph up to Markov equivalence, and respects the constraints on its arcs."""

import pytest

from stratagem.agent import InvalidInput
from stratagem.agent.networks import Learning, learn, parse_network
from tests.support.chain_network import CHAIN_BIF
from tests.support.joint_distribution_oracle import sample_columns
from tests.support.network_files import LAWN_TEXT_BY_FORMAT

COLLIDER_NETWORK = parse_network(LAWN_TEXT_BY_FORMAT["bif"])  # rain → wet ← wind
CHAIN_NETWORK = parse_network(CHAIN_BIF)  # a → b → c → d → e


def get_skeleton(arcs):
    return {frozenset(arc) for arc in arcs}


def test_collider_is_recovered_with_its_orientation():
    notes = learn(sample_columns(COLLIDER_NETWORK, 8000, 1)).notes
    assert set(notes.arcs) == {("rain", "wet"), ("wind", "wet")}
    assert notes.reversible == []


def test_collider_skeleton_is_recovered_with_missing_values():
    notes = learn(sample_columns(COLLIDER_NETWORK, 8000, 1, missing_fraction=0.2)).notes
    assert get_skeleton(notes.arcs) == get_skeleton([("rain", "wet"), ("wind", "wet")])


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_chain_is_recovered_up_to_its_orientation(missing_fraction):
    notes = learn(sample_columns(CHAIN_NETWORK, 8000, 1, missing_fraction)).notes
    assert get_skeleton(notes.arcs) == get_skeleton(["ab", "bc", "cd", "de"])
    assert set(notes.reversible) == set(notes.arcs)


def test_required_and_forbidden_arcs_are_respected():
    options = Learning(require=[("a", "e")], forbid=[("c", "d"), ("d", "c")])
    arcs = learn(sample_columns(CHAIN_NETWORK, 3000, 1), learning=options).notes.arcs
    assert ("a", "e") in arcs
    assert not {("c", "d"), ("d", "c")} & set(arcs)


def test_cycle_of_required_arcs_is_rejected():
    with pytest.raises(InvalidInput, match="is a cycle"):
        learn(sample_columns(CHAIN_NETWORK, 100, 1), learning=Learning(require=[("a", "e"), ("e", "a")]))
