"""Probability calibration of scores: temperature scaling of a softmax, with Platt scaling for "none of these".

A candidate's *utility* is its score times the inverse temperature. A case is summarized by two *case statistics*:
the log-sum-exp of its utilities (the inclusive value of a nested logit), and the logarithm of its size. A logistic
regression on them gives the probability that no candidate is chosen. The candidates divide the remainder by a softmax
or, if cases often have several choices, each gets an independent probability from a second logistic regression.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from stratagem.agent.advisor.features import EncodedChoiceSets
from stratagem.agent.advisor.models.softmax_loss import ChoiceMode, SoftmaxLoss, compute_log_sum_exp
from stratagem.agent.responses import ResponseModel
from stratagem.agent.runtime.arrays import Bools, Floats

# The L2 penalty towards uniform stacking weights. It keeps a perfect fit finite, and it determines the weights if no
# case has two candidates.
_STACKING_L2_PENALTY = 0.01
_MIN_STACKING_WEIGHT = 1e-6
_REGRESSION_L2_PENALTY = 0.1


class ChoiceProbabilities(NamedTuple):
    """Calibrated probabilities.

    Attributes:
        chosen: [row] The probability that the candidate is chosen.
        none: [case] The probability that no candidate is chosen.
    """

    chosen: Floats
    none: Floats


class Calibrator(ResponseModel):
    """The map from scores to probabilities. The fields are keys of the model file.

    Attributes:
        sharpness: The inverse temperature.
        none: The regression for "none of these": the coefficients of the two case statistics, and the intercept.
            None if that outcome has probability 0.
        each: The regression for independent candidates: the coefficients of the utility and of the two case
            statistics, and the intercept. None if the candidates compete by a softmax.
        picks: The mean number of chosen candidates in a case that has any.
    """

    sharpness: float = 1
    none: Annotated[list[float], Field(min_length=3, max_length=3)] | None = None
    each: Annotated[list[float], Field(min_length=4, max_length=4)] | None = None
    picks: float = Field(1, ge=1)

    def compute_probabilities(self, scores: Floats, data: EncodedChoiceSets) -> ChoiceProbabilities:
        """Convert `scores`, [row], to probabilities. `data` gives the grouping of the rows into cases."""
        utilities = self.sharpness * scores
        log_sums = compute_log_sum_exp(utilities, data.offsets)
        statistics = _stack_case_statistics(log_sums, data)
        none_probabilities = np.zeros(len(data))
        if self.none:
            *coefficients, intercept = self.none
            none_probabilities = _compute_sigmoid(statistics @ coefficients + intercept)

        independent_regression = self.each
        if independent_regression:
            utility_coefficient, *coefficients, intercept = independent_regression
            case_terms = (statistics @ coefficients + intercept).repeat(data.sizes)
            probabilities = _compute_sigmoid(utility_coefficient * utilities + case_terms)
            max_none_probabilities = 1 - np.maximum.reduceat(probabilities, data.offsets[:-1])
            return ChoiceProbabilities(probabilities, np.minimum(none_probabilities, max_none_probabilities))

        probabilities = np.exp(utilities - log_sums.repeat(data.sizes))
        if self.picks != 1:
            # The probability of at least one success in `picks` independent trials.
            probabilities = 1 - (1 - np.minimum(probabilities, 1)) ** self.picks
        return ChoiceProbabilities(probabilities * (1 - none_probabilities).repeat(data.sizes), none_probabilities)


def fit_calibrator(
    out_of_fold_scores: Sequence[Floats], data: EncodedChoiceSets, choice_mode: ChoiceMode
) -> tuple[Floats, Calibrator]:
    """Fit the stacking weights of one or more models, and the calibrator of their weighted sum.

    Args:
        out_of_fold_scores: For each model, its cross-validated scores on `data`, [row].
        data: The decisions.
        choice_mode: Whether the candidates get independent probabilities.

    Returns:
        The weights, [model], which sum to 1, and the calibrator.
    """
    score_matrix = np.array(out_of_fold_scores)
    weights = _fit_stacking_weights(score_matrix, data)
    utilities = weights @ score_matrix
    statistics = _stack_case_statistics(compute_log_sum_exp(utilities, data.offsets), data)

    independent_regression = None
    if choice_mode.allows_multiple and not data.chosen.all():
        predictors = np.column_stack((utilities, statistics.repeat(data.sizes, axis=0)))
        utility_coefficient, *other_coefficients = _fit_logistic_regression(predictors, data.chosen > 0)
        if utility_coefficient >= 0:  # A negative coefficient would reverse the ranking.
            independent_regression = [utility_coefficient, *other_coefficients]

    has_no_choice = data.chosen_counts == 0
    none_regression = None
    if has_no_choice.any() and not has_no_choice.all():
        none_regression = _fit_logistic_regression(statistics, has_no_choice)

    mean_chosen_count = data.chosen_counts.sum() / max((~has_no_choice).sum(), 1)
    calibrator = Calibrator(
        sharpness=weights.sum(), none=none_regression, each=independent_regression, picks=max(mean_chosen_count, 1)
    )
    return weights / weights.sum(), calibrator


def _compute_sigmoid(log_odds: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -log_odds))


def _stack_case_statistics(log_sums: Floats, data: EncodedChoiceSets) -> Floats:
    """Return the log-sum-exp of the utilities and the log size of each case, [case, 2]."""
    return np.column_stack((log_sums, np.log(data.sizes)))


def _fit_stacking_weights(score_matrix: Floats, data: EncodedChoiceSets) -> Floats:
    """Return the positive weights of the rows of `score_matrix`, [model, row], that minimize the softmax loss."""
    from scipy.optimize import minimize

    softmax_loss = SoftmaxLoss(data, ChoiceMode(allows_none=False, allows_multiple=False))
    model_count = len(score_matrix)
    uniform_weights = np.full(model_count, 1 / model_count)

    def compute_objective(weights: Floats) -> tuple[float, Floats]:
        loss = softmax_loss.evaluate(weights @ score_matrix)
        deviations = weights - uniform_weights
        value = loss.value + _STACKING_L2_PENALTY / 2 * (deviations**2).sum()
        return value, score_matrix @ loss.gradient + _STACKING_L2_PENALTY * deviations

    bounds = [(_MIN_STACKING_WEIGHT, None)] * model_count
    weights: Floats = minimize(compute_objective, uniform_weights, jac=True, bounds=bounds).x
    return weights


def _fit_logistic_regression(predictors: Floats, outcomes: Bools) -> list[float]:
    """Return the coefficients of the columns of `predictors`, followed by the intercept."""
    from sklearn.linear_model import LogisticRegression

    means = predictors.mean(axis=0)
    regression = LogisticRegression(alpha=_REGRESSION_L2_PENALTY, solver="newton-cholesky")
    regression.fit(predictors - means, outcomes)
    coefficients = regression.coef_[0]
    return [*coefficients, regression.intercept_[0] - means @ coefficients]
