"""Soft evidence: products of likelihood vectors for one variable, in log space so that no weight underflows to 0.

A likelihood is a tuple with one non-negative weight for each state. Only the ratios of the weights matter.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from stratagem.agent.inference.extended_range import convert_log_probabilities
from stratagem.agent.runtime.arrays import Floats

_MIN_LOG_WEIGHT = -600.0  # Of one factor, so that its weights are normal floats.


class LikelihoodProduct(tuple[float, ...]):
    """A likelihood whose largest weight is 1, which also stores ratios outside the range of a float.

    Attributes:
        log_weights: [state] the exact logarithm of each weight.
    """

    log_weights: Floats

    def __new__(cls, log_weights: Floats) -> Self:
        """Normalize `log_weights` [state], and convert them to the weights of the tuple."""
        max_log_weight = log_weights.max()
        if max_log_weight > -np.inf:
            log_weights = log_weights - max_log_weight
        product = super().__new__(cls, convert_log_probabilities(log_weights).tolist())
        product.log_weights = log_weights
        return product


def get_log_weights(likelihood: Sequence[float]) -> Floats:
    """Return the log weight [state] of each state; -inf for a state that the likelihood excludes."""
    if isinstance(likelihood, LikelihoodProduct):
        return likelihood.log_weights
    with np.errstate(divide="ignore"):
        return np.log(likelihood)


def multiply_likelihoods(first: Sequence[float], second: Sequence[float]) -> LikelihoodProduct:
    """Return the elementwise product, in which a weight is 0 only if it is 0 in a factor."""
    return LikelihoodProduct(get_log_weights(first) + get_log_weights(second))


def factorize_likelihood(likelihood: tuple[float, ...]) -> list[tuple[float, ...]]:
    """Return likelihoods within the range of a float whose product is `likelihood`."""
    if not isinstance(likelihood, LikelihoodProduct):
        return [likelihood]
    log_weights = likelihood.log_weights
    factor_count = max(1, math.ceil(log_weights[log_weights > -np.inf].min() / _MIN_LOG_WEIGHT))
    return [tuple(np.exp(log_weights / factor_count).tolist())] * factor_count
