"""The network readers, against tables that were derived independently or published by other tools."""

import gzip
import json
import random
import re
from pathlib import Path

import numpy as np
import pyagrum
import pytest
from pytest import approx

from stratagem.agent import InvalidInput, Question
from stratagem.agent.formats.mission_source import is_network_file
from stratagem.agent.formats.networks.bayesian_network import compute_full_table
from stratagem.agent.formats.networks.network_file import NetworkFile
from stratagem.agent.formats.networks.registry import NETWORK_FORMATS
from stratagem.agent.networks import load_network, parse_network
from tests.support.network_files import LAWN_TEXT_BY_FORMAT, WET_TABLE

ENCODERS = {
    "plain": str.encode,
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "gzip with BOM and CRLF": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")),
}


def edit_file(file_format, old, new):
    """Return the lawn network in one format, with the first occurrence of `old` replaced."""
    assert old in LAWN_TEXT_BY_FORMAT[file_format]
    return LAWN_TEXT_BY_FORMAT[file_format].replace(old, new, 1)


def add_xdsl_node(element):
    return edit_file("xdsl", "</nodes>", element + "</nodes>")


def add_netica_node(fields):
    """Return the DNE file with a further node `d`, whose parent is `wind`."""
    return edit_file("dne", "node note", f"node d {{ parents = (wind); {fields} }}; node note")


@pytest.mark.parametrize("network_format", NETWORK_FORMATS, ids=lambda network_format: network_format.name)
class TestRegisteredFormat:
    def test_sample_file_is_detected(self, network_format):
        file = NetworkFile(LAWN_TEXT_BY_FORMAT[network_format.name.lower()].encode())
        assert next(candidate for candidate in NETWORK_FORMATS if candidate.detect(file)) is network_format

    def test_suffixes_mark_a_network_file(self, network_format):
        assert all(is_network_file(Path(f"lawn{suffix.upper()}")) for suffix in network_format.suffixes)


@pytest.mark.parametrize("file_format", LAWN_TEXT_BY_FORMAT)
@pytest.mark.parametrize("encoding", ENCODERS)
def test_every_format_gives_the_same_network(file_format, encoding):
    variables = parse_network(ENCODERS[encoding](LAWN_TEXT_BY_FORMAT[file_format])).variables
    rain, wind, wet = "012" if file_format == "uai" else ("rain", "wind", "wet")
    assert variables.keys() == {rain, wind, wet}
    assert variables[wet].parents == [rain, wind]
    assert variables[wet].initial_definition.values == approx(np.array(WET_TABLE))
    assert variables[wind].initial_definition.values.ravel() == approx([0.5, 0.3, 0.2])
    assert variables[wind].states == (tuple("012") if file_format == "uai" else ("low", "mid", "high"))


def test_noisy_max_columns_follow_the_strengths():
    network = parse_network(
        add_xdsl_node("""<noisymax id="mud"><state id="deep"/><state id="some"/><state id="none"/>
        <parents>wind</parents><strengths>2 0 1</strengths>
        <parameters>.5 .5 0  0 .2 .8  0 0 1  0 .1 .9</parameters></noisymax>""")
    )
    expected = [[0, 0.28, 0.72], [0, 0.1, 0.9], [0.5, 0.5, 0]]  # For low, mid and high wind.
    assert compute_full_table(network, network.variables["mud"]) == approx(np.array(expected))


@pytest.mark.parametrize(
    "text",
    [
        add_xdsl_node("""<deterministic id="d"><state id="calm"/><state id="rough"/><parents>wind</parents>
        <resultingstates>calm calm rough</resultingstates></deterministic>"""),
        add_netica_node("states = (calm, rough); functable = (calm, #0, rough);"),
        add_netica_node("discrete = FALSE; levels = (0, 5, INFINITY); functable = (0, 4, 5);"),
    ],
    ids=["xdsl", "netica states", "netica values"],
)
def test_deterministic_node_has_a_one_hot_table(text):
    assert parse_network(text).variables["d"].initial_definition.values.tolist() == [[1, 0], [1, 0], [0, 1]]


def test_netica_boundary_value_selects_the_point_or_the_interval_above():
    text = add_netica_node("discrete = FALSE; levels = (0, 0, 5, 10); functable = (0, 5, 10);")
    table = parse_network(text).variables["d"].initial_definition.values
    assert table.argmax(axis=1).tolist() == [0, 2, 2]


def test_hugin_interval_states_are_named_by_their_boundaries():
    intervals = '("" "" ""); subtype = interval; state_values = (0 2 5 infinity);'
    wind = parse_network(edit_file("net", '("low" "mid" "high");', intervals)).variables["wind"]
    assert wind.states == ("0 to 2", "2 to 5", "5 to inf")
    assert wind.bin_edges == (2, 5)


