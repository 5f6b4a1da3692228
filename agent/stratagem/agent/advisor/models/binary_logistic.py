"""The linear model of Kelemen and Liang: a weighted mean of features in [0, 1], fitted by binary logistic regression.

Each row is an independent example. The coefficients are normalized so that their magnitudes sum to 1; the calibrator
supplies the scale and the bias. A negative weight w stands for the weight |w| on the complement, 1 − feature.
"""

from typing import Literal

import numpy as np

from stratagem.agent.advisor.features import EncodedChoiceSets
from stratagem.agent.advisor.models.training_data import FittedModel, TrainingData
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.formats.tables.table import FloatArrayField
from stratagem.agent.responses import ResponseModel
from stratagem.agent.runtime.arrays import Floats

_L2_PENALTY = 0.1
_SOLVER_TOLERANCE = 1e-3


class BinaryLogistic(ResponseModel):
    """A weighted mean of the basic columns. The fields are keys of the model file.

    Attributes:
        kind: The discriminator.
        weights: [basic column] The signed weights.
        base: The intercept of the score.
    """

    kind: Literal["logistic"] = "logistic"
    weights: FloatArrayField
    base: float = 0

    def compute_contributions(self, data: EncodedChoiceSets) -> Floats:
        """Return the contribution of each feature to the score, [row, feature]."""
        layout = data.encoding.layout
        column_terms = data.unit_matrix * self.weights - np.minimum(self.weights, 0)
        contributions: Floats = column_terms @ layout.column_to_feature[: layout.basic_count]
        return contributions

    def label_weights(self, basic_labels: list[str]) -> dict[str, float]:
        """Return the magnitudes of the weights by column label, with the label `1 - x` for a negative weight of `x`."""
        labeled_weights = {}
        for label, weight in zip(basic_labels, self.weights.tolist(), strict=True):
            if weight < 0:
                labeled_weights[f"1 - {label}"] = -weight
            elif weight > 0 or not label.startswith("candidate="):
                labeled_weights[label] = abs(weight)
        return labeled_weights


def fit_binary_logistic(training_data: TrainingData) -> FittedModel[BinaryLogistic]:
    """Fit the model as the mean of the regressions on all batches."""
    rules = training_data.rules
    coefficients = np.mean([_fit_coefficients(batch, rules) for batch in training_data.iterate_batches()], axis=0)
    _, scores = training_data.cross_validate(
        lambda train_set, test_set: [test_set.unit_matrix @ _fit_coefficients(train_set, rules)]
    )
    l1_norm = np.abs(coefficients).sum()
    if l1_norm == 0:  # Every feature is a soft constraint whose coefficient would be negative.
        uniform_weights = np.full(len(coefficients), 1 / len(coefficients))
        return FittedModel(BinaryLogistic(weights=uniform_weights), scores * 0)
    normalized_scores = scores / l1_norm - np.minimum(coefficients, 0).sum() / l1_norm
    return FittedModel(BinaryLogistic(weights=coefficients / l1_norm), normalized_scores)


def _fit_coefficients(data: EncodedChoiceSets, rules: Rules) -> Floats:
    """Return the regression coefficients, [basic column], of which those of soft constraints are not negative.

    This is a greedy active-set method: it fixes the most negative such coefficient at 0 and fits again.
    """
    from sklearn.linear_model import LogisticRegression

    layout = data.encoding.layout
    is_soft_constraint = np.isin(layout.basic_labels, list(rules.soft))
    coefficients = np.zeros(layout.basic_count)
    is_free = np.ones(layout.basic_count, np.bool_)
    if len(data.encoding.features) > 1:
        # A coefficient for each candidate name would fit noise, and shrink the weights that the model is meant to show.
        is_free = layout.column_features[: layout.basic_count] != layout.candidate_feature
    has_both_outcomes = 0 < data.chosen.mean() < 1
    while has_both_outcomes and is_free.any():
        regression = LogisticRegression(alpha=_L2_PENALTY, solver="newton-cholesky", tol=_SOLVER_TOLERANCE)
        regression.fit(data.unit_matrix[:, is_free], data.chosen)
        coefficients[is_free] = regression.coef_[0]
        constrained_coefficients = np.where(is_soft_constraint, coefficients, 0)
        most_negative_column = int(constrained_coefficients.argmin())
        if constrained_coefficients[most_negative_column] >= 0:
            break
        coefficients[most_negative_column] = 0
        is_free[most_negative_column] = False
    return coefficients
