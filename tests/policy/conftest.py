"""A solved mission for each method."""

from functools import cache
from typing import NamedTuple

import pytest

from stratagem.agent import Mission
from tests.support.policy_missions import MISSION_BY_METHOD, solve_by_method

get_solution = cache(solve_by_method)


class SolvedMission(NamedTuple):
    mission: Mission
    policy_file: bytes


@pytest.fixture(params=MISSION_BY_METHOD)
def solved(request):
    """Runs the test once for each method."""
    return SolvedMission(MISSION_BY_METHOD[request.param], get_solution(request.param).policy_file)


@pytest.fixture
def machine():
    """The machine mission with its optimal policy."""
    return SolvedMission(MISSION_BY_METHOD["dynamic-programming"], get_solution("dynamic-programming").policy_file)


@pytest.fixture
def waiting():
    """The mission with a `seen: before` event, and its policy graph."""
    return SolvedMission(MISSION_BY_METHOD["belief-tree"], get_solution("belief-tree").policy_file)
