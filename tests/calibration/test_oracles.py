"""Each oracle agrees with a second method, and the criteria reject wrong estimates. The agent is not involved."""

import math
import random
from decimal import Decimal
from itertools import product

import numpy as np
import pyagrum
import pytest
from pytest import approx
from scipy import stats

from tests.calibration.criteria import CaseResult, Estimate, list_failures
from tests.calibration.enumeration import Enumeration
from tests.calibration.families.extreme_queries import compute_static_marginals, sample_static_network
from tests.calibration.families.grid_counts import build_query_network, compute_cell_marginals
from tests.calibration.families.risk_criteria import compute_cvar, compute_snr
from tests.calibration.generation import format_bif
from tests.calibration.priors import compute_moment
from tests.calibration.runner import generate_case
from tests.support.enumeration_oracle import (
    ExactPosterior,
    compute_discrete_cvar,
    compute_mean_and_std,
    compute_snr_decibels,
    list_predicates,
    make_payoff_function,
)

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]


def assert_close(actual, expected):
    assert actual == approx(expected, rel=1e-8, abs=1e-20)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", ["skewed_priors", "dirichlet_chains", "risk_criteria", "rare_narrow", "rare_wide"])
def test_plan_oracle_matches_enumeration(family, seed):
    case = generate_case(family, seed, is_small=True)
    mission = case.oracle.mission
    for steps in [case.evaluated_steps, random.Random(seed).choice(case.oracle.candidates)]:
        enumeration = Enumeration(mission, steps)
        value = case.oracle.compute_value(steps)
        assert_close(value.mean, enumeration.compute_mean())
        expected_probabilities = tuple(map(enumeration.compute_expected_count, mission.get("constraints", [])))
        assert_close(value.constraint_probabilities, expected_probabilities)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", ["common_causes", "hidden_chains", "extreme_runs", "grid_counts"])
def test_posterior_oracle_matches_enumeration(family, seed):
    case = generate_case(family, seed, is_small=True)
    reports = case.reports[: random.Random(seed).choice(sorted(case.checked_counts))]
    step = max(report["step"] for report in reports)
    posterior = case.compute_posterior(reports)
    steps = posterior.plan_oracle.candidates[0]
    enumeration = Enumeration(case.mission, steps, reports)
    assert_close(posterior.plan_oracle.compute_value(steps).mean, enumeration.compute_mean())
    for node, marginal in posterior.marginals.items():
        for state, probability in marginal.items():
            assert_close(probability, float(enumeration.compute_probability([(node, [state], step)])))
    if "rate" in posterior.parameter_means:
        next_shock = {"node": "shock", "at": [step + 1]}
        assert_close(posterior.parameter_means["rate"], enumeration.compute_expected_count(next_shock))


