"""The layout of matrices of parameter samples.

A matrix of probabilities [row, sample] has one *row* for each label of each parameter. It is computed from a matrix of
uniform variates [dimension, sample], with one *dimension* for each degree of freedom: one less than the number of
labels for a Dirichlet distribution, and one for a discrete mixture. Both follow the order of the distributions.
"""

from collections.abc import Mapping

from stratagem.agent.model.distributions import ParameterDistribution

type Distributions = Mapping[int, ParameterDistribution]
"""Independent distributions by parameter offset, in the order of their rows."""


def count_labels(distribution: ParameterDistribution) -> int:
    """Return the number of rows that `distribution` occupies."""
    return len(distribution.moments.means)


def get_parameter_rows(distributions: Distributions) -> dict[int, slice]:
    """Return the rows that hold each parameter's labels, by parameter offset."""
    rows = {}
    start = 0
    for offset, distribution in distributions.items():
        end = start + count_labels(distribution)
        rows[offset] = slice(start, end)
        start = end
    return rows


def list_dimensions(distributions: Distributions) -> list[int]:
    """Return an identifier for each dimension, which does not depend on the other parameters in `distributions`."""
    return [
        offset + dimension
        for offset, distribution in distributions.items()
        for dimension in range(distribution.dimension_count)
    ]
