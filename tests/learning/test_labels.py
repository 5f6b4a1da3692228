"""`learn` reports every label that it merges or reads as missing, and keeps distinct labels apart."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput
from stratagem.agent.networks import Learning, learn, parse_network

DOSES_WITH_NONE = [str(dose / 4) for dose in range(40)] + ["None"] * 5


def learn_column(values, **options):
    """Return the node for one column named `x`, and the notes."""
    network, notes = learn({"x": values}, learning=Learning(**options))
    return network.variables["x"], notes


def test_none_is_a_state_among_codes():
    data = {"children": ["none"] * 60 + ["1"] * 20 + ["2"] * 15 + ["3"] * 5, "buys": ["no"] * 60 + ["yes"] * 40}
    network, notes = learn(data, learning=Learning(forbid=[("buys", "children")]))
    children = network.variables["children"]
    assert children.initial_definition.values[0, children.states.index("none")] == approx(0.6, abs=0.01)
    assert notes.arcs == [("children", "buys")]


def test_none_among_measurements_is_rejected():
    with pytest.raises(InvalidInput, match=r"row 41 of x: 'None' among numbers.*--normalize-labels x"):
        learn_column(DOSES_WITH_NONE)


def test_none_among_measurements_is_missing_on_request():
    _, notes = learn_column(DOSES_WITH_NONE, normalize_labels=["x"])
    assert notes.missing_markers == {"x": {"None": 5}}


@pytest.mark.parametrize(
    "labels",
    [
        ["AA", "Aa", "aa"],
        ["AABB", "AaBb", "aabb", "AAbb"],
        ["A", "a"],
        ["NA", "EU", "APAC"],
        ["NA", "ZA", "BW"],
        ["Na", "K", "Cl"],
        ["*", "**", "***"],
        ["None", "mild", "severe"],
        ["yes", "no", "none"],
        ["+", "-"],
    ],
    ids=" ".join,
)
def test_distinct_labels_stay_states(labels):
    variable, notes = learn_column(labels * 10)
    assert sorted(variable.states) == sorted(labels)
    assert notes.empty_cells == 0


@pytest.mark.parametrize(
    "labels", [["yes", "no"], ["YES", "NO"], ["M", "F"], ["AA", "AB", "BB"], ["1", "2", "3"]], ids=" ".join
)
@pytest.mark.parametrize("marker", ["NA", "null", "?"])
def test_missing_marker_is_reported(labels, marker):
    variable, notes = learn_column(labels * 10 + [marker] * 3)
    assert sorted(variable.states) == sorted(labels)
    assert notes.missing_markers == {"x": {marker: 3}}


@pytest.mark.parametrize("labels", [["yes", "no"], ["M", "F"], ["NY", "CA", "TX"], ["Low risk", "High risk"]])
@pytest.mark.parametrize("seed", range(3))
def test_inconsistent_case_is_merged(labels, seed):
    rng = np.random.default_rng(seed)
    clean_data = {"x": rng.choice(labels, 300).tolist(), "y": rng.choice(["low", "high"], 300).tolist()}
    case_changes = rng.choice([str, str.upper, str.lower, str.title], 300, p=[0.7, 0.1, 0.1, 0.1])
    noisy_labels = [change_case(label) for change_case, label in zip(case_changes, clean_data["x"], strict=True)]
    network, notes = learn(clean_data | {"x": noisy_labels})
    expected = learn(clean_data).network.variables["x"]
    assert network.variables["x"].states == expected.states
    assert network.variables["x"].initial_definition.values == approx(expected.initial_definition.values)
    assert set(notes.merged_labels["x"].values()) == set(labels)


def test_codes_stay_apart_if_their_case_predicts_another_column():
    network, notes = learn({"unit": ["mW", "MW", "kW"] * 20, "device": ["sensor", "plant", "oven"] * 20})
    assert len(network.variables["unit"].states) == 3
    assert notes.kept_labels == {"unit": ["MW", "mW"]}


def test_exact_labels_keeps_every_spelling():
    variable, _ = learn_column(["May", "may", "null"] * 5, exact_labels=["x"])
    assert variable.states == ("May", "may", "null")


def test_normalize_labels_merges_codes_that_differ_by_case():
    variable, _ = learn_column(["AA"] * 10 + ["Aa"] * 20 + ["aa"] * 10, normalize_labels=["x"])
    assert variable.states == ("Aa",)


def test_normalize_labels_reads_a_marker_among_codes_as_missing():
    data = {"region": ["NA"] * 10 + ["EU"] * 20 + ["APAC"] * 10, "trait": ["no"] * 30 + ["yes"] * 10}
    assert learn(data, learning=Learning(normalize_labels=["region"])).notes.empty_cells == 10


def test_column_cannot_have_both_label_modes():
    with pytest.raises(InvalidInput, match="also in exact_labels"):
        learn_column(["a"], exact_labels=["x"], normalize_labels=["X"])


def test_structure_states_take_precedence_over_markers():
    structure = parse_network("variable x {type discrete [3] {AA, Aa, NA};} probability (x) {table 0.2 0.3 0.5;}")
    network, notes = learn({"x": ["AA", "Aa", "Aa", "NA", "NA", "NA", "?"]}, structure)
    assert network.variables["x"].initial_definition.values[0] == approx((np.array([1, 2, 3]) + 1 / 3) / 7)
    assert notes.missing_markers == {"x": {"?": 1}}
