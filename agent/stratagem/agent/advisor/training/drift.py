"""Concept drift detection by a score-based CUSUM test for parameter instability (Andrews' sup-LM test, 1993).

One linear conditional logit is fitted to all decisions. The *score* of a decision is the gradient of its
log-likelihood with respect to the weights. If the preferences are constant, the cumulative sum of the whitened scores
is a Brownian bridge around 0. If they changed, its standardized norm peaks at the change point. A permutation test
gives the p-value, and binary segmentation on the later part finds the latest change.
"""

import numpy as np

from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.messages import Drift
from stratagem.agent.advisor.models.softmax_loss import SoftmaxLoss, infer_choice_mode
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.advisor.training.feature_fitting import fit_encoding
from stratagem.agent.formats.tables.column_values import factorize_texts
from stratagem.agent.runtime.arrays import Floats, Ints

# Only the latest decisions within both limits are tested.
_MAX_CASE_COUNT = 3000
_MAX_ROW_COUNT = 100_000

_MIN_SEGMENT_BLOCK_COUNT = 15  # On each side of a change point.
_PERMUTATION_COUNT = 399
_SIGNIFICANCE_LEVEL = 0.005

_MIN_LEVEL_ROW_FRACTION = 0.05  # Rarer category levels are left out of the model.
_WEIGHT_PRIOR_VARIANCE = 10
_INTERCEPT_LABEL = "picking any"  # The key in `Drift.shifts` of the tendency to choose any candidate.

# Whitening drops the directions whose variance is below this fraction of the largest, or of the floor if that is more.
_MIN_RELATIVE_EIGENVALUE = 1e-6
_EIGENVALUE_FLOOR = 1e-3
_MAX_WHITENED_SCORE = 4  # In standard deviations. Clipping keeps one outlier from dominating the statistic.
_VARIANCE_EPSILON = 1e-9

_MAX_REPORTED_SHIFT_COUNT = 5
_MIN_REPORTED_Z_SCORE = 2


def detect_drift(history: ChoiceSets, rules: Rules) -> Drift | None:
    """Return the latest significant change point of `history`, which is in chronological order, or None."""
    first_within_row_limit = int(history.offsets.searchsorted(history.offsets[-1] - _MAX_ROW_COUNT))
    segment_start = max(len(history) - _MAX_CASE_COUNT, first_within_row_limit, 0)
    rng = np.random.default_rng(rules.training.seed)
    latest_drift = None
    while True:
        drift = _test_change_point(history.select_cases(np.arange(segment_start, len(history))), rules, rng)
        if drift is None:
            return latest_drift
        segment_start += drift.after
        latest_drift = drift.model_copy(update={"after": segment_start})


def _test_change_point(decisions: ChoiceSets, rules: Rules, rng: np.random.Generator) -> Drift | None:
    """Return the most likely single change point if it is significant, with `after` relative to `decisions`."""
    # Consecutive decisions about one person are correlated even without drift, so they form one block.
    _, person_indices = factorize_texts(decisions.persons)
    block_starts = np.flatnonzero(np.diff(person_indices, prepend=-1))
    if len(block_starts) <= 2 * _MIN_SEGMENT_BLOCK_COUNT:
        return None
    labels, scores = _compute_block_scores(decisions, rules, decisions.offsets[block_starts])
    whitening = _compute_whitening_matrix(scores)
    if whitening is None:
        return None
    increments = (scores @ whitening).clip(-_MAX_WHITENED_SCORE, _MAX_WHITENED_SCORE)
    increments = (increments - increments.mean(axis=0)).astype(np.float32)

    # Each candidate change point is given by the number of blocks before it.
    change_points = np.arange(_MIN_SEGMENT_BLOCK_COUNT, len(increments) - _MIN_SEGMENT_BLOCK_COUNT + 1)
    bridge_variances = change_points * (1 - change_points / len(increments))
    statistics = _compute_cusum_statistics(increments, change_points, bridge_variances)
    peak = int(statistics.argmax())

    extreme_count = 1  # The observed order counts as one permutation.
    for _ in range(_PERMUTATION_COUNT):
        permuted = _compute_cusum_statistics(rng.permutation(increments), change_points, bridge_variances)
        if permuted.max() >= statistics[peak]:
            extreme_count += 1
        if extreme_count > _SIGNIFICANCE_LEVEL * (_PERMUTATION_COUNT + 1):
            return None

    # The increments sum to 0, so those after the change point sum to the negative of those before it.
    weight_changes = whitening @ -increments[: change_points[peak]].sum(axis=0)
    standard_errors = np.sqrt(bridge_variances[peak] * (whitening**2).sum(axis=1) + _VARIANCE_EPSILON)
    return Drift(
        after=block_starts[change_points[peak]],
        p=extreme_count / (_PERMUTATION_COUNT + 1),
        shifts=_select_largest_shifts(labels, weight_changes / standard_errors),
    )