@pytest.mark.parametrize("seed", SEEDS)
def test_run_risk_matches_enumeration(seed):
    case = generate_case("constrained_runs", seed, is_small=True)

    def get_actions(storms):
        return [{"speed": "fast" if is_storm else "rush"} for is_storm in storms]

    # The same policy as a node of the mission.
    policy_rules = [{"if": {"storm": "true"}, "is": "fast"}, {"is": "rush"}]
    effects = dict(case.mission["effects"])
    policy_effects = {"storm": effects.pop("storm"), "speed": {"states": ["fast", "rush"], "rules": policy_rules}}
    mission = case.mission | {"actions": {}, "effects": policy_effects | effects}
    (constraint,) = mission["constraints"]
    probability = Enumeration(mission, [{}] * mission["horizon"]).compute_expected_count(constraint)
    risk, _ = case.compute_run_risk(get_actions)
    assert risk == approx(1 - probability if "min" in constraint else probability, rel=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_static_marginals_match_decimal_arithmetic(seed):
    hidden, sensors = sample_static_network(random.Random(seed))
    totals = [Decimal(0)] * hidden["h0"][1].shape[-1]
    for indices in product(*(range(table.shape[-1]) for _, table in hidden.values())):
        states = dict(zip(hidden, indices, strict=True)) | dict.fromkeys(sensors, 1)
        totals[states["h0"]] += math.prod(
            Decimal(table[tuple(states[node] for node in [*parents, name])])
            for name, (parents, table) in (hidden | sensors).items()
        )
    marginal = compute_static_marginals(hidden, sensors)["h0"]
    assert_close(list(marginal.values()), [float(total / sum(totals)) for total in totals])


def test_grid_query_network_matches_pyagrum(tmp_path):
    rows = {f"row_{row}": [f"cell_{row}_{column}" for column in range(4)] for row in range(3)}
    columns = {f"column_{column}": [f"cell_{row}_{column}" for row in range(3)] for column in range(4)}
    lines = rows | columns
    counts = [2, 1, 2, 1, 2, 1, 1]
    path = tmp_path / "grid.bif"
    path.write_text(format_bif(build_query_network(lines, p=0.25, max_count=2)))
    network = pyagrum.loadBN(str(path))
    inference = pyagrum.LazyPropagation(network)
    inference.setEvidence({line: f"s{count}" for line, count in zip(lines, counts, strict=True)})
    expected = np.array([[inference.posterior(cell)[1] for cell in cells] for cells in rows.values()])
    margins = [(count, count == 2) for count in counts]
    assert_close(compute_cell_marginals(margins[:3], margins[3:], 0.25), expected)


def test_discrete_risk_scores_match_enumeration():
    cases = [generate_case("risk_criteria", seed, is_small=True) for seed in range(20)]
    enumerable_cases = [case for case in cases if case.is_enumerable]
    assert enumerable_cases
    for case in enumerable_cases:
        mission = case.oracle.mission
        steps = case.evaluated_steps
        values = ExactPosterior(mission, steps, list_predicates(mission, "goals")).compute_values(
            make_payoff_function(mission, steps)
        )
        criterion = mission["criterion"]
        expected = (
            compute_snr_decibels(*compute_mean_and_std(values))
            if criterion == "snr"
            else compute_discrete_cvar(values, criterion["cvar"])
        )
        assert_close(case.oracle.compute_value(steps).score, expected)


def test_continuous_risk_scores_match_quantile_grid():
    prior = {"beta": [0.3, 4], "within": [0.02, 0.9]}
    distribution = stats.beta(*prior["beta"])
    edges = np.linspace(*distribution.cdf(prior["within"]), 20_001)
    values = np.sort((1 - distribution.ppf((edges[:-1] + edges[1:]) / 2)) ** 3)
    assert compute_cvar([prior], 3, alpha=0.05) == approx(values[:1000].mean(), rel=1e-5)
    assert compute_snr([prior], 3) == approx(compute_snr_decibels(values.mean(), values.std()), rel=1e-5)


def test_moment_matches_known_value():
    assert 1e7 * compute_moment({"beta": [0.1, 5]}, 3, 0) ** 2 == approx(10.94, abs=0.005)


def test_grid_marginal_matches_known_value():
    rows = [(count, False) for count in [2, 2, 3, 1, 2, 0, 2, 1, 2]]
    columns = [*((count, False) for count in [3, 1, 2, 1, 1, 1, 2, 0]), (4, True)]
    assert 1 - compute_cell_marginals(rows, columns, 0.2)[0, 0] == approx(0.5952, abs=5e-5)


@pytest.mark.parametrize(
    ("is_exact", "outlier_count", "is_accepted"),
    [(True, 0, True), (True, 1, False), (False, 2, True), (False, 3, False)],
)
def test_criteria_limit_outliers(is_exact, outlier_count, is_accepted):
    result = CaseResult(seed=0)
    for index in range(200):
        actual = 1.5e-8 if index < outlier_count else 1.3e-8
        result.add_estimate(Estimate("p", actual, expected=1e-8, stderr=1e-9, is_exact=is_exact))
    assert (not list_failures([result])) == is_accepted


@pytest.mark.parametrize(
    ("confidence", "violation_count", "is_accepted"),
    [(0.9, 9, True), (0.9, 11, False), (0.9995, 9, False), (0.99999, 1, False), (0.1, 1, False)],
)
def test_criteria_limit_constraint_violations(confidence, violation_count, is_accepted):
    result = CaseResult(seed=0)
    for index in range(1000):
        result.add_constraint_outcome(confidence, is_satisfied=index >= violation_count, message="")
    assert (not list_failures([result])) == is_accepted
