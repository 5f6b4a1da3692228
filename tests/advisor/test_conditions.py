"""Hard constraints select the eligible pairs, and soft constraints give the declared scores."""

import pytest
from pytest import approx

from stratagem.agent import InvalidInput
from stratagem.agent.advisor import Offers, parse_rules, rank
from stratagem.agent.advisor.scorer import build_declared_scorer
from tests.support.advisor_examples import PEOPLE_AND_JOBS

TWO_HARD_CONSTRAINTS = "hard: [{person: grade, at_least: job.grade}, {person: skills, includes: weld}]"


def rank_by_case(rules_text, offers=PEOPLE_AND_JOBS):
    scorer = build_declared_scorer(parse_rules(rules_text))
    return {ranking.case: ranking for ranking in rank(scorer, offers)}


@pytest.mark.parametrize(
    ("condition", "expected_pairs"),
    [
        ("{person: grade, at_least: job.grade}", "ana-dock ana-yard bo-yard cy-yard"),
        ("{job: grade, at_most: person.grade}", "ana-dock ana-yard bo-yard cy-yard"),
        ("{person: Grade, above: 3, below: 9}", "ana-dock ana-yard"),
        ("{person: skills, includes: job.needs}", "ana-dock ana-yard bo-yard cy-yard"),
        ("{person: skills, includes: diesel}", "ana-dock ana-yard bo-dock bo-yard"),
        ("{person: free, at_most: job.starts}", "ana-dock ana-yard bo-yard cy-yard"),
        ("{person: free, above: 2030-02-28}", "bo-dock bo-yard"),
        ("{person: region, equals: job.region}", "ana-dock"),
        ("{person: region, differs: job.region}", "ana-yard bo-dock bo-yard"),
        ("{job: location, in: person.wants}", "ana-dock ana-yard bo-dock"),
        ("{person: grade, in: [3, 4]}", "bo-dock bo-yard"),
        ("{person: rank, at_least: job.rank, order: [E3, E4, E5]}", "ana-dock ana-yard bo-yard cy-yard"),
        ("{person: region, equals: \"__import__('os')\"}", ""),
    ],
)
def test_hard_constraint_partitions_pairs(condition, expected_pairs):
    rankings = rank_by_case(f"hard: [{condition}]")
    pairs = [f"{person}-{job}" for person, ranking in rankings.items() for job in ranking.candidates]
    assert sorted(pairs) == expected_pairs.split()
    for ranking in rankings.values():
        assert sorted([*ranking.candidates, *ranking.excluded]) == ["dock", "yard"]


def test_exclusion_lists_every_violation_with_its_values():
    rankings = rank_by_case(TWO_HARD_CONSTRAINTS)
    assert rankings["bo"].excluded["dock"] == (
        "person.grade (3) is not at least job.grade (4); person.skills (diesel) does not include weld"
    )
    assert "person.grade (empty)" in rankings["cy"].excluded["dock"]


def test_case_without_eligible_candidate_predicts_none():
    ranking = rank_by_case(TWO_HARD_CONSTRAINTS)["cy"]
    assert (ranking.none, ranking.pick) == (1, None)


def test_declared_score_is_weighted_mean_of_soft_constraints():
    ranking = rank_by_case("include: paper")["ana"]
    assert ranking.candidates == ["dock", "yard"]
    assert ranking.scores == approx([0.316 + 0.064 / 2 + 0.358 / 2 + 0.262, 0.316 / 4 + 0.064])
    assert ranking.contributions["paygrade"] == approx([0.179, 0])


def test_soft_constraint_replaces_included_one():
    condition = "{person: region, to: job.region, table: {east: {abroad: 0.5}}, weight: 0.262}"
    ranking = rank_by_case(f"include: paper\nsoft: {{geographic_location: {condition}}}")["ana"]
    assert ranking.contributions["geographic_location"] == approx([0, 0.131])


def test_for_each_job_ranks_people():
    offers = PEOPLE_AND_JOBS.model_copy(update={"for_each": "job"})
    ranking = rank_by_case("soft: {near: {person: grade, near: job.grade, within: 4}}", offers)["dock"]
    assert (ranking.candidates, ranking.scores) == (["ana", "bo", "cy"], [0.75, 0.75, 0])


@pytest.mark.parametrize(
    ("rules_text", "message"),
    [
        ("hard: [{person: grade, at_leest: 3}]", r"rules:1: hard\[0\].at_leest: .*did you mean 'at_least'"),
        ("hard: [{person: grade}]", "has no operator; add one of: equals, differs, in,"),
        ("hard: [{person: grade, job: grade, equals: 1}]", "exactly one of `person` and `job`"),
        ("hard: [{person: grade, near: 3, within: 1}]", "move it to `soft`"),
        ("soft: {a: {person: grade, near: 3}}", "`near` and `within` require each other"),
        ("hard: [{person: grad, at_least: 3}]", "'grad' is missing from the people; did you mean 'grade'"),
        ("hard: [{person: grade, equals: job.town}]", "'town' is missing from the jobs"),
        ("hard: [{person: rank, at_least: 3}]", "person.rank of ana: 'E5' is not a number"),
        ("hard: [{person: rank, at_least: E4, order: [E4, E5]}]", "person.rank of bo: no rank 'e3'"),
        ("features: [grade]", "person.grade or job.grade"),
    ],
)
def test_invalid_rules_are_rejected(rules_text, message):
    with pytest.raises(InvalidInput, match=message):
        rank_by_case(rules_text)


def test_date_is_not_compared_with_plain_number():
    people = [{"person": "ana", "free": 45366}]  # A spreadsheet's serial number for a date.
    offers = Offers.parse({"people": people, "jobs": [{"job": "cook", "starts": "2024-05-01"}]})
    with pytest.raises(InvalidInput, match=r"job\.starts holds dates and person\.free plain numbers"):
        rank_by_case("hard: [{person: free, at_most: job.starts}]", offers)
