"""`replay` sends a log to an agent, and reports where the agent would have acted differently."""

import math

from stratagem.agent import Report, Settings
from stratagem.simulations import replay


def test_differences_list_the_recommended_actions(any_agent, seaport):
    log = [
        ("log:1", Report(step=1, done={"stop_boats": "TRUE", "advance": False})),
        ("log:2", Report(step=2, done={})),
    ]
    result = replay(any_agent, seaport, log, Settings(seed=1))
    assert [decision.step for decision in result.decisions] == [1, 2, 3]
    differences = [(difference.step, difference.advised) for difference in result.differences]
    assert differences == [(2, {"stop_aircraft": "true"})]


def test_speed_delays_only_reports_that_complete_a_step(agent, seaport, monkeypatch):
    timeline = []  # The events as they are answered, and the delays in units of one step's duration.
    monkeypatch.setattr("time.sleep", lambda seconds: timeline.append(math.ceil(seconds / 1000)))
    reports = [Report(step=1, done={}), Report(step=2, observed={"aircraft": True}), Report(step=2, done={})]
    log = [("log", report) for report in reports]
    replay(agent, seaport, log, speed=0.001, on_decision=lambda event, *_: timeline.append(event))
    assert timeline == [None, 1, reports[0], reports[1], 2, reports[2]]
