"""Under a short time limit, a wide belief without parameters is projected from one set of particles."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import Mission
from stratagem.agent.inference.belief.completed_rewards import compute_completed_rewards
from tests.support.filter_driver import build_reports, iterate_beliefs

UNIT_COUNT = 12
STEP_COUNT = 10
FAULT_PROBABILITY = np.array([[0.1, 0.5], [0.7, 0.95]])  # [own previous state, the left neighbor's]
ALARM_PROBABILITY = np.array([0.2, 0.8])  # [state]


def build_ring_mission():
    """Return a ring of hidden faults that spread, each with a noisy alarm and a hidden copy."""
    effects = {}
    for unit in range(UNIT_COUNT):
        neighbor = f"prev.fault_{(unit - 1) % UNIT_COUNT}"
        cases = [f"({row[1]} if {neighbor} else {row[0]})" for row in FAULT_PROBABILITY.tolist()]
        fault = f"bernoulli({cases[1]} if prev.fault_{unit} else {cases[0]})"
        effects[f"fault_{unit}"] = {"seen": "never", "value": fault}
        effects[f"alarm_{unit}"] = {"parents": [f"fault_{unit}"], "table": ALARM_PROBABILITY.tolist()}
    effects["copy"] = {"seen": "never", "value": "fault_0"}
    effects["mismatch"] = {"seen": "never", "value": "prev.copy != prev.fault_0"}
    rewards = {"faults": " + ".join(f"fault_{unit}" for unit in range(UNIT_COUNT))}
    return Mission.parse({"horizon": 40, "effects": effects, "rewards": rewards})


def filter_ring(alarms):
    """Return the exact fault probabilities [step, unit], by the forward algorithm on the joint state."""
    units = list(range(UNIT_COUNT))
    transition = np.stack([1 - FAULT_PROBABILITY, FAULT_PROBABILITY], axis=-1)
    joint = np.zeros([2] * UNIT_COUNT)
    joint.flat[0] = 1
    marginals = []
    for step_alarms in alarms:
        axes = units
        for unit in units:
            # The last unit's old state is read first and last. Any other is summed out once its successor has read it.
            summed_axes = {unit - 1, unit} if unit == UNIT_COUNT - 1 else {unit - 1}
            new_axes = [axis for axis in axes if axis not in summed_axes] + [UNIT_COUNT + unit]
            likelihood = ALARM_PROBABILITY if step_alarms[unit] else 1 - ALARM_PROBABILITY
            family = [unit, (unit - 1) % UNIT_COUNT, UNIT_COUNT + unit]
            joint = np.einsum(joint, axes, transition * likelihood, family, new_axes)
            axes = new_axes
        joint /= joint.sum()
        marginals.append([joint.take(1, axis=unit).sum() for unit in units])
    return np.array(marginals)


@pytest.fixture(scope="module")
def ring_run():
    """The exact fault probabilities [step, unit], and the filter's result at each step."""
    alarms = np.random.default_rng(0).random((STEP_COUNT, UNIT_COUNT)) < 0.5
    reports = build_reports([{f"alarm_{unit}": value for unit, value in enumerate(row)} for row in alarms.tolist()])
    results = list(iterate_beliefs(build_ring_mission(), reports, 1, seconds=0.1))
    assert results[-2].belief.history.checkpoint.has_clusters
    return filter_ring(alarms), results


def test_marginals_are_close_to_the_forward_algorithm(ring_run):
    expected, results = ring_run

    actual = [[result.summary.states[f"fault_{unit}"]["true"] for unit in range(UNIT_COUNT)] for result in results]

    assert abs(actual - expected).mean() < 0.02


def test_completed_rewards_are_close_to_the_expected_fault_count(ring_run):
    expected, results = ring_run

    totals = compute_completed_rewards(results[-1].belief, 0.01, np.random.default_rng(0))

    assert totals.means[0] == approx(expected.sum(), rel=0.02)


def test_strongest_correlation_survives_the_projection(ring_run):
    _, results = ring_run

    assert results[-1].summary.states["mismatch"]["true"] < 0.001