UNSUPPORTED_FILES = {
    "e: <equation> nodes are not supported": add_xdsl_node('<equation id="e"><definition>e=1</definition></equation>'),
    "<noisyadder> nodes are not supported": add_xdsl_node('<noisyadder id="e"/>'),
    "Normal()": add_xdsl_node(
        '<utility id="u"><utilities>1</utilities></utility>'
        '<maux id="m"><parents>u</parents><expression>Normal(u,1)</expression></maux>'
    ),
    "`continuous node` blocks are not supported": edit_file("net", "discrete node rain", "continuous node rain"),
    ":4: instances of classes": edit_file("net", "node wind", "instance i : other (a = b);\nnode wind"),
    "only as expressions": edit_file("net", "data = (5 3 2)", "model_data = (Binomial(2, 0.5))"),
    "time-delay links": edit_file("dne", "parents = (rain, wind);", "parents = (rain, wind); delays = ((1), (0));"),
    "equations with no table": edit_file("dne", "probs = (0.2, 0.8)", 'equation = "p(rain|) = 0.2"'),
    "MARKOV are not supported": edit_file("uai", "BAYES", "MARKOV"),
    "XML entities": edit_file("xmlbif", "<!ELEMENT", '<!ENTITY a SYSTEM "file:///nowhere"><!ELEMENT'),
    ":4: wind: nodes that are not discrete": edit_file("bif", "discrete[3] {low mid high}", "continuous"),
    "aGrUM wrote it": edit_file("xdsl", "</smile>", '<extensions><genie app="aGrUM 3"/></extensions></smile>'),
    "is not in a known network format": "name: a mission",
}
MALFORMED_FILES = {
    "undefined entries": edit_file("dne", "(0.2, 0.8)", "(@undef, @undef)"),
    ":8: wet: has no row for (yes, high)": edit_file("bif", "default 0.7, 0.3;", ""),
    ":9: wet: its parent has no state 'hihg'; did you mean 'high'?": edit_file("bif", "(no, high)", "(no, hihg)"),
    "rain: row 1 of its table (0.2, 0.9) is not a distribution": edit_file("bif", "0.2, 0.8;", "0.2, 0.9;"),
    "has 4 numbers here, and needs 2": edit_file("bif", "0.2, 0.8;", "0,2 0,8;"),
    "its table has the entry nan": edit_file("bif", "0.2, 0.8;", "nan, 0.8;"),
    "is a cycle": edit_file("bif", "( rain ) { table 0.2, 0.8;", "( rain | wet ) { default 0.2, 0.8;"),
    "is not well-formed XML": LAWN_TEXT_BY_FORMAT["xdsl"].replace('"wind"', '"w\xe9"').encode("latin-1"),
    "save the file as UTF-8": LAWN_TEXT_BY_FORMAT["net"].replace("mid", "m\xe9d").encode("latin-1"),
    "corrupt gzip": gzip.compress(LAWN_TEXT_BY_FORMAT["bif"].encode())[:-9],
}


@pytest.mark.parametrize("message", UNSUPPORTED_FILES)
def test_unsupported_feature_is_named(message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        parse_network(UNSUPPORTED_FILES[message])


@pytest.mark.parametrize("message", MALFORMED_FILES)
def test_malformed_file_is_rejected_with_the_cause(message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        parse_network(MALFORMED_FILES[message])


def test_size_limit_applies_after_decompression():
    with pytest.raises(InvalidInput, match="larger than 32 MiB"):
        parse_network(gzip.compress(b" " * (2**25 + 9), compresslevel=1))


def test_size_limit_applies_before_a_default_row_is_expanded():
    names = [f"v{index}" for index in range(60)]
    declarations = "".join(f"variable {name} {{ type discrete [2] {{a, b}}; }}" for name in names)
    table = f"probability (v0 | {', '.join(names[1:])}) {{ default 0.5 0.5; }}"
    with pytest.raises(InvalidInput, match="more than 4,000,000 numbers"):
        parse_network(declarations + table)


@pytest.mark.parametrize("file_format", LAWN_TEXT_BY_FORMAT)
def test_corrupted_file_is_rejected_or_is_a_valid_network(file_format):
    text = LAWN_TEXT_BY_FORMAT[file_format]
    rng = random.Random(file_format)
    rejected_count = 0
    for _ in range(400):
        start = rng.randrange(len(text))
        deleted_length = rng.choice([0, 1, 1, 5, 30, len(text)])
        inserted = rng.choice(["", "", *'{}();,"<>-9=x\0'])
        try:
            network = parse_network(text[:start] + inserted + text[start + deleted_length :], "file")
        except InvalidInput as error:
            assert str(error).startswith("file:")
            rejected_count += 1
        else:
            for variable in network.list_variables("chance"):
                assert variable.initial_definition.values.sum(axis=1) == approx(1)
    assert rejected_count > 200


def save_agrum_network(path, description):
    """Write a network with random tables through pyAgrum, and return it."""
    pyagrum.initRandom(1)
    network = pyagrum.fastBN(description)
    pyagrum.saveBN(network, str(path))
    return network


@pytest.mark.parametrize("description", ["a->c<-b[3]", "a->c<-b"])
def test_agrum_uai_with_ambiguous_row_order_is_rejected(tmp_path, description):
    save_agrum_network(tmp_path / "network.uai", description)
    with pytest.raises(InvalidInput, match=r"aGrUM wrote this file.*save the network as BIF"):
        load_network(tmp_path / "network.uai")


def test_agrum_uai_with_single_parents_is_read(tmp_path, agent):
    expected = save_agrum_network(tmp_path / "network.uai", "a[3]->b->c[4]")
    marginals = agent.query(load_network(tmp_path / "network.uai"), Question()).marginals
    assert list(marginals["2"].values()) == approx(pyagrum.getPosterior(expected, target="c").tolist(), abs=1e-5)


def test_published_files_match_their_published_marginals(shared, agent):
    for name, expected in json.loads((shared / "networks/expected.json").read_text()).items():
        expected_marginals = expected.get("marginals", {})
        answer = agent.query(load_network(shared / "networks" / name), Question(nodes=list(expected_marginals)))
        assert (answer.nodes, answer.method) == (expected["nodes"], "exact"), name
        for node, marginal in expected_marginals.items():
            assert answer.marginals[node] == approx(marginal, abs=1e-6), name
