"""Learning the tables of a given structure, from complete and from incomplete data."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, parse_mission
from stratagem.agent.learning.expectation_step import MAX_BLOCK_STATES
from stratagem.agent.networks import learn, parse_network, serialize_network
from tests.support.joint_distribution_oracle import sample_columns
from tests.support.network_files import LAWN_TEXT_BY_FORMAT

LAWN = parse_network(LAWN_TEXT_BY_FORMAT["bif"])
FOUR_CASES = {"rain": ["yes"] * 3 + ["NO"], "Wind": ["low"] * 4, "wet": ["yes", "yes", "no", "no"], "day": [1, 2, 3, 4]}


def get_table(network, name):
    return network.variables[name].initial_definition.values


def test_tables_are_frequencies_with_a_prior_of_one_case():
    network = learn(FOUR_CASES, LAWN).network
    assert get_table(network, "rain").ravel() == approx([3.5 / 5, 1.5 / 5])
    assert get_table(network, "wet")[0] == approx([2.5 / 4, 1.5 / 4])


def test_row_counts_include_the_prior():
    network = learn(FOUR_CASES, LAWN).network
    assert network.variables["wet"].initial_definition.row_counts == approx([4, 1, 1, 2, 1, 1])


def test_column_without_a_node_is_left_out():
    assert list(learn(FOUR_CASES, LAWN).notes.left_out) == ["day"]


def test_em_corrects_the_bias_of_complete_cases():
    rng = np.random.default_rng(0)
    data = sample_columns(LAWN, 20_000, 0)
    for row, wet in enumerate(data["wet"]):
        if wet == "yes" and rng.random() < 0.8:
            data["rain"][row] = ""
    assert np.mean([rain == "yes" for rain in data["rain"] if rain]) < 0.12  # The true probability is 0.2.
    network, notes = learn(data, LAWN)
    assert notes.rows == 20_000
    assert get_table(network, "rain")[0, 0] == approx(0.2, abs=0.015)
    assert get_table(network, "wet") == approx(get_table(LAWN, "wet"), abs=0.05)


def test_em_recovers_the_tables_when_rows_need_gibbs_sampling():
    assert MAX_BLOCK_STATES < 2**8  # A typical row has about 10 missing values.
    text = "variable h {type discrete [2] {a, b};} probability (h) {table 0.3 0.7;}"
    for index in range(16):
        text += f"variable s{index} {{type discrete [2] {{a, b}};}}"
        text += f"probability (s{index} | h) {{(a) 0.9 0.1; (b) 0.2 0.8;}}"
    expected = parse_network(text)
    network = learn(sample_columns(expected, 3000, 0, missing_fraction=0.6), expected).network
    for name in expected.variables:
        assert get_table(network, name) == approx(get_table(expected, name), abs=0.06)


class TestPlanOnLearnedNetwork:
    """The row counts pass through a file into the mission's priors."""

    @pytest.fixture(scope="class", params=["a.bif", "a.xdsl"])
    @staticmethod
    def value_by_row_count(request, agent):
        values = {}
        for row_count in (50, 50_000):
            learned = learn(sample_columns(LAWN, row_count, 2), LAWN).network
            mission = {
                "network": parse_network(serialize_network(learned, request.param)),
                "actions": {"wind": {}},
                "goals": [{"node": "wet", "is": "yes"}],
                "criterion": {"cvar": 0.1},
            }
            values[row_count] = agent.plan(parse_mission(mission)).value
        return values

    def test_uncertainty_falls_with_more_rows(self, value_by_row_count):
        assert value_by_row_count[50].std > 0.05
        assert 0 < value_by_row_count[50_000].std < 0.005

    def test_cvar_is_below_the_mean_with_few_rows(self, value_by_row_count):
        assert value_by_row_count[50].cvar < value_by_row_count[50].mean - 0.08

    def test_mean_converges_to_the_true_value(self, value_by_row_count):
        assert value_by_row_count[50_000].mean == approx(0.42, abs=0.01)


def test_missing_column_is_rejected():
    with pytest.raises(InvalidInput, match="no column 'wind'"):
        learn({"rain": ["yes"], "wet": ["no"]}, LAWN)


def test_unknown_state_is_rejected_with_its_row():
    with pytest.raises(InvalidInput, match="row 2 of wind: no state 'hgih'; did you mean 'high'"):
        learn({"rain": ["yes", "no"], "wet": ["no", ""], "wind": ["low", "hgih"]}, LAWN)
