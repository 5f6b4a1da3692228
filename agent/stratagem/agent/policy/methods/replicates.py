"""The standard error of a policy's value from independent replicates, each with new particles and parameter samples.

A replicate's own error treats its stratified parameter samples as independent, and so overstates the error many times.
The dispersion of the replicates' means does not, as in randomized quasi-Monte Carlo.
"""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean, variance

from stratagem.agent.inference.paired_difference import PairedDifference

MIN_REPLICATE_COUNT = 4
PRIOR_REPLICATE_COUNT = 16  # For a mission with priors.
_MIN_DISPERSION_COUNT = 12  # The dispersion of fewer means is too uncertain.


def combine_replicate_errors(estimates: Sequence[PairedDifference[float]]) -> float:
    """Return the standard error of the mean of `estimates`."""
    if len(estimates) >= _MIN_DISPERSION_COUNT:
        return sqrt(variance(estimate.mean for estimate in estimates) / len(estimates))
    return sqrt(fmean(estimate.stderr**2 for estimate in estimates) / len(estimates))
