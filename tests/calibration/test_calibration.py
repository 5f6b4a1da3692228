"""Every family meets the criteria. Coverage of 99% in each family implies it for the pooled estimates."""

import pytest

from tests.calibration.criteria import list_failures
from tests.calibration.runner import FAMILIES, generate_case, run_case

MIN_TOTAL_CASE_COUNT = 2000


def check_family(agent, family, case_count):
    failures = list_failures([run_case(agent, generate_case(family, seed), seed) for seed in range(case_count)])
    command = f"python -m tests.calibration {family} --seed SEED --dump DIRECTORY"
    assert not failures, "\n".join([*failures, f"To reproduce: {command}"])


@pytest.mark.parametrize("family", [family for family, counts in FAMILIES.items() if counts.sample])
def test_sample_is_calibrated(agent, family):
    check_family(agent, family, FAMILIES[family].sample)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_all_cases_are_calibrated(agent, family):
    check_family(agent, family, FAMILIES[family].full)


def test_slow_tests_have_enough_cases():
    assert sum(counts.full for counts in FAMILIES.values()) >= MIN_TOTAL_CASE_COUNT
