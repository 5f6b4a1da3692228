"""Model selection: fits the requested kinds of model, calibrates each, and keeps the one with the lowest log loss.

Calibration, stacking and selection all use out-of-fold scores, from cross-validation grouped by person.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.advisor.calibration import Calibrator, fit_calibrator
from stratagem.agent.advisor.choice_set_parsing import parse_choice_sets
from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.features import EncodedChoiceSets
from stratagem.agent.advisor.messages import Measures, NetworkTrial, Summary
from stratagem.agent.advisor.metrics import compute_curves, compute_metrics, select_threshold
from stratagem.agent.advisor.models.binary_logistic import BinaryLogistic, fit_binary_logistic
from stratagem.agent.advisor.models.conditional_logit import fit_conditional_logit
from stratagem.agent.advisor.models.gradient_boosting import fit_gradient_boosting
from stratagem.agent.advisor.models.mlp import fit_mlp
from stratagem.agent.advisor.models.training_data import FittedModel, TrainingData
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.advisor.scorer import EnsembleMember, Scorer
from stratagem.agent.advisor.training.feature_fitting import fit_encoding, validate_feature_columns
from stratagem.agent.errors import InvalidInput, TooFewDecisions, format_unknown_name
from stratagem.agent.formats.tables.column_values import factorize_texts
from stratagem.agent.formats.tables.table import Table
from stratagem.agent.runtime.arrays import Floats

MIN_DECISION_COUNT = 20

_MIN_PERSON_COUNT = 5
_MIN_EXAMPLES_PER_CLASS = 5
_IMPORTANCE_ROW_COUNT = 5000  # The feature importance is computed on a subsample of about this size.
_IMPORTANCE_DECIMALS = 6

_BLENDED_KINDS = ("logit", "trees")
_BASE_KINDS_BY_ENSEMBLE_KIND = {"auto": ("logistic", *_BLENDED_KINDS), "blend": _BLENDED_KINDS}


class _CandidateModel(NamedTuple):
    """A calibrated ensemble of one or more members, with its cross-validation results.

    Attributes:
        members: The fitted models.
        weights: [member] Their stacking weights.
        calibrator: The map from the weighted score to probabilities.
        threshold: The decision threshold.
        metrics: The out-of-fold metrics.
        probabilities: [row of the tuning set] The out-of-fold probability of being chosen.
    """

    members: list[EnsembleMember]
    weights: Floats
    calibrator: Calibrator
    threshold: float
    metrics: Measures
    probabilities: Floats


def train(decisions: Table, rules: Rules | None = None) -> Scorer:
    """Train a model on past decisions.

    Args:
        decisions: One row for each candidate, with `case`, `person`, `candidate`, `chosen` and the features.
        rules: The training options and the excluded features. The default selects the kind of model automatically.

    Raises:
        InvalidInput: If the table is invalid or has no usable feature, or an excluded feature does not exist.
        TooFewDecisions: If there are too few decisions, people, chosen or rejected candidates.
    """
    choice_sets = parse_choice_sets(decisions, has_choices=True)
    rules = rules or Rules()
    unknown_names = set(rules.exclude) - {"candidate", *choice_sets.columns, *rules.soft}
    if unknown_names:
        raise InvalidInput(format_unknown_name("feature", min(unknown_names), choice_sets.columns), ("exclude",))
    validate_feature_columns(choice_sets, rules.exclude)
    return fit_scorer(choice_sets, rules)


def fit_scorer(decisions: ChoiceSets, rules: Rules) -> Scorer:
    """Fit the models that `rules.training` requests, and return the selected one with its summary.

    Raises:
        InvalidInput: If there is no usable feature.
        TooFewDecisions: If there are too few decisions, people, chosen or rejected candidates.
    """
    from threadpoolctl import threadpool_limits

    training_data = _prepare_training_data(decisions, rules)
    with threadpool_limits(1, "blas"):  # For matrices with so few columns, threads cost more than they save.
        candidates, network_trials = _fit_candidates(training_data)
        tuning_set = training_data.tuning_set
        uninformed_model = FittedModel(candidates[0].members[0], np.zeros(tuning_set.row_count))
        baseline = _calibrate_candidate("guess", [uninformed_model], training_data)

    selected = candidates[-1]
    if rules.training.model == "auto":
        # As in the AIC, each stacking weight is charged one nat, because it was fitted to the scores that evaluate it.
        selected = min(candidates, key=lambda model: model.metrics.log_loss + len(model.members) / len(tuning_set))

    encoding = tuning_set.encoding
    first_member = selected.members[0]
    feature_weights = {}
    if isinstance(first_member, BinaryLogistic):
        feature_weights = first_member.label_weights(encoding.layout.basic_labels)
    summary = Summary(
        model=selected.metrics.model,
        decisions=len(decisions),
        people=int(training_data.person_indices.max()) + 1,
        trials=[candidate.metrics for candidate in (baseline, *candidates)],
        networks=network_trials,
        weights=feature_weights,
        threshold=selected.threshold,
        curves=compute_curves(selected.probabilities, tuning_set),
        ignored=sorted(decisions.columns.keys() - set(encoding.names)),
    )
    scorer = Scorer(
        summary=summary,
        rules=rules,
        encoding=encoding,
        members=selected.members,
        weights=selected.weights.tolist(),
        link=selected.calibrator,
    )
    summary = summary.model_copy(update={"importance": _compute_feature_importance(scorer, tuning_set)})
    return scorer.model_copy(update={"summary": summary})


def _prepare_training_data(decisions: ChoiceSets, rules: Rules) -> TrainingData:
    """Check that there is enough data, and encode it."""
    persons, person_indices = factorize_texts(decisions.persons)
    if len(decisions) < MIN_DECISION_COUNT or len(persons) < _MIN_PERSON_COUNT:
        raise TooFewDecisions(
            f"too few decisions: training needs {MIN_DECISION_COUNT} about {_MIN_PERSON_COUNT} people, "
            f"not counting a holdout; got {len(decisions)} about {len(persons)} people"
        )
    positive_case_count = np.count_nonzero(np.add.reduceat(decisions.chosen, decisions.offsets[:-1]))
    negative_row_count = np.count_nonzero(decisions.chosen == 0)
    if min(positive_case_count, negative_row_count) < _MIN_EXAMPLES_PER_CLASS:
        raise TooFewDecisions(
            f"too few decisions: training needs {_MIN_EXAMPLES_PER_CLASS} cases with a choice and "
            f"{_MIN_EXAMPLES_PER_CLASS} rejected candidates; got {positive_case_count:,} and {negative_row_count:,}"
        )
    encoding = fit_encoding(decisions, rules.exclude)
    if not encoding.features:
        raise InvalidInput("there is no usable feature; add a column that differs between candidates")
    return TrainingData(encoding.encode_choice_sets(decisions, is_lenient=True), person_indices, rules)


def _fit_candidates(training_data: TrainingData) -> tuple[list[_CandidateModel], list[NetworkTrial]]:
    """Return the calibrated models, of which any blend is the last, and the metrics of any MLP grid search."""
    requested_kind = training_data.rules.training.model
    fitted_by_kind: dict[str, FittedModel[EnsembleMember]] = {}
    network_trials: list[NetworkTrial] = []
    for kind in _BASE_KINDS_BY_ENSEMBLE_KIND.get(requested_kind, [requested_kind]):
        match kind:
            case "logistic":
                fitted_by_kind[kind] = fit_binary_logistic(training_data)
            case "logit":
                fitted_by_kind[kind] = fit_conditional_logit(training_data)
            case "trees":
                fitted_by_kind[kind] = fit_gradient_boosting(training_data)
            case "mlp":
                fitted_by_kind[kind], network_trials = fit_mlp(training_data)
    candidates = [_calibrate_candidate(kind, [fitted], training_data) for kind, fitted in fitted_by_kind.items()]
    if requested_kind in _BASE_KINDS_BY_ENSEMBLE_KIND:
        blended_models = [fitted_by_kind[kind] for kind in _BLENDED_KINDS]
        candidates.append(_calibrate_candidate("blend", blended_models, training_data))
    return candidates, network_trials


def _calibrate_candidate(
    kind: str, fitted_models: list[FittedModel[EnsembleMember]], training_data: TrainingData
) -> _CandidateModel:
    """Stack and calibrate `fitted_models`, and evaluate the result on the out-of-fold scores."""
    tuning_set = training_data.tuning_set
    scores = [fitted.out_of_fold_scores for fitted in fitted_models]
    weights, calibrator = fit_calibrator(scores, tuning_set, training_data.choice_mode)
    probabilities = calibrator.compute_probabilities(weights @ scores, tuning_set)
    threshold = select_threshold(probabilities.chosen, tuning_set)
    return _CandidateModel(
        members=[fitted.model for fitted in fitted_models],
        weights=weights,
        calibrator=calibrator,
        threshold=threshold,
        metrics=compute_metrics(kind, probabilities, tuning_set, threshold),
        probabilities=probabilities.chosen,
    )


def _compute_feature_importance(scorer: Scorer, data: EncodedChoiceSets) -> dict[str, float]:
    """Return each feature's fraction of the total absolute deviation of the contributions from their case means."""
    stride = 1 + data.row_count // _IMPORTANCE_ROW_COUNT
    sample = data.select_cases(np.arange(0, len(data), stride))
    contributions = scorer.predict_encoded(sample).contributions
    if sample.sizes.max() > 1:
        case_means = np.add.reduceat(contributions, sample.offsets[:-1]) / sample.sizes[:, None]
        means = case_means.repeat(sample.sizes, axis=0)
    else:  # No case has two candidates, so compare the cases with each other.
        means = contributions.mean(axis=0)
    deviations = np.abs(contributions - means).sum(axis=0)
    fractions = (deviations / (deviations.sum() or 1)).round(_IMPORTANCE_DECIMALS)
    return dict(zip(scorer.encoding.names, fractions.tolist(), strict=True))
