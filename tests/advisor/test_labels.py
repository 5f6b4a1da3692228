"""A person, job or category called `None`, `NA` or `null` is not a missing value."""

import pytest

from stratagem.agent.advisor import Feedback, LocalAdvisors, Offers, load_table, parse_rules, rank, train
from stratagem.agent.advisor.scorer import build_declared_scorer
from tests.support.synthetic_choice_data import build_rules, format_csv, generate_choice_data

NAMES = ["None", "NA", "null", "nan"]


@pytest.fixture
def load_columns(tmp_path):
    def load_as_csv(**columns):
        (tmp_path / "table.csv").write_text(format_csv(columns))
        return load_table(tmp_path / "table.csv")

    return load_as_csv


def list_eligible_jobs(condition, people, jobs):
    scorer = build_declared_scorer(parse_rules(f"hard: [{condition}]"))
    return {ranking.case: sorted(ranking.candidates) for ranking in rank(scorer, Offers(people=people, jobs=jobs))}


def test_names_and_categories_are_matched(load_columns):
    people = load_columns(person=NAMES, region=NAMES)
    jobs = load_columns(job=NAMES, region=NAMES)
    eligible_jobs = list_eligible_jobs("{person: region, equals: job.region}", people, jobs)
    assert eligible_jobs == {name: [name] for name in NAMES}


def test_feedback_records_a_candidate_called_null(load_columns):
    advisors = LocalAdvisors()
    advisors.create("yard", parse_rules("soft: {fit: {job: fit, scale: [0, 1]}}"))
    (ranking,) = advisors.rank("yard", Offers(cases=load_columns(candidate=NAMES, fit=[0.1, 0.2, 0.3, 0.4])))
    advisors.submit_feedback("yard", Feedback(ranking_id=ranking.id, chosen="null"))
    assert advisors.submit_feedback("yard", Feedback(ranking_id=ranking.id, chosen=["null"])).repeated == 1


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("{person: level, equals: job.level}", {"ana": ["cook"], "ben": ["welder"]}),
        ("{person: level, at_least: job.level, order: [none, 1, 2]}", {"ana": ["cook"], "ben": ["cook", "welder"]}),
        ("{person: level, at_least: job.level}", {"ana": ["cook"], "ben": ["cook", "welder"]}),
    ],
)
def test_none_among_codes_in_a_condition(load_columns, condition, expected):
    people = load_columns(person=["ana", "ben"], level=["none", 2])
    jobs = load_columns(job=["cook", "welder"], level=["none", 2])
    assert list_eligible_jobs(condition, people, jobs) == expected


def test_none_among_codes_is_a_feature_level(load_columns):
    columns, _ = generate_choice_data(0, 60)
    columns["colour"] = [{"red": "None", "green": 1, "blue": 2}[colour] for colour in columns["colour"]]
    features = train(load_columns(**columns), build_rules()).encoding.features
    assert {feature.name: sorted(feature.levels) for feature in features}["colour"] == ["1", "2", "none"]
