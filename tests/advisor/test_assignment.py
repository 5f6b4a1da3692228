"""`assign` finds the maximum total within the capacities."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput
from stratagem.agent.advisor import Offers, Quotas, Table, assign, parse_rules, rank
from stratagem.agent.advisor.scorer import build_declared_scorer
from tests.support.advisor_examples import JOBS, PEOPLE_AND_JOBS
from tests.support.synthetic_choice_data import build_offers


def build_scorer(rules_text):
    return build_declared_scorer(parse_rules(rules_text))


def respects_capacities(candidates, capacities):
    counts = Counter(candidates)
    return all(counts[name] <= capacity for name, capacity in capacities.items())


def enumerate_best_total(rankings, objective, capacities):
    """Return the maximum total over all assignments. Each case gets one of its candidates, or None."""
    options_by_case = []
    for ranking in rankings:
        weights = ranking.probabilities if objective == "probability" else ranking.scores
        options_by_case.append([(None, 0), *zip(ranking.candidates, weights, strict=True)])
    return max(
        sum(weight for _, weight in selection)
        for selection in product(*options_by_case)
        if respects_capacities([candidate for candidate, _ in selection], capacities)
    )


@pytest.mark.parametrize("objective", ["probability", "score"])
@pytest.mark.parametrize("seed", range(20))
def test_assignment_matches_enumeration(seed, objective):
    rng = np.random.default_rng(seed)
    # With the lower means, most scores are negative.
    mean_fit = rng.uniform(-1, 0.5)
    rows = [
        {"case": case_id, "candidate": job, "fit": mean_fit + rng.uniform(-1, 1)}
        for case_id in "abcde"
        for job in "xyz"
        if job == "x" or rng.random() < 0.6
    ]
    capacities = {job: int(rng.integers(0, 4)) for job in sorted({row["candidate"] for row in rows})}
    scorer = build_scorer("soft: {fit: {job: fit, scale: [0, 1]}}")
    offers = build_offers(rows)

    assignment = assign(scorer, offers, Quotas(capacity=capacities, by=objective))

    assert assignment.total == approx(enumerate_best_total(rank(scorer, offers), objective, capacities), abs=1e-5)
    assigned_cases = [placement.case for placement in assignment.placements]
    assert sorted(assigned_cases + assignment.unassigned) == list("abcde")
    assert respects_capacities([placement.candidate for placement in assignment.placements], capacities)


def test_higher_total_beats_more_placements():
    scorer = build_scorer("""
        hard: [{person: can, includes: job.job}]
        soft: {fit: {person: person, to: job.job, table: {a: {x: 0.9, y: 0.1}, b: {x: 0.2}}}}
    """)
    people = [{"person": "a", "can": "x;y"}, {"person": "b", "can": "x"}]
    offers = Offers.parse({"people": people, "jobs": [{"job": "x"}, {"job": "y"}]})
    assignment = assign(scorer, offers, Quotas(by="score"))
    assert (assignment.total, assignment.unassigned) == (approx(0.9), ["b"])


def test_capacity_column_applies_to_eligible_people():
    dock, yard = JOBS
    offers = Offers(people=PEOPLE_AND_JOBS.people, jobs=Table.parse([dock | {"capacity": 3}, yard]))
    assignment = assign(build_scorer("include: paper\nhard: [{person: grade, at_least: 1}]"), offers)
    pairs = [(placement.case, placement.candidate) for placement in assignment.placements]
    assert (pairs, assignment.unassigned) == ([("ana", "dock"), ("bo", "dock")], ["cy"])


def test_capacity_of_unknown_candidate_is_rejected():
    with pytest.raises(InvalidInput, match="did you mean 'dock'"):
        assign(build_scorer("include: paper"), PEOPLE_AND_JOBS, Quotas(capacity={"dok": 1}))


@pytest.mark.parametrize(
    ("capacities", "message"),
    [([1.5, 1.5], "must be an integer from 0 to 1,000,000,000, got 1.5"), ([1, 2], "must be the same in all rows")],
)
def test_invalid_capacity_column_is_rejected(capacities, message):
    offers = build_offers({"case": [1, 2], "candidate": ["x", "x"], "capacity": capacities})
    with pytest.raises(InvalidInput, match=f"capacity of x: {message}"):
        assign(build_scorer("{}"), offers)
