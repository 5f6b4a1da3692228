"""A run raises a change alarm while a node's observations keep contradicting its forecasts."""

import pytest
from pytest import approx

from stratagem.agent import parse_mission
from tests.support.filter_driver import FilterRunDriver, build_reports
from tests.support.hidden_missions import build_wear_mission, simulate_idle_reports


@pytest.fixture(scope="module", params=["after", "never"])
def wind_observability(request):
    return request.param


@pytest.fixture(scope="module", params=["agent", "client"])
def alarms_by_step(request, wind_observability):
    """The alarms of a run in which the unlikely `alarm` is true at step 2 and at steps 11 to 20."""
    mission = parse_mission(f"""
        horizon: 60
        events: {{wind: {{p: 0.2, seen: {wind_observability}}}}}
        effects: {{alarm: {{parents: [wind], table: [0.05, 0.3]}}}}
        goals: [{{node: alarm}}]
    """)
    wind = {"wind": False} if wind_observability == "after" else {}
    reports = build_reports(wind | {"alarm": step == 2 or 10 < step <= 20} for step in range(1, 61))
    decisions = FilterRunDriver(request.getfixturevalue(request.param), mission).send_reports(reports)
    return {step: decision.surprises for step, decision in enumerate(decisions, 1)}


def test_alarm_needs_several_observations(alarms_by_step):
    assert not any(alarm.node == "alarm" for step in range(1, 15) for alarm in alarms_by_step[step])


def test_alarm_compares_observed_and_expected_counts(alarms_by_step, wind_observability):
    forecast = 0.05 if wind_observability == "after" else 0.1

    (alarm,) = alarms_by_step[20]

    assert (alarm.node, alarm.state) == ("alarm", "true")
    assert alarm.seen >= 10
    assert alarm.expected == approx((21 - alarm.since) * forecast)


def test_alarm_clears_when_forecasts_fit_again(alarms_by_step):
    assert not any(alarm.node == "alarm" for step in range(51, 61) for alarm in alarms_by_step[step])


@pytest.mark.slow
def test_correct_model_rarely_raises_alarm(agent):
    mission = build_wear_mission("{beta: [2, 8]}", "{uniform: [0.4, 1]}", 25)

    runs = [FilterRunDriver(agent, mission).send_reports(simulate_idle_reports(mission, seed)) for seed in range(12)]

    assert sum(any(decision.surprises for decision in decisions) for decisions in runs) <= 1
