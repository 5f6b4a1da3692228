"""Baseline discrete-choice models: conditional logit, LightGBM as a classifier and as a ranker, and a perceptron.

Each has its hyperparameters selected by log loss on held-out people of the training set.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from scipy.optimize import minimize, minimize_scalar
from sklearn.neural_network import MLPClassifier

from stratagem.agent.runtime.arrays import Bools, Floats, Ints

_BOOSTING_ROUND_COUNTS = (25, 50, 100, 150, 200, 300, 400, 600)
_MAX_CROSS_VALIDATED_CASE_COUNT = 2000  # With more cases, one validation fold is enough.
_FOLD_COUNT = 5


class ChoiceData(NamedTuple):
    """Choice sets with one row for each candidate, sorted by case.

    Attributes:
        features: Standardized features [row, feature].
        interactions: The features that are constant within a case, crossed with the candidate [row, feature].
        chosen: 1 for the chosen candidate, else 0 [row].
        case_indices: Consecutive from 0 [row].
    """

    features: Floats
    interactions: Floats
    chosen: Floats
    case_indices: Ints

    def select_rows(self, mask: Bools) -> ChoiceData:
        """Return the rows of a mask that selects whole cases."""
        case_indices = np.unique(self.case_indices[mask], return_inverse=True)[1]
        return ChoiceData(self.features[mask], self.interactions[mask], self.chosen[mask], case_indices)

    def compute_softmax(self, utilities: Floats) -> Floats:
        """Return each row's choice probability within its case."""
        odds = np.exp(np.maximum(utilities - utilities.max(), -600))
        probabilities: Floats = odds / np.bincount(self.case_indices, odds)[self.case_indices]
        return probabilities

    def compute_log_loss(self, utilities: Floats) -> float:
        """Return the mean negative log probability of the chosen rows."""
        return float(-np.log(self.compute_softmax(utilities)[self.chosen > 0]).mean())


Predictions = Iterator[tuple[Any, Floats]]
"""Pairs of hyperparameters and the utilities of the test rows under them."""


class Baseline(NamedTuple):
    """One baseline model.

    Attributes:
        fit_and_predict: Takes the training data, the test data, and hyperparameters or None for its whole grid.
        needs_calibration: Whether its scores need an inverse temperature to be log odds.
    """

    fit_and_predict: Callable[[ChoiceData, ChoiceData, Any], Predictions]
    needs_calibration: bool = False


def fit_conditional_logit(train: ChoiceData, test: ChoiceData, selected_ridge: Any) -> Predictions:
    """Fit a conditional logit with a ridge penalty on its interactions."""
    design = np.hstack((train.features, train.interactions))

    def compute_loss(weights: Floats, penalties: Floats) -> tuple[float, Floats]:
        probabilities = train.compute_softmax(design @ weights)
        loss = float(penalties @ weights**2 / 2 - train.chosen @ np.log(probabilities))
        gradient = (probabilities - train.chosen) @ design + penalties * weights
        return loss, gradient

    weights = np.zeros(design.shape[1])
    for ridge in [selected_ridge] if selected_ridge else (1000, 100, 10, 1):
        penalties = np.append(np.full(train.features.shape[1], 1e-3), np.full(train.interactions.shape[1], ridge))
        weights = minimize(compute_loss, weights, (penalties,), jac=True, method="L-BFGS-B", options={"ftol": 1e-7}).x
        yield ridge, np.hstack((test.features, test.interactions)) @ weights


