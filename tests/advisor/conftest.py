"""Fixtures for the tests that run against both implementations of `Advisors`."""

import uuid

import pytest

from tests.support.advisor_examples import SKILL_CONSTRAINT
from tests.support.synthetic_choice_data import build_rules


@pytest.fixture
def advisors(any_agent):
    """The advisors in this process, and then over gRPC."""
    return any_agent.advisors


@pytest.fixture
def advisor_name(advisors):
    """The name of a new advisor that ranks by skill and never retrains by itself."""
    return advisors.create(f"advisor {uuid.uuid4().hex}", build_rules(soft=SKILL_CONSTRAINT, retrain_after=0)).name