def _compute_block_scores(decisions: ChoiceSets, rules: Rules, block_row_starts: Ints) -> tuple[list[str], Floats]:
    """Fit the linear model, and return the labels of its weights and the score of each block, [block, weight]."""
    from scipy.optimize import minimize

    data = fit_encoding(decisions, rules.exclude).encode_choice_sets(decisions, is_lenient=True)
    layout = data.encoding.layout
    basic_matrix = data.design_matrix[:, : layout.basic_count]
    is_numeric = np.arange(layout.basic_count) < layout.numeric_count
    columns = np.flatnonzero(is_numeric | (basic_matrix.mean(axis=0) > _MIN_LEVEL_ROW_FRACTION))
    predictors: Floats = np.column_stack((basic_matrix[:, columns], np.ones(data.row_count)))
    labels = [*(layout.basic_labels[column] for column in columns), _INTERCEPT_LABEL]
    softmax_loss = SoftmaxLoss(data, infer_choice_mode(data))

    def compute_objective(weights: Floats) -> tuple[float, Floats]:
        loss = softmax_loss.evaluate(predictors @ weights)
        value = loss.value + float(weights @ weights) / (2 * _WEIGHT_PRIOR_VARIANCE)
        return value, loss.gradient @ predictors + weights / _WEIGHT_PRIOR_VARIANCE

    fitted_weights = minimize(compute_objective, np.zeros(len(labels)), jac=True, method="L-BFGS-B").x
    residuals = -softmax_loss.evaluate(predictors @ fitted_weights).gradient
    return labels, np.add.reduceat(residuals[:, None] * predictors, block_row_starts)


def _compute_whitening_matrix(scores: Floats) -> Floats | None:
    """Return the PCA whitening matrix of `scores`, [weight, component], or None if they have no variance."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(scores.T)))
    has_variance = eigenvalues > _MIN_RELATIVE_EIGENVALUE * max(eigenvalues.max(), _EIGENVALUE_FLOOR)
    if not has_variance.any():
        return None
    whitening: Floats = eigenvectors[:, has_variance] / np.sqrt(eigenvalues[has_variance])
    return whitening


def _compute_cusum_statistics(increments: Floats, change_points: Ints, bridge_variances: Floats) -> Floats:
    """Return the standardized squared norm of the cumulative sum of `increments` at each change point."""
    statistics: Floats = (increments.cumsum(axis=0)[change_points - 1] ** 2).sum(axis=1) / bridge_variances
    return statistics


def _select_largest_shifts(labels: list[str], z_scores: Floats) -> dict[str, float]:
    """Return the z-scores of the largest magnitude by label, rounded to one decimal."""
    largest_indices = np.argsort(-np.abs(z_scores))[:_MAX_REPORTED_SHIFT_COUNT]
    return {
        labels[index]: round(z_scores[index], 1)
        for index in largest_indices
        if abs(z_scores[index]) >= _MIN_REPORTED_Z_SCORE
    }
