"""The `advisor` commands."""

import csv
import time
import uuid
from io import StringIO
from pathlib import Path

import pytest
from pytest import approx

from tests.support.synthetic_choice_data import format_csv, generate_choice_data

POLL_INTERVAL_SECONDS = 0.05
TRAINING_TIMEOUT_SECONDS = 120


@pytest.fixture(autouse=True)
def input_files(run_cli):
    """Write past decisions, and one new case whose candidates look like a formula and a number."""
    columns, _ = generate_choice_data(0, 100)
    Path("past.csv").write_text(format_csv(columns))
    Path("new.csv").write_text("case,candidate,skill,cost,noise,colour\n7,=cmd(),-1,0,0,red\n7,-5,1,0,0,red\n")


@pytest.fixture
def training_output(run_cli):
    """The output of the command that has trained `model.json`."""
    return run_cli("advisor train past.csv --out model.json --model logit")


@pytest.fixture
def advisor_arguments(run_cli, server_flag):
    """The name of a new advisor, followed by any `--server` flag."""
    arguments = f"{uuid.uuid4().hex} {server_flag}"
    run_cli(f"advisor create {arguments} --model logistic")
    return arguments


def parse_csv(text):
    return list(csv.DictReader(StringIO(text)))


def wait_until_trained(run_cli, advisor_arguments):
    """Poll the status of an advisor until no training is in progress, and return it."""
    deadline = time.monotonic() + TRAINING_TIMEOUT_SECONDS
    while (overview := run_cli(f"advisor versions {advisor_arguments} --json"))["training"]:
        assert time.monotonic() < deadline
        time.sleep(POLL_INTERVAL_SECONDS)
    return overview


def test_train_prints_baseline(training_output):
    assert "baseline (no features)" in training_output


@pytest.mark.usefixtures("training_output")
def test_rank_prints_csv_with_formulas_escaped(run_cli):
    first, second = parse_csv(run_cli("advisor rank model.json new.csv"))
    assert list(first) == ["case", "candidate", "probability", "rank"]
    assert (first["candidate"], second["candidate"], second["rank"]) == ("-5", "'=cmd()", "2")
    assert float(first["probability"]) + float(second["probability"]) == approx(1)


@pytest.mark.usefixtures("training_output")
def test_explain_adds_contributions(run_cli):
    first, _ = parse_csv(run_cli("advisor rank model.json new.csv --explain"))
    assert float(first["from_skill"]) > 1


@pytest.mark.usefixtures("training_output")
def test_assign_applies_default_and_named_capacities(run_cli):
    rows = parse_csv(run_cli("advisor assign model.json past.csv --capacity 2 --capacity job0=0"))
    assert sorted(row["candidate"] for row in rows if row["candidate"]) == sorted(["job1", "job2", "job3"] * 2)
    assert len(rows) == 100


def test_train_does_not_overwrite_other_files(run_cli):
    assert "would be overwritten" in run_cli("advisor train past.csv --out new.csv", exit_code=2)


def test_train_error_names_the_file(run_cli):
    assert "new.csv: the column 'person' is missing" in run_cli("advisor train new.csv --out model.json", exit_code=2)


def test_missing_model_creates_no_store(run_cli):
    assert "no store" in run_cli("advisor rank model.json new.csv", exit_code=2)
    assert not Path("stratagem.db").exists()


def test_feedback_is_recorded_and_not_overwritten(run_cli, advisor_arguments):
    ranking_id = parse_csv(run_cli(f"advisor rank {advisor_arguments} new.csv"))[0]["ranking_id"]
    command = f"advisor feedback {advisor_arguments} {ranking_id}"
    assert run_cli(f"{command} '=cmd()'") == "1 added; 1 decision in total.\n"
    assert "correct" in run_cli(f"{command} --none", exit_code=2)


def test_retrain_without_decisions_is_invalid_input(run_cli, advisor_arguments):
    assert "too few" in run_cli(f"advisor retrain {advisor_arguments}", exit_code=2)


@pytest.mark.slow
def test_import_trains_a_version_that_restore_replaces(run_cli, advisor_arguments):
    assert "100 added" in run_cli(f"advisor import {advisor_arguments} past.csv")
    assert wait_until_trained(run_cli, advisor_arguments)["serving"] == 1
    lines = run_cli(f"advisor restore {advisor_arguments} 0").splitlines()
    assert "declared" in next(line for line in lines if "serving" in line)
