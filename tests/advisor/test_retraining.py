"""Retraining on request and in the background, promotion, and restoring a version."""

from typing import NamedTuple

import pytest
from pytest import approx

from stratagem.agent import InvalidInput, TooFewDecisions
from stratagem.agent.advisor import Feedback, LocalAdvisors, Overview, Version
from stratagem.agent.storage import MemoryStore
from tests.support.advisor_examples import SINGLE_CASE, SKILL_CONSTRAINT
from tests.support.synthetic_choice_data import build_offers, build_rules, generate_choice_data, generate_decision_table

ADVISOR_NAME = "two versions"


class RetrainingHistory(NamedTuple):
    """Two retrainings: the first model beats the declared weights, and the second does not."""

    first_version: Version
    candidates_after_first: list[str]
    second_version: Version
    overview_after_second: Overview


def rank_single_case(advisors, name, **changed_columns):
    (ranking,) = advisors.rank(name, build_offers(SINGLE_CASE | changed_columns))
    return ranking


@pytest.fixture(scope="module")
def history(client):
    advisors = client.advisors
    advisors.create(ADVISOR_NAME, build_rules(soft=SKILL_CONSTRAINT, retrain_after=0))
    advisors.import_decisions(ADVISOR_NAME, generate_decision_table(0, 300, coefficients=(-2, 1)))
    first_version = advisors.retrain(ADVISOR_NAME)
    candidates_after_first = rank_single_case(advisors, ADVISOR_NAME).candidates
    advisors.restore_model(ADVISOR_NAME, 0)
    # The latest decisions follow the declared weights, which a model of the earlier ones cannot know.
    advisors.import_decisions(ADVISOR_NAME, generate_decision_table(1, 30, coefficients=(6, 0), first_case=300))
    second_version = advisors.retrain(ADVISOR_NAME)
    yield RetrainingHistory(first_version, candidates_after_first, second_version, advisors.list_models(ADVISOR_NAME))
    advisors.delete(ADVISOR_NAME)


def test_better_challenger_is_promoted(history):
    version = history.first_version
    assert (version.number, version.promoted, version.last, version.tested_on) == (1, True, 270, 30)
    assert history.candidates_after_first == ["a", "b"]


def test_worse_challenger_is_stored_but_not_promoted(history):
    version = history.second_version
    assert version.recent.log_loss > version.rival.log_loss
    assert (version.promoted, history.overview_after_second.serving) == (False, 0)
    assert history.overview_after_second.versions[1:] == [history.first_version, version]


@pytest.mark.usefixtures("history")
def test_any_version_can_be_restored(client):
    advisors = client.advisors
    assert advisors.restore_model(ADVISOR_NAME, 2).serving == 2
    assert rank_single_case(advisors, ADVISOR_NAME).version == 2
    assert advisors.restore_model(ADVISOR_NAME, 0).serving == 0
    assert rank_single_case(advisors, ADVISOR_NAME).candidates == ["b", "a"]


@pytest.mark.usefixtures("history")
def test_unknown_version_is_rejected(client):
    with pytest.raises(InvalidInput, match="must be from 0 to 2, got 3"):
        client.advisors.restore_model(ADVISOR_NAME, 3)


def test_retraining_needs_thirty_decisions(advisors, advisor_name):
    with pytest.raises(TooFewDecisions, match="needs 30, got 0"):
        advisors.retrain(advisor_name)


@pytest.mark.slow
def test_background_retraining_adapts_to_drift():
    store = MemoryStore()
    advisors = LocalAdvisors(store)
    advisors.create("a", build_rules(retrain_after=100))
    advisors.import_decisions("a", generate_decision_table(0, 600))
    advisors.wait()
    assert rank_single_case(advisors, "a", colour=["", ""]).pick == "b"

    columns, _ = generate_choice_data(1, 100, coefficients=(-2, -1), first_case=600)
    choices = [name for name, chosen in zip(columns["candidate"], columns["chosen"], strict=True) if chosen]
    for ranking, choice in zip(advisors.rank("a", build_offers(columns)), choices, strict=True):
        advisors.submit_feedback("a", Feedback(ranking_id=ranking.id, chosen=[choice]))
    advisors.wait()

    second_instance = LocalAdvisors(store)
    overview = second_instance.list_models("a")
    assert (overview.serving, overview.drift.after) == (2, approx(600, abs=10))
    assert overview.drift.shifts["skill"] < -5
    assert rank_single_case(second_instance, "a", colour=["", ""]).pick == "a"


def test_background_failure_appears_in_overview():
    advisors = LocalAdvisors()
    advisors.create("a", build_rules(retrain_after=5))
    advisors.import_decisions("a", generate_decision_table(0, 6))
    advisors.wait()
    assert "too few decisions" in advisors.list_models("a").problem


@pytest.mark.slow
def test_model_is_not_committed_to_recreated_advisor(monkeypatch):
    store = MemoryStore()
    advisors = LocalAdvisors(store)
    collection = store.get_collection("advisors")
    get_attachment = collection.get_attachment
    recreated_names = []

    def get_attachment_and_recreate_advisor(name, key):
        """Replace the advisor once the training has read its only batch of decisions."""
        body = get_attachment(name, key)
        advisors.delete(name)
        recreated_names.append(advisors.create(name, build_rules()).name)
        return body

    monkeypatch.setattr(collection, "get_attachment", get_attachment_and_recreate_advisor)
    advisors.create("a", build_rules(retrain_after=100))
    advisors.import_decisions("a", generate_decision_table(0, 100))
    advisors.wait()
    assert recreated_names == ["a"]
    assert len(advisors.list_models("a").versions) == 1
