"""The commands `learn`, `check`, `convert` and `query`, on a network that is learned from a CSV file."""

import json
import shutil
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
from pytest import approx

from stratagem.agent.networks import load_network, parse_network
from stratagem.cli.main import main
from tests.support.joint_distribution_oracle import sample_columns
from tests.support.network_files import LAWN_TEXT_BY_FORMAT, summarize_network
from tests.support.synthetic_choice_data import format_csv

GENOTYPES = {
    "genotype": ["AA"] * 10 + ["Aa"] * 20 + ["aa"] * 10,
    "trait": ["no"] * 30 + ["yes"] * 10,
    "region": ["NA"] * 10 + ["EU"] * 20 + ["APAC"] * 10,
}


def run_command(command):
    """Run a command that must succeed, and return its standard output."""
    with redirect_stdout(StringIO()) as output:
        assert main(command.split()) == 0
    return output.getvalue()


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """A directory with `data.csv`, the network learned from it in two formats, and the output of `learn`."""
    directory = tmp_path_factory.mktemp("lawn")
    with chdir(directory):
        Path("data.csv").write_text(format_csv(sample_columns(parse_network(LAWN_TEXT_BY_FORMAT["bif"]), 5000, 3)))
        Path("learn.txt").write_text(run_command("learn data.csv --out a.bif --require rain:wet"))
        run_command("convert a.bif b.xdsl.gz")
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_learn_reports_the_size_of_the_network():
    assert "3 nodes and 2 arcs" in Path("learn.txt").read_text()


def test_check_counts_the_nodes():
    assert json.loads(run_command("check a.bif --json"))["nodes"] == 3


def test_convert_keeps_the_network():
    assert summarize_network(load_network("b.xdsl.gz")) == summarize_network(load_network("a.bif"))


@pytest.mark.parametrize("server_option", ["", "--server {address}"], ids=["local", "remote"])
def test_query_applies_evidence_and_interventions(address, server_option):
    command = (
        f"query b.xdsl.gz --node wet --given rain=yes --do wind=low --json {server_option.format(address=address)}"
    )
    answer = json.loads(run_command(command))
    assert answer["nodes"] == 3
    assert answer["marginals"] == {"wet": approx({"yes": 0.9, "no": 0.1}, abs=0.04)}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("query a.bif --node wett", "did you mean 'wet'"),
        ("plan a.bif", "has no goals"),
        ("convert a.bif b.xdsl.gz", "cannot be written"),
        ("learn data.csv --out a.net", "end the name with .bif"),
    ],
)
def test_invalid_command_exits_with_a_message(capsys, command, message):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


def test_learn_reports_each_label_decision():
    Path("genotypes.csv").write_text(format_csv(GENOTYPES) + "AA,No,?\n")
    output = run_command("learn genotypes.csv --out genotypes.bif")
    assert "trait: read 'No' as 'no'. To keep each spelling, use --exact-labels trait." in output
    assert "region: read '?' as missing (1 cell)" in output
    assert "genotype: kept 'AA', 'Aa', 'aa' as written" in output
    assert load_network("genotypes.bif").variables["region"].states == ("APAC", "EU", "NA")
