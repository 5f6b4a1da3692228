"""Runs whose evidence drives a hidden state's probability below the floating-point range, and then reverses.

The oracle is the forward-backward algorithm in log space.
"""

import math
import random

import numpy as np

from tests.calibration.belief_checks import Posterior, RunCase
from tests.calibration.generation import build_idle_plan, label_states, sample_distribution, sample_settings
from tests.calibration.hmm import HiddenMarkovMixture, compute_log
from tests.calibration.plan_checks import PlanOracle, TrueValue

MIN_DECADES = 340  # The one-sided evidence has a likelihood ratio below 10**-MIN_DECADES, which underflows.


def build_confusion_matrix(state_count, error_probability):
    """Return a stochastic matrix with `error_probability` in every off-diagonal entry."""
    matrix = np.full((state_count, state_count), error_probability)
    np.fill_diagonal(matrix, 1 - (state_count - 1) * error_probability)
    return matrix


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    state_count = rng.randint(2, 3)
    states = [f"s{index}" for index in range(state_count)]
    decades = 200 if is_small else rng.choice([2, 8, 8, 30, 30, 30, 90, 90, 200, 200, 200])
    sensor_count = rng.randint(1, 2) if is_small else rng.choice([1, 2, 5] if decades > 2 else [2, 5])
    phase_length = math.ceil(MIN_DECADES / (decades * sensor_count))
    initial = sample_distribution(rng, state_count)
    transition = np.eye(state_count)
    if rng.random() < 0.3:
        # The last state can decay to the first and never returns, so only its own tiny mass can restore it.
        transition[-1, 0] = 0.01
        transition[-1, -1] = 0.99
    confusion = build_confusion_matrix(state_count, 10.0**-decades)
    sensors = [f"sensor_{index}" for index in range(sensor_count)]
    uses_likelihoods = rng.random() < 0.3

    # Each state is favoured for one phase, so the likelihoods cancel at the end.
    reports = []
    for state_index, state in enumerate(states):
        for _ in range(phase_length):
            report = {"step": len(reports) + 1, "observed": dict.fromkeys(sensors, state), "done": {}}
            if uses_likelihoods:
                del report["observed"][sensors[0]]
                scale = rng.choice([1, 1e-100])
                report["likelihoods"] = {"mode": label_states(states, scale * confusion[:, state_index])}
            reports.append(report)
    checked_counts = {phase_length, len(reports) - 1, len(reports)}
    if rng.random() < 0.4:
        # A direct observation of the least probable state, in the step after the first phase.
        reports[phase_length]["observed"]["mode"] = states[-1]
        checked_counts.add(phase_length + 1)

    horizon = len(reports) + 1
    goal_step = rng.choice([1, horizon])
    mode = {
        "states": states,
        "initial": label_states(states, initial),
        "seen": "never",
        "parents": ["prev.mode"],
        "table": [label_states(states, row) for row in transition],
    }
    sensor = {"states": states, "parents": ["mode"], "table": [label_states(states, row) for row in confusion]}
    mission = {
        "horizon": horizon,
        "effects": {"mode": mode} | dict.fromkeys(sensors, sensor),
        "objective": "sum",
        "goals": [{"node": "mode", "is": states[-1], "at": [goal_step]}],
    }

    def compute_posterior(reports):
        log_likelihood = np.zeros((horizon + 1, 1, state_count))
        for report in reports:
            for node, state in report["observed"].items():
                table = np.eye(state_count) if node == "mode" else confusion
                log_likelihood[report["step"]] += compute_log(table[:, states.index(state)])
            for likelihoods in report.get("likelihoods", {}).values():
                log_likelihood[report["step"]] += compute_log(list(likelihoods.values()))
        model = HiddenMarkovMixture(compute_log([initial]), compute_log([transition]), log_likelihood)
        probabilities = model.compute_posterior()[:, 0]
        value = TrueValue(float(probabilities[goal_step, -1]))
        plan_oracle = PlanOracle(mission, lambda _: value, [build_idle_plan(horizon)])
        return Posterior({"mode": label_states(states, probabilities[len(reports)])}, plan_oracle)

    return RunCase(mission, sample_settings(rng, seed, evaluations=1), reports, checked_counts, compute_posterior)
