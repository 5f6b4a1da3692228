"""Posteriors become the priors of a new mission, from a run or from its log."""

from typing import NamedTuple

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Agent, Amendment, Decision, Mission, OutOfTurn, Report, parse_mission
from stratagem.agent.formats.mission_io import serialize_mission
from tests.support.filter_driver import MINIMAL_SEARCH, FilterRunDriver, build_reports
from tests.support.forward_oracle import compute_moments, filter_units
from tests.support.hidden_missions import build_wear_mission, get_wear_readings, simulate_idle_reports

MISSION = parse_mission("""
    horizon: 3
    parameters: {bounded: {uniform: [0.2, 0.6], forget: 0.5}}
    events:
      a: {p: {beta: [1, 2]}}
      b: {p: bounded}
      c: {p: {experts: [0.2, 0.6]}}
      sky: {states: [sun, rain], p: {dirichlet: {sun: 1, rain: 1}}}
      fresh: {p: {beta: [1, 1], redraw: true}}
    effects: {fire: {parents: [a], table: [0.1, 0.5], confidence: 10}}
    goals: [{node: fire, at: 1..3}]
""")
OBSERVED = {"a": True, "b": True, "c": True, "fresh": True, "fire": True, "sky": "rain"}
REPORTS = build_reports([OBSERVED, OBSERVED])
LOG = [REPORTS[0], Amendment(set={"budget": 3}, forecast={"a": {3: 0.5}}), REPORTS[1]]


class ExportedRun(NamedTuple):
    agent: Agent
    driver: FilterRunDriver
    last_decision: Decision
    mission: Mission


@pytest.fixture(scope="module", params=["agent", "client"])
def exported(request):
    agent = request.getfixturevalue(request.param)
    driver = FilterRunDriver(agent, MISSION)
    decisions = list(agent.drive_run(driver.run_id, LOG))
    return ExportedRun(agent, driver, decisions[-1], agent.export_mission(driver.run_id))


def test_export_adds_counts_to_priors(exported):
    assert exported.mission.events["a"].p.beta == [3, 2]
    assert exported.mission.effects["fire"].table[1].beta == [7, 5]


def test_export_omits_amendments(exported):
    assert exported.mission.budget is None


def test_refit_from_log_equals_export(exported):
    assert exported.agent.refit(MISSION, [LOG]).model_dump() == exported.mission.model_dump()


def test_export_survives_serialization(exported):
    assert parse_mission(serialize_mission(exported.mission, False)).model_dump() == exported.mission.model_dump()


def test_exported_priors_equal_run_posteriors(exported):
    priors = exported.agent.start_run(exported.mission, MINIMAL_SEARCH).decision.parameters

    for name, prior in priors.items():
        assert dict(prior) == approx(dict(exported.last_decision.parameters[name]), abs=1e-6)


def test_run_continues_after_export(exported):
    assert exported.driver.send_report(3, done={}).step is None


def test_refit_accumulates_several_logs(any_agent):
    assert any_agent.refit(MISSION, [LOG, LOG]).events["sky"].p.dirichlet == {"rain": 5, "sun": 1}


def test_refit_with_hidden_causes_is_near_exact_posterior(agent):
    logs = [simulate_idle_reports(build_wear_mission(0.3, 0.7, 40), seed) for seed in range(5)]
    onsets = (np.arange(200) + 0.5) / 200
    independent_readings = np.hstack([get_wear_readings(log) for log in logs])
    weights, _ = filter_units(np.zeros(200), onsets[:, None], independent_readings, hit_rate=0.7)
    mean, std = compute_moments(weights, onsets)

    alpha, beta = agent.refit(build_wear_mission("{beta: [1, 1]}", 0.7, 40), logs).parameters["onset"].beta

    assert alpha / (alpha + beta) == approx(mean, abs=0.3 * std)


def test_error_in_log_has_its_field_path(any_agent):
    with pytest.raises(OutOfTurn, match=r"logs\[1\]\[1\].step: step 3 is in the future"):
        any_agent.refit(MISSION, [[], [Report(step=1, done={}), Report(step=3)]])
