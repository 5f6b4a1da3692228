"""Paired comparison of alternatives that were evaluated with common random numbers.

If two plans or policies are evaluated on the same samples, most of their sampling error cancels in the difference. The
standard error of the mean difference is then much smaller than that of either mean, and a one-sided z-test tells
whether one alternative is better.
"""

from dataclasses import dataclass
from typing import overload

import numpy as np

from stratagem.agent.runtime.arrays import Bools, Floats


@dataclass(frozen=True)
class PairedDifference[Number: (float, Floats)]:
    """The estimated advantage over a baseline, of one alternative (floats) or of several (arrays [alternative]).

    Attributes:
        mean: The alternative's value minus the baseline's.
        stderr: The standard error of `mean`.
    """

    mean: Number
    stderr: Number

    @staticmethod
    def from_samples(differences: Floats) -> PairedDifference[Floats]:
        """Estimate the mean of independent `differences` [alternative, sample]."""
        sample_count = differences.shape[1]
        return PairedDifference(differences.mean(axis=1), differences.std(axis=1, ddof=1) / sample_count**0.5)

    @staticmethod
    def from_clustered_samples(differences: Floats, cluster_count: int) -> PairedDifference[Floats]:
        """Estimate the mean of `differences` [alternative, sample] with a cluster-robust standard error.

        Samples whose indices are equal modulo `cluster_count` may be correlated. With two or more samples in each
        cluster, an incomplete last round of samples is ignored.
        """
        cluster_size = differences.shape[1] // cluster_count
        if cluster_size < 2:
            return PairedDifference.from_samples(differences)
        complete_rounds = differences[:, : cluster_size * cluster_count]
        cluster_means = complete_rounds.reshape(len(differences), cluster_size, cluster_count).mean(axis=1)
        return PairedDifference.from_samples(cluster_means)

    @staticmethod
    def from_sums(sums: Floats, sums_of_squares: Floats, sample_counts: Floats) -> PairedDifference[Floats]:
        """Estimate the mean of independent differences from their running totals, which are all [alternative]."""
        mean = sums / sample_counts
        variance = (sums_of_squares / sample_counts - mean**2).clip(0)
        return PairedDifference(mean, np.sqrt(variance / (sample_counts - 1)))

    @overload
    def exceeds_z_score(self: PairedDifference[float], z_score: float, margin: float = 0.0) -> bool: ...

    @overload
    def exceeds_z_score(self: PairedDifference[Floats], z_score: float, margin: float = 0.0) -> Bools: ...

    def exceeds_z_score(self, z_score: float, margin: float = 0.0) -> bool | Bools:
        """Return whether `mean` is above `margin` by more than `z_score` standard errors; False if either is NaN."""
        return self.mean > z_score * self.stderr + margin

    def split_alternatives(self: PairedDifference[Floats]) -> list[PairedDifference[float]]:
        """Return one scalar difference for each alternative."""
        pairs = zip(self.mean.tolist(), self.stderr.tolist(), strict=True)
        return [PairedDifference(mean, stderr) for mean, stderr in pairs]


def compute_replicate_stderr(replicate_values: Floats, baseline_index: int) -> Floats:
    """Return the standard error [alternative] of each alternative's value minus the baseline's (batch means).

    This serves statistics that are not sample means, such as CVaR: the caller computes the statistic once on all
    samples for the estimate, and once on each replicate for its error.

    Args:
        replicate_values: [alternative, replicate] the statistic on each of at least two independent replicates.
        baseline_index: The alternative that the others are compared with.
    """
    differences = replicate_values - replicate_values[baseline_index]
    stderr: Floats = differences.std(axis=1) / (replicate_values.shape[1] - 1) ** 0.5
    return stderr
