"""Champion-challenger evaluation on a temporal holdout.

A *challenger* is trained on all but the latest decisions. It replaces the *champion*, the model that is serving, if
its log loss on those latest decisions is lower.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stratagem.agent.advisor.choice_sets import ChoiceSets
from stratagem.agent.advisor.messages import Version
from stratagem.agent.advisor.rules import Rules
from stratagem.agent.advisor.scorer import Scorer
from stratagem.agent.advisor.training.drift import detect_drift
from stratagem.agent.advisor.training.model_selection import MIN_DECISION_COUNT, fit_scorer
from stratagem.agent.errors import TooFewDecisions

# The holdout sizes, in decisions.
_MIN_HOLDOUT_SIZE = 10
_DEFAULT_HOLDOUT_SIZE = 30
_MAX_HOLDOUT_SIZE = 2000
# The default holdout takes at most a third of all decisions, and a larger one at most a tenth.
_DEFAULT_HOLDOUT_DIVISOR = 3
_LARGE_HOLDOUT_DIVISOR = 10


class Challenger(NamedTuple):
    """A new model with the result of its comparison. The repository assigns `version.number` later."""

    scorer: Scorer
    version: Version


def compute_holdout_size(decision_count: int, champion_decision_count: int, last_training_decision_count: int) -> int:
    """Return how many of the latest decisions to hold out.

    Args:
        decision_count: The number of all decisions.
        champion_decision_count: The champion was trained on decisions up to this position. None of them is held out.
        last_training_decision_count: The number of decisions at the last attempt to train.

    Raises:
        TooFewDecisions: If `decision_count` is too small for both training and a holdout.
    """
    min_decision_count = MIN_DECISION_COUNT + _MIN_HOLDOUT_SIZE
    if decision_count < min_decision_count:
        raise TooFewDecisions(f"too few decisions: retraining needs {min_decision_count}, got {decision_count}")
    # A large holdout leaves half of the new decisions for training, so that a challenger can learn a recent change.
    new_decision_count = decision_count - last_training_decision_count
    large_size = min(new_decision_count // 2, decision_count // _LARGE_HOLDOUT_DIVISOR, _MAX_HOLDOUT_SIZE)
    default_size = min(_DEFAULT_HOLDOUT_SIZE, decision_count // _DEFAULT_HOLDOUT_DIVISOR)
    return min(max(large_size, default_size), decision_count - champion_decision_count)


def train_challenger(history: ChoiceSets, holdout_size: int, rules: Rules, champion: Scorer) -> Challenger:
    """Train a challenger and compare it with `champion` on the last `holdout_size` decisions of `history`.

    If there is concept drift, a second model is trained on only the decisions after the change point, and the better
    of the two on the holdout is the challenger.

    Raises:
        InvalidInput: If there is no usable feature.
        TooFewDecisions: If the decisions before the holdout are too few for training.
    """
    training_end = len(history) - holdout_size
    drift = detect_drift(history, rules)
    holdout = history.select_cases(np.arange(training_end, len(history)))

    def fit_from(training_start: int) -> Scorer:
        return fit_scorer(history.select_cases(np.arange(training_start, training_end)), rules)

    scorer_by_start = {0: fit_from(0)}
    if drift and drift.after < training_end:
        with suppress(TooFewDecisions):
            scorer_by_start[drift.after] = fit_from(drift.after)
    metrics_by_start = {start: scorer.compute_metrics(holdout) for start, scorer in scorer_by_start.items()}
    best_start = min(metrics_by_start, key=lambda start: metrics_by_start[start].log_loss)

    challenger = scorer_by_start[best_start]
    challenger_metrics = metrics_by_start[best_start]
    champion_metrics = champion.compute_metrics(holdout)
    version = Version(
        number=0,
        summary=challenger.summary,
        first=best_start + 1,
        last=training_end,
        tested_on=holdout_size,
        recent=challenger_metrics,
        rival=champion_metrics,
        promoted=challenger_metrics.log_loss < champion_metrics.log_loss,
        drift=drift,
    )
    return Challenger(challenger, version)
