"""Creating, replacing and deleting an advisor, and the durability of its log."""

import pytest
from pytest import approx

from harness import start_server_process
from stratagem.agent import AlreadyExists, NotFound
from stratagem.agent.advisor import Feedback, LocalAdvisors
from stratagem.agent.advisor.events import (
    DecisionsRecorded,
    ModelRestored,
    ModelTrained,
    RequestAnswered,
    RulesDeclared,
    deserialize_event,
    serialize_event,
)
from stratagem.agent.advisor.messages import Summary, Version
from stratagem.agent.storage import MemoryStore
from stratagem.services import Client
from tests.support.advisor_examples import PEOPLE_AND_JOBS, SINGLE_CASE, SKILL_CONSTRAINT
from tests.support.synthetic_choice_data import build_offers, build_rules


def test_create_with_equal_rules_is_idempotent(advisors, advisor_name):
    assert advisors.create(advisor_name, build_rules(soft=SKILL_CONSTRAINT, retrain_after=0)).name == advisor_name


def test_create_with_other_rules_is_rejected(advisors, advisor_name):
    with pytest.raises(AlreadyExists):
        advisors.create(advisor_name, build_rules())


def test_replaced_rules_apply_to_rank_and_assign(advisors, advisor_name):
    advisors.create(advisor_name, build_rules(include="paper"), replace=True)
    assert advisors.rank(advisor_name, PEOPLE_AND_JOBS)[0].scores[0] == approx(0.789)
    assert advisors.assign(advisor_name, PEOPLE_AND_JOBS).placements[0].case in ("ana", "bo")


def test_deleted_advisor_is_not_found(advisors, advisor_name):
    advisors.delete(advisor_name)
    with pytest.raises(NotFound, match="no advisor"):
        advisors.rank(advisor_name, PEOPLE_AND_JOBS)


def test_delete_removes_rankings(advisors, advisor_name):
    (ranking,) = advisors.rank(advisor_name, build_offers(SINGLE_CASE))
    advisors.delete(advisor_name)
    advisors.create(advisor_name)
    with pytest.raises(NotFound, match="no ranking"):
        advisors.submit_feedback(advisor_name, Feedback(ranking_id=ranking.id))


def test_second_instance_sees_recreated_advisor():
    store = MemoryStore()
    writer = LocalAdvisors(store)
    reader = LocalAdvisors(store)
    writer.create("a", build_rules(soft=SKILL_CONSTRAINT))
    assert reader.rank("a", build_offers(SINGLE_CASE))[0].pick == "b"
    writer.delete("a")
    writer.create("a", build_rules(soft={"noise": {"job": "noise", "scale": [0, 1]}}))
    assert list(reader.rank("a", build_offers(SINGLE_CASE))[0].contributions) == ["noise"]


@pytest.mark.slow
def test_ranking_survives_server_kill(tmp_path):
    store_file = str(tmp_path / "store.db")
    with start_server_process(store_file) as (_, address), Client(address) as client:
        client.advisors.create("a")
        (ranking,) = client.advisors.rank("a", build_offers(SINGLE_CASE))
    with start_server_process(store_file) as (_, address), Client(address) as client:
        assert client.advisors.submit_feedback("a", Feedback(ranking_id=ranking.id, chosen=["a"])).added == 1


@pytest.mark.parametrize(
    ("kind", "event"),
    [
        ("declared", RulesDeclared(rules=build_rules())),
        ("decided", DecisionsRecorded(attachment=".a", keys=["k"], picks=["p"])),
        ("trained", ModelTrained(attachment=".a", version=Version(number=1, summary=Summary(model="logit")))),
        ("restored", ModelRestored(version=0)),
        ("answered", RequestAnswered(reply="")),
    ],
)
def test_event_is_stored_under_its_format_1_kind(kind, event):
    entry = serialize_event(event)
    assert (entry.kind, deserialize_event(entry)) == (kind, event)
