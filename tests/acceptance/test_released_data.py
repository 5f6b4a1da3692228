"""The store and the advisor model files that release 0.1.0 wrote give the results that it recorded."""

import csv
import json
import shutil
from contextlib import closing

import pytest
from pytest import approx

from stratagem.agent import LocalAgent, Report
from stratagem.agent.advisor import Feedback, Offers, load_scorer, load_table, rank
from stratagem.services.stores import open_store


@pytest.fixture
def release_directory(shared):
    if not (shared / "release-1").is_dir():
        pytest.skip("the shared directory has no release-1")
    return shared / "release-1"


@pytest.fixture
def stored_agent(release_directory, tmp_path):
    copy = shutil.copyfile(release_directory / "store.db", tmp_path / "store.db")
    with closing(open_store(copy)) as store:
        yield LocalAgent(store)


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def assert_rankings_match(rankings, expected_rows):
    pairs = [(ranking.case, candidate) for ranking in rankings for candidate in ranking.candidates]
    probabilities = [probability for ranking in rankings for probability in ranking.probabilities]
    assert pairs == [(row["case"], row["candidate"]) for row in expected_rows]
    assert probabilities == approx([float(row["probability"]) for row in expected_rows], abs=1e-6)


def assert_contains(actual, expected):
    """Assert that `actual` has every recorded value. Later releases may add fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("kind", ["auto", "logistic", "mlp", "trees"])
def test_model_file_gives_recorded_rankings(release_directory, kind):
    scorer = load_scorer(release_directory / f"model-{kind}.json")
    rankings = list(rank(scorer, Offers(cases=load_table(release_directory / "cases.csv"))))
    assert_rankings_match(rankings, read_rows(release_directory / f"ranks-{kind}.csv"))


def test_stored_advisor_gives_recorded_rankings(release_directory, stored_agent):
    offers = Offers(cases=load_table(release_directory / "cases.csv"))
    rankings = list(stored_agent.advisors.rank("travel", offers))
    assert_rankings_match(rankings, read_rows(release_directory / "ranks-store.csv"))


def test_stored_ranking_accepts_feedback(release_directory, stored_agent):
    row = read_rows(release_directory / "ranks-store.csv")[0]
    feedback = Feedback(ranking_id=row["ranking_id"], chosen=[row["candidate"]])
    receipt = stored_agent.advisors.submit_feedback("travel", feedback)
    assert (receipt.added, receipt.decisions) == (1, 401)


def test_stored_run_has_recorded_decision(release_directory, stored_agent):
    expected = json.loads((release_directory / "decision.json").read_text())
    assert_contains(stored_agent.get_run("kept").decision.model_dump(mode="json"), expected)


def test_stored_run_replays_to_recorded_posterior(release_directory, stored_agent):
    expected = json.loads((release_directory / "decision.json").read_text())
    decision = stored_agent.observe("kept", Report(step=4, done={}))
    assert decision.step == 5
    assert decision.parameters["rate"].mean == approx(expected["parameters"]["rate"]["mean"], abs=0.01)
