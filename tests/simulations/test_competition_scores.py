"""The scores and the overrun criterion of the competition benchmark."""

import pytest
from pytest import approx

from competition_report import (
    EpisodeRecord,
    EpisodeSpec,
    compute_domain_score,
    compute_suite_score,
    tabulate_score_gains,
)
from harness import is_overrun
from rddl_episodes import EpisodeResult

INSTANCES = {"1": {"baseline": 0, "reference": 10}, "2": {"baseline": -20, "reference": 10}}
REFERENCES = {"first": {"instances": INSTANCES}, "second": {"instances": INSTANCES}}


def build_records(domain, returns_by_instance):
    return [
        EpisodeRecord(
            spec=EpisodeSpec(domain=domain, instance=instance, seed=seed),
            result=EpisodeResult(total_reward),
            load_seconds=0,
        )
        for instance, returns in returns_by_instance.items()
        for seed, total_reward in enumerate(returns)
    ]


def test_domain_score_is_a_ratio_of_sums():
    score = compute_domain_score(build_records("first", {1: [7, 13], 2: [-14, -6]}), REFERENCES)

    assert score == approx(((10 + 10) / 40, 5 / 40))


def test_suite_score_caps_each_domain():
    records = build_records("first", {1: [100]}) + build_records("second", {1: [5]})

    assert compute_suite_score(records, REFERENCES).mean == approx((1.5 + 0.5) / 2)


def test_score_gain_pairs_seeds_and_caps_only_the_suite():
    records = build_records("a/first", {1: [4, 8, 99]}) + build_records("a/second", {1: [30, 50]})
    baseline_records = build_records("a/first", {1: [3, 5]}) + build_records("a/second", {1: [20, 20]})
    references = {f"a/{domain}": published for domain, published in REFERENCES.items()}

    _, *rows = tabulate_score_gains(records, baseline_records, references)

    assert rows == [["first", "2", "0.200 ± 0.100"], ["second", "2", "2.000 ± 1.000"], ["suite", "4", "0.100 ± 0.050"]]


@pytest.mark.parametrize(
    ("seconds", "time_limit", "expected"), [(0.109, 0.1, False), (0.111, 0.1, True), (0.014, 0.01, False)]
)
def test_overrun_exceeds_both_tolerances(seconds, time_limit, expected):
    assert is_overrun(seconds, time_limit) == expected
