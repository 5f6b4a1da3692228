"""Extended-range arithmetic for probabilities outside the range of a float (Smith, Olver and Lozier, 1981).

A number is a pair (mantissa, exponent) with the value mantissa × RADIX ** exponent. A normalized mantissa is within a
factor sqrt(RADIX) of 1. Zero has the exponent -inf. Unlike sums in log space, these need no transcendental function.
"""

import math
import sys

import numpy as np

from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.runtime.jit import inline_subroutine

RADIX = 2.0**256
LOG_RADIX = math.log(RADIX)
MIN_PROBABILITY = sys.float_info.min  # A smaller positive result is rounded up to this, so that 0 means impossible.
_MAX_MANTISSA = 2.0**128
_MIN_MANTISSA = 2.0**-128


@inline_subroutine
def split_float(value: float) -> tuple[float, float]:
    """Return the normalized mantissa and the exponent of a finite, non-negative float."""
    if value == 0:
        return 0.0, -np.inf
    exponent = 0.0
    while value < _MIN_MANTISSA:
        value *= RADIX
        exponent -= 1
    while _MAX_MANTISSA < value < np.inf:
        value /= RADIX
        exponent += 1
    return value, exponent


@inline_subroutine
def normalize_mantissa(mantissa: float, exponent: float) -> tuple[float, float]:
    """Return the normalized mantissa and the exponent of a sum, product or quotient of two normalized numbers."""
    if mantissa < _MIN_MANTISSA:
        return mantissa * RADIX, exponent - 1
    if mantissa > _MAX_MANTISSA:
        return mantissa / RADIX, exponent + 1
    return mantissa, exponent


@inline_subroutine
def align_mantissa(mantissa: float, exponent: float, max_exponent: float) -> float:
    """Express a normalized number in units of RADIX ** max_exponent; return 0 if it is negligible in those units."""
    if exponent == max_exponent:
        return mantissa
    if exponent == max_exponent - 1:
        return mantissa / RADIX
    return 0.0


def convert_log_probabilities(log_probabilities: Floats) -> Floats:
    """Return exp(log_probabilities), with 0 only for -inf."""
    return np.where(log_probabilities > -np.inf, np.maximum(np.exp(log_probabilities), MIN_PROBABILITY), 0.0)
