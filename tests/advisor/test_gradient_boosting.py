"""XGBoost minimizes the grouped softmax loss, and the stored trees reproduce its predictions."""

import numpy as np
import pytest
from pytest import approx

from stratagem.agent.advisor.choice_set_parsing import parse_choice_sets
from stratagem.agent.advisor.models.gradient_boosting import (
    LEAF_L2_PENALTY,
    LEARNING_RATE,
    build_ensemble,
    extract_trees,
    train_booster,
)
from stratagem.agent.advisor.models.training_data import TrainingData
from stratagem.agent.advisor.training.feature_fitting import fit_encoding
from tests.support.synthetic_choice_data import build_rules, generate_decision_table

# Without column 0, so that the booster's feature indices differ from the columns of the design matrix.
COLUMNS = np.arange(1, 20)


def build_training_data(**choice_mode):
    choice_sets = parse_choice_sets(generate_decision_table(3, **choice_mode), has_choices=True)
    decisions = fit_encoding(choice_sets, ()).encode_choice_sets(choice_sets)
    return TrainingData(decisions, np.arange(len(decisions)), build_rules())


def predict_with_booster(booster, decisions, iteration_range=(0, 0)):
    return booster.inplace_predict(decisions.design_matrix[:, COLUMNS], iteration_range=iteration_range)


def test_stored_trees_reproduce_xgboost_predictions():
    training_data = build_training_data(allows_none=True)
    decisions = training_data.decisions
    booster = train_booster(decisions, COLUMNS, training_data, tree_count=30)
    ensemble = build_ensemble(extract_trees(booster, COLUMNS))
    scores = ensemble.compute_contributions(decisions).sum(axis=1) + ensemble.base
    # Every threshold is a value of the training data, so this also checks on which side equality falls.
    assert scores == approx(predict_with_booster(booster, decisions), abs=1e-4)


@pytest.mark.parametrize("has_initial_scores", [False, True])
def test_leaf_values_are_newton_steps_on_softmax_loss(has_initial_scores):
    training_data = build_training_data()
    decisions = training_data.decisions
    initial_scores = np.random.default_rng(0).normal(size=decisions.row_count) if has_initial_scores else None
    booster = train_booster(decisions, COLUMNS, training_data, 2, initial_scores)
    scores = predict_with_booster(booster, decisions, (0, 1))
    if has_initial_scores:
        scores = scores + initial_scores
    odds = np.exp(scores).reshape(-1, 4)
    probabilities = (odds / odds.sum(axis=1, keepdims=True)).ravel()

    leaf_values = predict_with_booster(booster, decisions, (1, 2))
    assert len(np.unique(leaf_values)) > 1
    for leaf_value in np.unique(leaf_values):
        is_in_leaf = leaf_values == leaf_value
        gradient = (probabilities - decisions.chosen)[is_in_leaf].sum()
        hessian = (probabilities * (1 - probabilities))[is_in_leaf].sum()
        assert leaf_value == approx(-LEARNING_RATE * gradient / (hessian + LEAF_L2_PENALTY), abs=1e-5)
