"""Under a short time limit, the filter of a wide mission with parameters does less work, and reports its error."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Mission, Settings
from stratagem.agent.inference.belief import conditioning
from tests.support.filter_driver import build_reports, filter_reports

UNIT_COUNT = 11
STEP_COUNT = 6


@pytest.fixture(scope="module")
def mission():
    """A ring of hidden faults that spread at two unknown rates, each with a noisy alarm."""
    effects = {}
    for unit in range(UNIT_COUNT):
        parents = [f"prev.fault_{unit}", f"prev.fault_{(unit - 1) % UNIT_COUNT}"]
        effects[f"fault_{unit}"] = {"seen": "never", "parents": parents, "table": ["onset", "spread", 0.7, 0.95]}
        effects[f"alarm_{unit}"] = {"parents": [f"fault_{unit}"], "table": [0.2, 0.8]}
    parameters = {"onset": {"beta": [2, 8]}, "spread": {"beta": [5, 5]}}
    goals = [{"node": "fault_0", "is": False}]
    return Mission.parse({"horizon": 40, "parameters": parameters, "effects": effects, "goals": goals})


@pytest.fixture(scope="module")
def reports():
    alarms = np.random.default_rng(0).random((STEP_COUNT, UNIT_COUNT)) < 0.5
    return build_reports([{f"alarm_{unit}": value for unit, value in enumerate(row)} for row in alarms.tolist()])


@pytest.fixture(scope="module")
def exact_result(mission, reports):
    result = filter_reports(mission, reports, seconds=1.0)
    assert not result.belief.is_approximate
    return result


@pytest.fixture(scope="module")
def short_result(mission, reports):
    return filter_reports(mission, reports, seconds=0.1)


def test_window_is_projected(short_result):
    assert short_result.belief.history.is_projected


def test_marginals_are_within_the_reported_error(short_result, exact_result):
    for name, expected in exact_result.summary.states.items():
        assert short_result.summary.states[name] == approx(expected, abs=short_result.summary.stderr)


def test_proposal_is_fitted_on_fewer_samples(exact_result, monkeypatch):
    belief = exact_result.belief
    sample_counts = []
    monkeypatch.setattr(conditioning, "fit_proposal", lambda sampler, _: sample_counts.append(sampler.sample_count))

    for seconds in (0.01, 10):
        budget = Settings(seconds=seconds).start_budget()
        conditioning.compute_belief(belief.model, belief.history, np.random.default_rng(0), budget)

    assert sample_counts[0] < sample_counts[1]
