"""The conversion of columns to nodes: equal-frequency bins for numbers, and states for codes and Booleans."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Question
from stratagem.agent.networks import Learning, learn, parse_network, serialize_network

HEIGHTS = np.random.default_rng(0).uniform(-30, 60, 900)


def count_rows_by_bin(bin_edges, numbers):
    return np.bincount(np.searchsorted(bin_edges, numbers, "right")).tolist()


def learn_binned_node(numbers, bin_count):
    return learn({"x": numbers}, learning=Learning(bins=bin_count)).network.variables["x"]


@pytest.fixture(scope="module")
def result():
    """The result of learning from a data frame with a column of each type."""
    identifiers = [f"p{row}" for row in range(900)]
    return learn(pd.DataFrame({"Height": HEIGHTS, "tall": HEIGHTS > 30, "id": identifiers, "kids": [0, 1, 2] * 300}))


def test_numbers_get_bins_of_equal_frequency(result):
    assert result.notes.cuts == {"Height": approx([0, 30], abs=6)}
    assert count_rows_by_bin(result.notes.cuts["Height"], HEIGHTS) == [300] * 3


def test_integer_codes_become_states(result):
    assert result.network.variables["kids"].states == ("0", "1", "2")


def test_false_is_the_first_state_of_a_boolean(result):
    assert result.network.variables["tall"].states == ("False", "True")


def test_identifier_column_is_left_out(result):
    assert list(result.notes.left_out) == ["id"]


def test_saved_network_accepts_a_number_as_evidence(agent, result):
    network = parse_network(serialize_network(result.network, "a.bif"))
    assert agent.query(network, Question(given={"Height": "55"})).marginals["tall"]["True"] > 0.9


def test_frequent_value_takes_one_bin():
    amounts = [0] * 80 + list(range(50, 1001, 50))
    assert count_rows_by_bin(learn_binned_node(amounts, 5).bin_edges, amounts) == [80, 5, 5, 5, 5]


@pytest.mark.parametrize("seed", range(20))
def test_every_requested_bin_is_populated(seed):
    rng = np.random.default_rng(seed)
    bin_count = int(rng.integers(2, 9))
    values = np.arange(bin_count + rng.integers(1, 6)) + 0.5
    numbers = values.repeat(rng.choice([1, 1, 2, 3, 50], len(values)))
    variable = learn_binned_node(numbers.tolist(), bin_count)
    assert len(variable.states) == np.count_nonzero(count_rows_by_bin(variable.bin_edges, numbers)) == bin_count


def test_ambiguous_number_is_rejected_for_a_binned_node():
    structure = learn({"x": list(range(30))}).network
    with pytest.raises(InvalidInput, match="row 2 of x: '1,200' is ambiguous"):
        learn({"x": ["3", "1,200"]}, structure)
