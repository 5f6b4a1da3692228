"""Evaluation metrics of choice probabilities: log loss, top-1 accuracy, and the ROC and calibration curves.

The decision rule that they evaluate selects the most probable candidate of a case if its probability reaches a
threshold, and "none of these" otherwise.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.advisor.calibration import ChoiceProbabilities
from stratagem.agent.advisor.features import EncodedChoiceSets
from stratagem.agent.advisor.messages import Curves, Measures
from stratagem.agent.advisor.models.softmax_loss import infer_choice_mode
from stratagem.agent.runtime.arrays import Floats

_MIN_PROBABILITY = 1e-6  # Clips the log loss, so that one outcome of probability 0 cannot decide a comparison.
_ROC_POINT_COUNT = 41
_CALIBRATION_BIN_COUNT = 10
_MIN_ROWS_PER_BIN = 5
_CURVE_DECIMALS = 4


class _TopCandidates(NamedTuple):
    """The most probable candidate of each case.

    Attributes:
        probabilities: [case] Its probability.
        hit_rates: [case] 1 if it was chosen, else 0. For a tie, the mean over the tied candidates.
    """

    probabilities: Floats
    hit_rates: Floats


def _find_top_candidates(probabilities: Floats, data: EncodedChoiceSets) -> _TopCandidates:
    case_starts = data.offsets[:-1]
    top_probabilities = np.maximum.reduceat(probabilities, case_starts)
    is_top = probabilities == top_probabilities.repeat(data.sizes)
    hit_rates = np.add.reduceat(data.chosen * is_top, case_starts) / np.add.reduceat(is_top, case_starts)
    return _TopCandidates(top_probabilities, hit_rates)


def select_threshold(probabilities: Floats, data: EncodedChoiceSets) -> float:
    """Return the threshold at which the decision rule is right in the most cases.

    Args:
        probabilities: [row] The probability that each candidate is chosen.
        data: The decisions. If every case has a choice, the threshold is 0.
    """
    from sklearn.metrics import roc_curve

    top = _find_top_candidates(probabilities, data)
    has_no_choice = data.chosen_counts == 0
    if not (has_no_choice.any() and top.hit_rates.any()):
        return 0.0
    # A case in which another candidate was chosen is wrong at every threshold, so its weight is 0.
    false_positive_rates, true_positive_rates, thresholds = roc_curve(
        ~has_no_choice, top.probabilities, sample_weight=top.hit_rates + has_no_choice, drop_intermediate=False
    )
    net_correct_counts = true_positive_rates * top.hit_rates.sum() - false_positive_rates * has_no_choice.sum()
    best_index = int(net_correct_counts.argmax())
    # Any value down to the next threshold gives the same decisions, so take the midpoint.
    thresholds = np.append(np.minimum(thresholds, 1), 0)
    return float(thresholds[best_index : best_index + 2].mean())


def compute_metrics(
    model_kind: str, probabilities: ChoiceProbabilities, data: EncodedChoiceSets, threshold: float
) -> Measures:
    """Return the log loss per case, the top-1 accuracy and the accuracy over rows.

    Args:
        model_kind: The label of the result.
        probabilities: The model's predictions for `data`.
        data: The decisions.
        threshold: The threshold of the decision rule.
    """
    is_chosen = data.chosen > 0
    chosen_counts = data.chosen_counts
    if infer_choice_mode(data).allows_multiple:
        likelihoods = np.where(is_chosen, probabilities.chosen, 1 - probabilities.chosen)
    else:
        likelihoods = np.append(probabilities.chosen[is_chosen], probabilities.none[chosen_counts == 0])
    mean_log_likelihood = np.log(np.maximum(likelihoods, _MIN_PROBABILITY)).sum() / len(data)
    top = _find_top_candidates(probabilities.chosen, data)
    # Selecting the top candidate removes one false negative if it was chosen, and else adds one false positive.
    error_counts = np.where(top.probabilities >= threshold, chosen_counts + 1 - 2 * top.hit_rates, chosen_counts)
    return Measures(
        model=model_kind,
        log_loss=0.0 - mean_log_likelihood,  # A plain negation could give -0.0.
        top1=top.hit_rates.sum() / max(int(np.count_nonzero(chosen_counts)), 1),
        correct=1 - error_counts.sum() / data.row_count,
    )


def compute_curves(probabilities: Floats, data: EncodedChoiceSets) -> Curves | None:
    """Return the ROC and calibration curves of `probabilities`, [row], or None if all rows have the same outcome."""
    from sklearn.metrics import auc, roc_curve

    if data.chosen.min() == data.chosen.max():
        return None
    false_positive_rates, true_positive_rates, _ = roc_curve(data.chosen, probabilities)
    # Subsample the curve evenly in its L1 arc length, which runs from 0 to 2.
    arc_lengths = false_positive_rates + true_positive_rates
    points = arc_lengths.searchsorted(np.linspace(0, 2, _ROC_POINT_COUNT))
    points = np.unique(points.clip(max=len(arc_lengths) - 1))

    bin_indices = np.minimum(probabilities * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(np.int64)
    bin_sizes = np.bincount(bin_indices)
    is_reported = bin_sizes >= _MIN_ROWS_PER_BIN
    predicted = np.bincount(bin_indices, probabilities)[is_reported] / bin_sizes[is_reported]
    observed = np.bincount(bin_indices, data.chosen)[is_reported] / bin_sizes[is_reported]
    return Curves(
        false_rate=false_positive_rates[points].round(_CURVE_DECIMALS).tolist(),
        true_rate=true_positive_rates[points].round(_CURVE_DECIMALS).tolist(),
        area=auc(false_positive_rates, true_positive_rates),
        predicted=predicted.round(_CURVE_DECIMALS).tolist(),
        observed=observed.round(_CURVE_DECIMALS).tolist(),
    )