def fit_lightgbm(objective: str, train: ChoiceData, test: ChoiceData, selected: Any) -> Predictions:
    """Fit boosted trees. The hyperparameters are the number of leaves and the number of rounds."""
    leaf_counts = [selected[0]] if selected else (4, 16, 64)
    round_counts = [selected[1]] if selected else _BOOSTING_ROUND_COUNTS
    for leaf_count in leaf_counts:
        options = {"objective": objective, "num_leaves": leaf_count, "learning_rate": 0.05}
        dataset = lightgbm.Dataset(train.features, train.chosen, group=np.bincount(train.case_indices))
        booster = lightgbm.train(options | {"verbose": -1, "num_threads": 1}, dataset, round_counts[-1])
        scores = np.zeros(len(test.chosen))
        summed_count = 0
        for round_count in round_counts:
            added_count = round_count - summed_count
            scores = scores + booster.predict(test.features, summed_count, added_count, raw_score=True, num_threads=1)
            summed_count = round_count
            utilities = -np.logaddexp(0, -scores) if objective == "binary" else scores
            yield (leaf_count, round_count), utilities


def fit_perceptron(train: ChoiceData, test: ChoiceData, selected: Any) -> Predictions:
    """Fit a classifier with one hidden layer. The hyperparameters are its width and the weight decay."""
    for width, weight_decay in [selected] if selected else product((2, 4, 8, 16), (1, 10, 100)):
        with warnings.catch_warnings(action="ignore"):
            network = MLPClassifier((width,), "tanh", solver="lbfgs", alpha=weight_decay, max_iter=300, random_state=0)
            network.fit(train.features.astype(np.float32), train.chosen)
        yield (width, weight_decay), np.log(network.predict_proba(test.features)[:, 1] + 1e-12)


BASELINES = {
    "logit": Baseline(fit_conditional_logit),
    "lightgbm_binary": Baseline(partial(fit_lightgbm, "binary")),
    "lightgbm_rank": Baseline(partial(fit_lightgbm, "lambdarank"), needs_calibration=True),
    "mlp": Baseline(fit_perceptron),
}


def encode_frame(frame: Any) -> ChoiceData:
    """Encode a data frame of decisions: text becomes one-hot, and every column is standardized."""
    columns = pd.get_dummies(frame.drop(columns=["case", "person", "chosen"])).astype(float)
    features = ((columns - columns.mean()) / columns.std(ddof=0)).fillna(0)
    case_indices = pd.factorize(frame["case"])[0]
    case_features = features.loc[:, features.groupby(case_indices).nunique().max() == 1].to_numpy()
    interactions = pd.get_dummies(frame["candidate"]).to_numpy()[:, :, None] * case_features[:, None]
    chosen = frame["chosen"].to_numpy(float)
    return ChoiceData(features.to_numpy(), interactions.reshape(len(features), -1), chosen, case_indices)


def compute_tuned_log_loss(baseline: Baseline, train: ChoiceData, fold_indices: Ints, test: ChoiceData) -> float:
    """Select hyperparameters on the folds of `train`, refit on all of it, and return the log loss on `test`."""
    folds = range(_FOLD_COUNT if train.case_indices.max() < _MAX_CROSS_VALIDATED_CASE_COUNT else 1)
    validation_sets = [train.select_rows(fold_indices == fold) for fold in folds]
    utilities_by_fold = [
        dict(baseline.fit_and_predict(train.select_rows(fold_indices != fold), validation_sets[fold], None))
        for fold in folds
    ]

    def compute_validation_loss(hyperparameters: Any, inverse_temperature: float) -> float:
        return sum(
            data.compute_log_loss(utilities[hyperparameters] * inverse_temperature) * data.chosen.sum()
            for data, utilities in zip(validation_sets, utilities_by_fold, strict=True)
        )

    def fit_inverse_temperature(hyperparameters: Any) -> float:
        if not baseline.needs_calibration:
            return 1.0
        return float(minimize_scalar(partial(compute_validation_loss, hyperparameters), bounds=(0, 5)).x)

    best = min(utilities_by_fold[0], key=lambda tried: compute_validation_loss(tried, fit_inverse_temperature(tried)))
    _, test_utilities = next(baseline.fit_and_predict(train, test, best))
    return test.compute_log_loss(test_utilities * fit_inverse_temperature(best))
