"""The tolerance for floating-point rounding in comparisons of costs, resource amounts and probabilities."""

from stratagem.agent.runtime.arrays import Floats

ROUNDING_TOLERANCE = 1e-9  # Absolute.
_RELATIVE_TOLERANCE = 1e-12


def add_tolerance[Limit: (float, Floats)](limit: Limit) -> Limit:
    """Return `limit` raised by the rounding tolerance, so that 0.1 + 0.2 fits within a limit of 0.3."""
    return limit * (1 + _RELATIVE_TOLERANCE) + ROUNDING_TOLERANCE
