"""The predictions of each kind of model, on synthetic decisions whose true probabilities are known."""

import json

import numpy as np
import pytest
from pytest import approx

from stratagem.agent import InvalidInput
from stratagem.agent.advisor import Scorer, Training, rank, train
from stratagem.simulations.synthetic_advisor_data import NAVY_RULES, SimulatedDetailer, generate_navy_offers
from tests.support.synthetic_choice_data import (
    build_offers,
    build_rules,
    generate_choice_data,
    generate_decision_table,
    get_row_probabilities,
    train_cached_model,
)

MODEL_KINDS = ["logistic", "mlp", "logit", "trees", "blend"]


def rank_new_cases(scorer):
    columns, _ = generate_choice_data(2, 20)
    return list(rank(scorer, build_offers(columns)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "choice_mode"),
    [
        *((kind, {}) for kind in MODEL_KINDS),
        *((kind, {flag: True}) for kind in ("logistic", "logit") for flag in ("allows_none", "allows_multiple")),
    ],
)
def test_probabilities_approach_true_ones(kind, choice_mode):
    columns, true_probabilities = generate_choice_data(1, 500, **choice_mode)
    rankings = list(rank(train_cached_model(kind, **choice_mode), build_offers(columns)))
    probabilities = get_row_probabilities(rankings, columns)
    assert np.abs(probabilities - true_probabilities).mean() < (0.07 if kind == "trees" else 0.045)
    assert probabilities.mean() == approx(true_probabilities.mean(), abs=0.02)

    true_by_case = true_probabilities.reshape(-1, 4)
    if "allows_multiple" in choice_mode:
        true_none_probabilities = (1 - true_by_case).prod(axis=1)
    else:
        true_none_probabilities = 1 - true_by_case.sum(axis=1)
        assert [sum(ranking.probabilities) + ranking.none for ranking in rankings] == approx([1] * 500)
    none_error = np.abs([ranking.none for ranking in rankings] - true_none_probabilities).mean()
    assert none_error < (0.05 if choice_mode else 1e-9)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_score_is_sum_of_contributions(kind):
    for ranking in rank_new_cases(train_cached_model(kind)):
        assert np.sum(list(ranking.contributions.values()), axis=0) + ranking.base == approx(ranking.scores)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_probabilities_are_in_decreasing_order(kind):
    for ranking in rank_new_cases(train_cached_model(kind)):
        assert ranking.probabilities == sorted(ranking.probabilities, reverse=True)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_importance_follows_true_coefficients(kind):
    importance = train_cached_model(kind).summary.importance
    assert importance["skill"] > importance["cost"] > importance["noise"]


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_model_file_round_trip_preserves_rankings(kind):
    scorer = train_cached_model(kind)
    assert rank_new_cases(Scorer.parse_text(scorer.model_dump_json())) == rank_new_cases(scorer)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_unknown_levels_missing_values_and_outliers_are_scored(kind):
    columns = {
        "candidate": ["new", "job1", "job2"],
        "skill": [2, None, -2],
        "cost": [0, 0, 1e30],
        "noise": [None] * 3,
        "colour": ["mauve", None, " RED"],
    }
    (ranking,) = rank(train_cached_model(kind), build_offers(columns))
    assert (ranking.candidates, sum(ranking.probabilities)) == (["new", "job1", "job2"], approx(1))


def test_missing_feature_column_is_named():
    offers = build_offers({"candidate": ["a"], "skill": [1], "cost": [1], "noise": [1]})
    with pytest.raises(InvalidInput, match="'colour' is missing, and the model uses it"):
        list(rank(train_cached_model("logit"), offers))


@pytest.mark.parametrize("seed", range(12))
def test_corrupt_model_is_rejected_or_gives_probabilities(seed):
    rng = np.random.default_rng(seed)
    data = json.loads(train_cached_model("blend").model_dump_json())
    objects = [data, data["encoding"], data["link"], *data["members"], *data["members"]]
    corrupted_object = objects[seed % len(objects)]
    key = rng.choice(sorted(corrupted_object))
    corrupted_object[key] = [None, [], [[1e9] * 16], "x", -1][rng.integers(5)]
    try:
        scorer = Scorer.parse_text(json.dumps(data))
    except InvalidInput as error:
        assert "corrupt" in str(error)
    else:
        assert all(0 <= probability <= 1 for ranking in rank_new_cases(scorer) for probability in ranking.probabilities)


def test_none_is_predicted_if_every_candidate_is_poor():
    scorer = train_cached_model("logit", allows_none=True)

    def rank_with_skill(skill):
        columns = {"candidate": ["a", "b"], "skill": [-2, skill], "cost": [1, 1], "noise": [0, 0]}
        return next(rank(scorer, build_offers(columns | {"colour": ["red", "red"]})))

    poor = rank_with_skill(-1)
    good = rank_with_skill(3)
    assert (poor.pick, good.pick) == (None, "b")
    assert poor.none > 0.9
    assert good.none < 0.2
    assert 0.1 < scorer.summary.threshold < 0.6


def test_simulated_data_has_the_size_of_the_papers():
    rng = np.random.default_rng(0)
    assert len(SimulatedDetailer(NAVY_RULES.weights, rng).sample_decisions(generate_navy_offers(rng))) == 1277


def test_logistic_model_recovers_simulated_weights():
    rng = np.random.default_rng(0)
    decisions = SimulatedDetailer(NAVY_RULES.weights, rng).sample_decisions(generate_navy_offers(rng, 4670, 167, 12770))
    summary = train(decisions, NAVY_RULES.model_copy(update={"training": Training(model="logistic")})).summary
    assert summary.weights == approx(NAVY_RULES.weights, abs=0.03)
    assert sum(summary.weights.values()) == approx(1)


def test_negative_logistic_weight_is_reported_on_the_complement():
    weights = train_cached_model("logistic").summary.weights
    assert min(weights.values()) >= 0
    assert {"skill", "1 - cost"} <= weights.keys()


def test_logistic_weight_of_soft_constraint_is_clamped_at_zero():
    rules = build_rules("logistic", soft={"cost": {"job": "cost", "scale": [0, 1]}})
    assert train(generate_decision_table(0), rules).summary.weights["cost"] == 0


def test_mlp_search_selects_lowest_aic_on_the_grid():
    trials = train_cached_model("mlp").summary.networks
    assert [(trial.share, trial.hidden) for trial in trials] == [(0.6, 2), (0.6, 6), (0.8, 2), (0.8, 6)]
    min_aic = min(trial.aic for trial in trials)
    assert [trial.selected for trial in trials] == [trial.aic == min_aic for trial in trials]


def test_mlp_criteria_follow_their_definitions():
    row_count = 2000
    input_count = 3 + 4 + 3  # The numeric features, the candidates and the colours.
    for trial in train_cached_model("mlp").summary.networks:
        parameter_count = (input_count + 2) * trial.hidden + 1
        assert trial.j == approx(row_count * trial.mse + 0.1 * parameter_count / row_count)
        assert trial.mdl - trial.aic / 2 == approx(parameter_count * (np.log(row_count) / 2 - 1))
        assert 0.4 < trial.r < 1
