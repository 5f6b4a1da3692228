"""Groups of mutually dependent parameters in a forward message, each with a discrete joint posterior on a grid.

A graph treats a group as a single parameter with a `DiscreteMixture` distribution. Each support point holds the labels
of all the group's parameters, followed by those table entries of the message that depend on them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.forward_message import ForwardMessage
from stratagem.agent.inference.belief.log_factors import Factor
from stratagem.agent.inference.parameters.grids import compute_marginal_weights, project_points
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.distributions import DiscreteMixture
from stratagem.agent.runtime.arrays import Floats, Ints


class ParameterGroup(NamedTuple):
    """The joint posterior of some parameters, given the checkpoint and the counts since then.

    Attributes:
        weights: The unnormalized weight of each joint grid point, with one axis for each parameter.
        offsets: The parameter offset of each axis.
        values: For each axis, the probabilities [point, label] on that parameter's grid.
    """

    weights: Factor
    offsets: list[int]
    values: list[Floats]

    def build_joint_distribution(self, table_values: Sequence[Floats] = ()) -> DiscreteMixture:
        """Return the distribution of all parameters' labels, followed by the `table_values` [joint point, entry]."""
        label_values = [
            values[project_points(self.weights, (axis,))]
            for axis, values in zip(self.weights.scope, self.values, strict=True)
        ]
        return _build_mixture(np.hstack([*label_values, *table_values]), self.weights.log_values.ravel())

    def build_marginal_distribution(self, offset: int) -> DiscreteMixture:
        """Return the marginal distribution of the parameter at `offset`."""
        index = self.offsets.index(offset)
        return _build_mixture(self.values[index], compute_marginal_weights(self.weights, self.weights.scope[index]))

    def list_columns(self) -> Ints:
        """Return the network column of each label of the joint distribution."""
        parameters = zip(self.offsets, self.values, strict=True)
        return np.concatenate([offset + np.arange(values.shape[1]) for offset, values in parameters])


def _build_mixture(values: Floats, log_weights: Floats) -> DiscreteMixture:
    """Return the mixture of the points of `values` [point, label] that have a positive weight."""
    is_possible = log_weights > -np.inf
    if is_possible.all():  # Indexing would copy up to `MAX_GRID_VALUES` values.
        return DiscreteMixture(values, log_weights)
    return DiscreteMixture(values[is_possible], log_weights[is_possible])


def index_parameters_by_name(model: CompiledMission) -> dict[str, int]:
    """Return the offset of each parameter. A checkpoint stores names, because an amendment can change the offsets."""
    return {model.parameters[offset].name: offset for offset in model.parameter_offsets}


def build_parameter_groups(model: CompiledMission, message: ForwardMessage, counts: Floats) -> list[ParameterGroup]:
    """Return the groups of `message`, updated with the observation `counts` [column] since its checkpoint."""
    if not message.grids:
        return []
    offset_by_name = index_parameters_by_name(model)
    groups = []
    for scope, log_weights in message.joint_weights:
        grids = [message.grids[axis] for axis in scope]
        offsets = [offset_by_name[grid.name] for grid in grids]
        for axis, grid, offset in zip(scope, grids, offsets, strict=True):
            log_likelihood = grid.compute_log_likelihood(counts[offset : offset + grid.values.shape[1]])
            log_weights = log_weights + Factor((axis,), log_likelihood).align_axes(scope)
        groups.append(ParameterGroup(Factor(scope, log_weights), offsets, [grid.values for grid in grids]))
    return groups
