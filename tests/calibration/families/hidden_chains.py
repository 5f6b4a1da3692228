"""Runs of hundreds of steps on a hidden Markov chain, with hidden goals and hidden parameters.

The oracle is the forward-backward algorithm for each parameter value. The likelihood is a polynomial in a Beta
parameter, so Gauss-Jacobi quadrature with enough nodes is exact.
"""

import random
from itertools import product

import numpy as np
from scipy.special import roots_jacobi

from tests.calibration.belief_checks import Posterior, RunCase
from tests.calibration.generation import (
    build_idle_plan,
    format_boolean,
    label_states,
    list_steps,
    sample_distribution,
    sample_index,
    sample_log_uniform,
    sample_settings,
)
from tests.calibration.hmm import HiddenMarkovMixture, compute_log
from tests.calibration.plan_checks import PlanOracle, TrueValue
from tests.calibration.priors import list_expert_weights


def list_quadrature_nodes(prior, max_degree):
    """Return `(value, weight)` pairs that integrate polynomials of up to `max_degree` exactly."""
    if not isinstance(prior, dict):
        return [(prior, 1.0)]
    if "experts" in prior:
        return list(zip(prior["experts"], list_expert_weights(prior), strict=True))
    alpha, beta = prior["beta"]
    roots, weights = roots_jacobi(max_degree // 2 + 1, beta - 1, alpha - 1)
    return list(zip((roots + 1) / 2, weights / weights.sum(), strict=True))


def sample_parameters(rng, horizon):
    """Return a number or a prior for `rate`, the probability of leaving state 0, and for `detection`."""
    rate = sample_log_uniform(rng, 0.1 / horizon, min(0.5, 5 / horizon))
    rate_experts = {"experts": [rate / 10, rate, 0.1], "weights": [1, 1, sample_log_uniform(rng, 0.01, 5)]}
    rate_beta = {"beta": [sample_log_uniform(rng, 0.3, 2), sample_log_uniform(rng, 5, 60)]}
    detection = round(rng.uniform(0.5, 0.9), 2)
    detection_experts = {"experts": [0.35, detection, 0.95]}
    rate_prior, detection_prior = rng.choice(
        [
            (rate, detection),
            (rate_experts, detection),
            (rate_experts, detection_experts),
            (rate_beta, detection),
            (rate, {"beta": [4, 2]}),
        ]
    )
    return {"rate": rate_prior, "detection": detection_prior}


def sample_goal(rng, states, horizon):
    """Return the objective, and a goal that the chain is not in its last state at some steps."""
    first_step = rng.randint(1, horizon // 2)
    steps = rng.choice([list_steps(horizon), [first_step], [first_step, horizon], list_steps(horizon)[first_step:]])
    objective, key = rng.choice([("sum", "at"), ("all", "at"), ("all", "during")])
    return objective, {"node": "mode", "is": states[:-1], key: steps}


def generate_case(seed, is_small=False):
    rng = random.Random(seed)
    horizon = 4 if is_small else rng.choice([70, 130, 140, 200, 300])
    states = [f"s{index}" for index in range(rng.randint(2, 4))]
    state_count = len(states)
    priors = sample_parameters(rng, horizon)
    initial = 0.7 * np.eye(state_count)[0] + 0.3 * sample_distribution(rng, state_count)
    mixing_rate = rng.choice([0, 0.003, 0.03])
    mixing_matrix = np.array([sample_distribution(rng, state_count) for _ in states])
    transition = (1 - mixing_rate) * np.eye(state_count) + mixing_rate * mixing_matrix
    false_alarm_rates = [round(rng.uniform(0.05, 0.4), 2) for _ in states[:-1]]

    mode_rules = [{"if": {"prev.mode": "s0", "shock": "true"}, "is": "s1"}, {"if": {"prev.mode": "s0"}, "is": "s0"}]
    for state, row in zip(states[1:], transition[1:], strict=True):
        mode_rules.append({"if": {"prev.mode": state}, "p": label_states(states, row)})
    objective, goal = sample_goal(rng, states, horizon)
    mission = {
        "horizon": horizon,
        "parameters": priors,
        "events": {"shock": {"p": "rate", "seen": "never"}},
        "effects": {
            "mode": {"states": states, "initial": label_states(states, initial), "seen": "never", "rules": mode_rules},
            "alarm": {"parents": ["mode"], "table": [*false_alarm_rates, "detection"]},
        },
        "objective": objective,
        "criterion": "mean",
        "goals": [goal],
    }

    grid = np.array(list(product(*(list_quadrature_nodes(prior, horizon + 1) for prior in priors.values()))))
    parameter_values = dict(zip(priors, grid[:, :, 0].T, strict=True))
    component_weights = grid[:, :, 1].prod(axis=1)
    transitions = np.tile(transition, (len(grid), 1, 1))
    transitions[:, 0] = 0
    transitions[:, 0, 0] = 1 - parameter_values["rate"]
    transitions[:, 0, 1] = parameter_values["rate"]
    alarm_rates = np.column_stack([np.tile(false_alarm_rates, (len(grid), 1)), parameter_values["detection"]])

    def compute_posterior(reports):
        log_likelihood = np.zeros((horizon + 1, len(grid), state_count))
        for report in reports:
            if "alarm" in report["observed"]:
                is_alarm = report["observed"]["alarm"] == "true"
                log_likelihood[report["step"]] = np.log(alarm_rates if is_alarm else 1 - alarm_rates)
        log_initial = compute_log(np.outer(component_weights, initial))
        model = HiddenMarkovMixture(log_initial, compute_log(transitions), log_likelihood)
        probabilities = model.compute_posterior()
        if objective == "sum":
            mean = float(probabilities[goal["at"], :, :-1].sum())
        else:
            mean = model.compute_path_probability(goal.get("at") or goal["during"], excluded_state=-1)
        parameter_means = {
            name: float(probabilities[0].sum(axis=1) @ values)
            for name, values in parameter_values.items()
            if isinstance(priors[name], dict)
        }
        marginals = {"mode": label_states(states, probabilities[len(reports)].sum(axis=0))}
        plan_oracle = PlanOracle(mission, lambda _: TrueValue(mean), [build_idle_plan(horizon)])
        return Posterior(marginals, plan_oracle, parameter_means)

    component = sample_index(rng, component_weights)
    state = sample_index(rng, initial)
    report_probability = rng.choice([0.02, 0.2, 1])
    reports = []
    for step in range(1, horizon):
        state = sample_index(rng, transitions[component, state])
        observed = {}
        if is_small or rng.random() < report_probability:
            observed["alarm"] = format_boolean(rng.random() < alarm_rates[component, state])
        reports.append({"step": step, "observed": observed, "done": {}})
    checked_counts = {len(reports), *rng.choices(range(1, len(reports)), k=5)}
    is_tractable = not any(isinstance(prior, dict) and "beta" in prior for prior in priors.values())
    settings = sample_settings(rng, seed, evaluations=1)
    return RunCase(mission, settings, reports, checked_counts, compute_posterior, is_tractable)
