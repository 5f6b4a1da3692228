"""The state of the filter at one step, which replaces all steps up to it, so that the cost per step stays bounded.

A checkpoint has one of four forms:

1. The exact forward message.
2. A projection: the forward message at the parameter means, with moment-matched parameter posteriors.
3. A projection onto independent clusters of hidden nodes (Boyen and Koller, 1998), with those same posteriors.
4. A known forward interface, which is exact for all later steps, with sampled marginals of the other named nodes.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from math import hypot, inf
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.belief.forward_message import ForwardMessage
from stratagem.agent.inference.belief.parameter_groups import index_parameters_by_name
from stratagem.agent.inference.belief.projection_error import MAX_ERROR
from stratagem.agent.inference.parameters.proposal import GaussianCopula
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.decision_diagram import Diagram
from stratagem.agent.model.distributions import ParameterDistribution
from stratagem.agent.model.nodes import Node
from stratagem.agent.model.packed_network import PackedNetwork, append_diagrams
from stratagem.agent.runtime.arrays import UNKNOWN, Floats, Ints, States, compute_offsets, concatenate_ranges

_CACHED_NETWORK_COUNT = 16


class ParameterCorrelation(NamedTuple):
    """The names of some parameters, and the correlation `matrix` [parameter, parameter] of their normal scores."""

    names: list[str]
    matrix: Floats


class RewardTotals(NamedTuple):
    """What some completed steps have earned, discounted to step 1.

    Attributes:
        means: [term] the posterior mean.
        variances: [term] its sampling variance.
    """

    means: Floats
    variances: Floats

    def add_totals(self, other: RewardTotals) -> RewardTotals:
        """Return the sum with an independent estimate of other rewards."""
        return RewardTotals(self.means + other.means, self.variances + other.variances)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The posterior at the end of `step`, given the evidence up to then. Errors are estimates for a probability.

    Attributes:
        step: The last step that it replaces.
        nodes: The nodes of the model that it was computed for.
        known_states: [variable up to `step`] the state where it is certain, else `UNKNOWN`.
        distributions: By name, the posterior of each parameter that is not redrawn and has no grid in `message`.
        root_variables: Hidden variables that become roots of the network: placeholders for those of `message` or, with
            clusters, the variables of goals and constraints.
        root_probabilities: The probability of each state of each of `root_variables`, concatenated.
        message: The forward message, which is empty with clusters.
        parameter_error: The part of `state_error` that is due to quadrature or moment matching.
        reward_totals: The totals up to `step`; None if the mission has no rewards, or is ongoing.
        is_projection: Whether it has form 2 or 3.
        has_clusters: Whether it has form 3.
        cluster_diagrams: Each node that is hidden at `step`, with its distribution given the earlier nodes of its
            cluster.
        parameter_correlation: The correlations that a projection keeps.
        cluster_error: The part of `state_error` that decays as the hidden nodes mix.
        goal_error: The error of the objective divided by its range, due to hidden past goals.
        sampling_error: In form 4, the standard error of `cluster_diagrams`, on which no later step depends. It is
            None in the other forms.
        seconds_per_step: The estimated time to project its steps again; infinite if that would not reduce the error.
    """

    step: int
    nodes: tuple[Node, ...]
    known_states: States
    distributions: dict[str, ParameterDistribution]
    root_variables: Ints
    root_probabilities: Floats
    message: ForwardMessage = field(default_factory=ForwardMessage)
    parameter_error: float = 0.0
    reward_totals: RewardTotals | None = None

    is_projection: bool = False
    has_clusters: bool = False
    cluster_diagrams: list[tuple[int, Diagram]] = field(default_factory=list)
    parameter_correlation: ParameterCorrelation | None = None
    cluster_error: float = 0.0
    goal_error: float = 0.0
    sampling_error: float | None = None
    seconds_per_step: float = inf

    @property
    def state_error(self) -> float:
        """The estimated error of the probability of a state at this step or a later one."""
        return min(hypot(self.parameter_error, self.cluster_error), MAX_ERROR)

    def is_compatible(self, model: CompiledMission) -> bool:
        """Return whether the amended `model` has the same nodes and grids, and needs no past variable that is lost."""
        offset_by_name = index_parameters_by_name(model)
        if any(grid.name not in offset_by_name for grid in self.message.grids.values()):
            return False
        variables = model.objective.predicate_variables
        past_variables = variables[variables < len(self.known_states)]
        hidden_variables = past_variables[self.known_states[past_variables] == UNKNOWN]
        return self.nodes == model.nodes and bool(np.isin(hidden_variables, self.root_variables).all())

    def build_copula(self, model: CompiledMission) -> GaussianCopula | None:
        """Return the joint prior of the correlated parameters for the steps after this checkpoint, if there are any."""
        if self.parameter_correlation is None:
            return None
        names, matrix = self.parameter_correlation
        offset_by_name = index_parameters_by_name(model)
        return GaussianCopula({offset_by_name[name]: self.distributions[name] for name in names}, matrix)


class Deferral(NamedTuple):
    """Records that a checkpoint at `step` would have been approximate, so that the window was extended instead."""

    step: int


@lru_cache(maxsize=_CACHED_NETWORK_COUNT)
def build_checkpoint_network(checkpoint: Checkpoint, model: CompiledMission) -> PackedNetwork:
    """Return the model's network with the variables up to the checkpoint's step cut from the earlier steps.

    Each becomes a constant, a root, or a member of a cluster. A hidden variable that no later step or goal reads gets
    the constant state 0.
    """
    network = model.network
    roots = checkpoint.root_variables
    variable_diagrams = network.variable_diagrams.copy()
    constant_states = checkpoint.known_states.reshape(-1, model.node_count).clip(0)
    variable_diagrams[: len(checkpoint.known_states)] = constant_states.ravel()

    first_root_diagram = len(network.diagram_offsets) - 1
    variable_diagrams[roots] = first_root_diagram + np.arange(len(roots))
    for diagram_index, (node, _) in enumerate(checkpoint.cluster_diagrams, first_root_diagram + len(roots)):
        variable_diagrams[model.get_variable(checkpoint.step, node)] = diagram_index

    # There may be thousands of roots, so their one-leaf diagrams are appended as arrays.
    _, root_nodes = model.split_variable(roots)
    state_counts = network.state_counts[root_nodes]
    leaf_offsets = len(network.probabilities) + compute_offsets(state_counts)[:-1]
    entry_count = len(checkpoint.root_probabilities)
    network = network._replace(
        variable_diagrams=variable_diagrams,
        diagram_offsets=np.append(network.diagram_offsets, network.diagram_offsets[-1] + 1 + np.arange(len(roots))),
        parent_distances=np.append(network.parent_distances, np.zeros_like(roots)),
        data_offsets=np.append(network.data_offsets, leaf_offsets),
        entry_counts=np.append(network.entry_counts, state_counts),
        entry_states=np.append(network.entry_states, concatenate_ranges(np.zeros_like(roots), state_counts)),
        probabilities=np.append(network.probabilities, checkpoint.root_probabilities),
        parameter_columns=np.append(network.parameter_columns, np.full(entry_count, UNKNOWN)),
        column_strides=np.append(network.column_strides, np.zeros(entry_count, np.int64)),
    )
    return append_diagrams(network, checkpoint.cluster_diagrams)
