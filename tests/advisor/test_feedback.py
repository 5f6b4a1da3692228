"""Recording decisions, by feedback on a ranking or by import."""

import pytest

from stratagem.agent import Contradiction, NotFound
from stratagem.agent.advisor import Feedback, LocalAdvisors, Table, local_advisors
from stratagem.agent.advisor.messages import Receipt
from stratagem.agent.advisor.serialization import load_decision_history
from stratagem.services.client import advisors as remote_advisors
from tests.support.advisor_examples import PEOPLE_AND_JOBS, SINGLE_CASE
from tests.support.synthetic_choice_data import build_offers, build_rules, generate_choice_data, generate_decision_table

CORRECTION_RECEIPT = Receipt(added=0, corrected=1, repeated=0, decisions=1)


@pytest.fixture
def send_feedback(advisors, advisor_name):
    """A function that sends feedback on one ranking of `SINGLE_CASE`, and returns the receipt."""
    (ranking,) = advisors.rank(advisor_name, build_offers(SINGLE_CASE))
    return lambda **fields: advisors.submit_feedback(advisor_name, Feedback(ranking_id=ranking.id, **fields))


def load_history(advisors, name):
    return load_decision_history(advisors.get_repository(name).iterate_decision_batches(), recent_count=1)


def test_new_advisor_ranks_by_declared_weights(advisors, advisor_name):
    (ranking,) = advisors.rank(advisor_name, build_offers(SINGLE_CASE))
    assert (ranking.candidates, ranking.version, ranking.contributions) == (["b", "a"], 0, {"skill": [0.9, 0.2]})


def test_feedback_is_idempotent(send_feedback):
    assert send_feedback(chosen=["a"]) == Receipt(added=1, corrected=0, repeated=0, decisions=1)
    assert send_feedback(chosen=["A"]) == Receipt(added=0, corrected=0, repeated=1, decisions=1)


def test_different_choice_needs_correct(send_feedback):
    send_feedback(chosen=["a"])
    with pytest.raises(Contradiction, match="correct"):
        send_feedback(chosen=[])
    assert send_feedback(correct=True) == CORRECTION_RECEIPT


def test_unlisted_choice_differs_from_none(send_feedback):
    send_feedback(chosen=[])
    assert send_feedback(chosen=["z"], correct=True) == CORRECTION_RECEIPT.model_copy(update={"unlisted": ["z"]})


def test_unknown_ranking_is_rejected(advisors, advisor_name):
    with pytest.raises(NotFound, match="no ranking"):
        advisors.submit_feedback(advisor_name, Feedback(ranking_id="other"))


def test_history_has_ranked_features_and_last_choices():
    advisors = LocalAdvisors()
    advisors.create("a")
    (first,) = advisors.rank("a", build_offers(SINGLE_CASE | {"skill": [1, 2]}))
    (second,) = advisors.rank("a", build_offers(SINGLE_CASE | {"skill": [5, 6]}))
    unlisted = build_offers({"candidate": ["y", "z"], "skill": [8, 9]})
    advisors.submit_feedback("a", Feedback(ranking_id=second.id, chosen=["a"]))
    advisors.submit_feedback("a", Feedback(ranking_id=first.id, chosen=["b"], detailer="kim"))
    advisors.submit_feedback("a", Feedback(ranking_id=second.id, chosen=["z"], unlisted=unlisted, correct=True))
    history = load_history(advisors, "a")
    assert (history.candidates, history.chosen.tolist()) == (["a", "b", "z", "a", "b"], [0, 0, 1, 0, 1])
    assert history.columns["skill"].tolist() == [5, 6, 9, 1, 2]


def test_cases_without_person_get_distinct_persons():
    advisors = LocalAdvisors()
    advisors.create("a")
    for _ in range(2):
        (ranking,) = advisors.rank("a", build_offers(SINGLE_CASE))
        advisors.submit_feedback("a", Feedback(ranking_id=ranking.id, chosen=["a"]))
    assert len(set(load_history(advisors, "a").persons)) == 2


def test_chosen_ineligible_candidate_is_recorded_with_its_features():
    advisors = LocalAdvisors()
    advisors.create("a", build_rules(include="paper", hard=[{"person": "grade", "at_least": "job.grade"}]))
    _, ranking, _ = advisors.rank("a", PEOPLE_AND_JOBS)
    assert ranking.candidates == ["yard"]
    advisors.submit_feedback("a", Feedback(ranking_id=ranking.id, chosen=["dock"], unlisted=PEOPLE_AND_JOBS))
    history = load_history(advisors, "a")
    assert (history.candidates, history.columns["paygrade"][1]) == (["yard", "dock"], 0.5)


def test_import_skips_duplicates_and_corrects_changes(advisors, advisor_name, monkeypatch):
    monkeypatch.setattr(local_advisors, "MAX_BATCH_VALUE_COUNT", 500)
    monkeypatch.setattr(remote_advisors, "MAX_BATCH_VALUE_COUNT", 900)
    columns, _ = generate_choice_data(0, 60)
    first_cases = Table.parse({name: values[:160] for name, values in columns.items()})
    assert advisors.import_decisions(advisor_name, first_cases).added == 40
    columns["chosen"][:4] = [0] * 4
    reversed_rows = Table.parse({name: values[::-1] for name, values in columns.items()})
    receipt = advisors.import_decisions(advisor_name, reversed_rows)
    assert receipt == Receipt(added=20, corrected=1, repeated=39, decisions=60)


def test_import_distinguishes_cases_with_equal_ids(advisors, advisor_name):
    advisors.import_decisions(advisor_name, generate_decision_table(0, 10))
    assert advisors.import_decisions(advisor_name, generate_decision_table(1, 10)).added == 10


def test_import_sorts_by_time():
    advisors = LocalAdvisors()
    advisors.create("a")
    columns, _ = generate_choice_data(0, 3)
    columns["time"] = [date for date in ("13/02/2030", "01/03/2030", "02/01/2030") for _ in range(4)]
    advisors.import_decisions("a", Table.parse(columns))
    assert load_history(advisors, "a").ids == ["2", "0", "1"]
