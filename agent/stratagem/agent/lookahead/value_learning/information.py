"""The information structure of a mission: what the agent observes, what follows from that, and what stays hidden."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.runtime.arrays import UNKNOWN, Bools


class Sensor(NamedTuple):
    """How a node is observed.

    Attributes:
        output: The node whose state is reported.
        is_early: Whether it is observed before the step's action.
        condition: The Boolean node that is true when it is observed; None if it always is.
    """

    output: int
    is_early: bool
    condition: int | None

    @property
    def nodes(self) -> set[int]:
        """The nodes that determine the report."""
        return {self.output} if self.condition is None else {self.output, self.condition}


def _find_marked_variables(model: CompiledMission, is_marked: Bools) -> Bools:
    """Return whether the diagram of each [step, node] has a diagram node for which `is_marked` is true."""
    network = model.network
    is_marked_diagram: Bools = np.logical_or.reduceat(is_marked, network.diagram_offsets[:-1])
    return is_marked_diagram[network.variable_diagrams].reshape(-1, model.node_count)


class InformationStructure:
    """Classifies the nodes of a mission.

    Attributes:
        sensors: The nodes that may be observed. As in a run, a report is not evidence about its condition.
        early_nodes: The nodes that are determined before the step's action.
        random_nodes: The nodes that are not a function of their parents at every step from 1.
        parameterized_nodes: The nodes with an uncertain probability.
        observed_nodes: The nodes that are always observed, in the stage that determines them.
        known_nodes: The nodes whose state the agent knows by the end of each step, including the actions.
    """

    def __init__(self, model: CompiledMission) -> None:
        self.sensors: dict[int, Sensor] = {}
        for name, node in model.chance_nodes.items():
            observability = model.nodes[node].observability
            if observability != "never":
                output = model.observation_nodes[name]
                condition = model.observation_condition_nodes.get(name)
                self.sensors[output] = Sensor(output, observability == "before", condition)
        early_sensors = (sensor.nodes for sensor in self.sensors.values() if sensor.is_early)
        self.early_nodes = find_step_ancestors(model, chain.from_iterable(early_sensors))

        network = model.network
        is_random = _find_marked_variables(model, network.entry_counts > 1)
        is_random[:, : len(model.actions.specs)] = False
        self.random_nodes = set(is_random[1:].any(axis=0).nonzero()[0].tolist())
        leaves = np.flatnonzero(network.entry_counts)
        has_parameter = np.zeros(len(network.entry_counts), np.bool_)  # [diagram node]
        has_parameter[leaves] = network.parameter_columns[network.data_offsets[leaves]] != UNKNOWN
        is_parameterized = _find_marked_variables(model, has_parameter).any(axis=0)
        self.parameterized_nodes = set(is_parameterized.nonzero()[0].tolist())
        self.observed_nodes = {
            node
            for node, sensor in self.sensors.items()
            if sensor.condition is None and (sensor.is_early or node not in self.early_nodes)
        }
        self.known_nodes = self._find_known_nodes(model, set(is_random[0].nonzero()[0].tolist()))

    def _find_known_nodes(self, model: CompiledMission, initially_random_nodes: set[int]) -> set[int]:
        """Return the always observed nodes, and the greatest set of functions of them, the actions and each other.

        An early node must be known before the action. The state at step 0 is never observed.
        """
        known_nodes = set(range(model.node_count)) - (self.random_nodes - self.observed_nodes)
        while hidden_nodes := {
            node
            for node in known_nodes - self.observed_nodes
            for parent, lag in model.lagged_parents[node]
            if parent not in known_nodes or (lag and parent in initially_random_nodes)
        }:
            known_nodes -= hidden_nodes
        return known_nodes
