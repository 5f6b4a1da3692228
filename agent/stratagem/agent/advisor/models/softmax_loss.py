"""The grouped softmax cross-entropy: the negative log-likelihood of a conditional logit model (McFadden, 1974).

The candidates of a case compete by a softmax over their utilities. "None of these" is an outside option with utility
0. If cases often have several choices, each row forms a group of its own with the outside option, which makes the
loss a binary cross-entropy.
"""

from typing import NamedTuple

import numpy as np

from stratagem.agent.advisor.features import EncodedChoiceSets
from stratagem.agent.runtime.arrays import Floats, Ints

_MULTIPLE_CHOICE_FRACTION = 0.05  # Of the cases. Above it, the candidates are modeled as independent.


class ChoiceMode(NamedTuple):
    """How many candidates may be chosen in a case.

    Attributes:
        allows_none: Whether "none of these" competes with the candidates.
        allows_multiple: Whether each candidate competes only with "none of these".
    """

    allows_none: bool
    allows_multiple: bool


class LossDerivatives(NamedTuple):
    """A loss with its derivatives with respect to the utilities.

    Attributes:
        value: The total loss, in nats.
        gradient: [row] The first derivatives.
        hessian: [row] The diagonal of the Hessian.
    """

    value: float
    gradient: Floats
    hessian: Floats


def infer_choice_mode(data: EncodedChoiceSets) -> ChoiceMode:
    """Return the choice mode that the decisions in `data` show."""
    return ChoiceMode(
        allows_none=not data.chosen_counts.all(),
        allows_multiple=bool((data.chosen_counts > 1).mean() > _MULTIPLE_CHOICE_FRACTION),
    )


def compute_log_sum_exp(utilities: Floats, offsets: Ints) -> Floats:
    """Return the log-sum-exp of `utilities`, [row], within each group of rows that `offsets` delimits, as [group]."""
    group_starts = offsets[:-1]
    maxima = np.maximum.reduceat(utilities, group_starts)
    exponentials = np.exp(utilities - maxima.repeat(offsets[1:] - group_starts))
    log_sums: Floats = maxima + np.log(np.add.reduceat(exponentials, group_starts))
    return log_sums


class SoftmaxLoss:
    """The loss of fixed decisions, as a function of the utilities of their rows."""

    def __init__(self, data: EncodedChoiceSets, choice_mode: ChoiceMode) -> None:
        self._chosen = data.chosen
        self._has_outside_option = choice_mode.allows_none or choice_mode.allows_multiple
        self._offsets = np.arange(data.row_count + 1) if choice_mode.allows_multiple else data.offsets
        self._group_sizes = np.diff(self._offsets)
        # Each choice in a group is one multinomial trial. A group without any has chosen the outside option once.
        self._trial_counts = np.add.reduceat(self._chosen, self._offsets[:-1])
        if self._has_outside_option:
            self._trial_counts = np.maximum(self._trial_counts, 1)

    def evaluate(self, utilities: Floats) -> LossDerivatives:
        """Return the loss and its derivatives at `utilities`, [row]."""
        log_sums = compute_log_sum_exp(utilities, self._offsets)
        if self._has_outside_option:
            log_sums = np.logaddexp(log_sums, 0)
        probabilities = np.exp(utilities - log_sums.repeat(self._group_sizes))
        expected_counts = probabilities * self._trial_counts.repeat(self._group_sizes)
        value = (self._trial_counts * log_sums).sum() - (self._chosen * utilities).sum()
        return LossDerivatives(float(value), expected_counts - self._chosen, expected_counts * (1 - probabilities))
