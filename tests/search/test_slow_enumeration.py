"""An enumeration whose time the cost model underestimates."""

import pytest
from pytest import approx

from stratagem.agent import Settings, parse_mission
from stratagem.agent.search.problem import SearchProblem

ACTION_COUNT = 13
HORIZON = 2
SUCCESS_PROBABILITY = 0.5


@pytest.fixture
def mission(monkeypatch):
    """2**26 plans that seem affordable. Every action is worth taking, so the best plan is the last to be enumerated."""
    monkeypatch.setattr(SearchProblem, "estimate_plan_seconds", lambda *_: 1e-9)
    indices = range(ACTION_COUNT)
    return parse_mission(
        {
            "horizon": HORIZON,
            "actions": {f"act_{index}": {} for index in indices},
            "effects": {
                f"done_{index}": {"parents": [f"act_{index}"], "table": [0, SUCCESS_PROBABILITY]} for index in indices
            },
            "goals": [{"node": f"done_{index}", "at": f"1..{HORIZON}"} for index in indices],
            "objective": "sum",
        }
    )


def test_automatic_search_falls_back_to_local_search(agent, mission):
    plan = agent.plan(mission, Settings(seconds=2, method="exact"))
    assert plan.value.mean == approx(ACTION_COUNT * HORIZON * SUCCESS_PROBABILITY)


def test_requested_enumeration_is_not_replaced(agent, mission):
    plan = agent.plan(mission, Settings(seconds=0.3, method="exact", search="exhaustive"))
    assert plan.value.mean < ACTION_COUNT * HORIZON * SUCCESS_PROBABILITY
