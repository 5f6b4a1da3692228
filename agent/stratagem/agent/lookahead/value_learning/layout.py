"""The nodes that the simulation needs, and their rows.

A *slot* is a node at the current step or at an earlier one. The two constant rows come first, then the planes of all
slots, and then those of the derived features. *Trial* rows, a copy of all these, hold what an action would change.
"""

import numpy as np

from stratagem.agent.inference.sampling.simd import ONES_ROW
from stratagem.agent.lookahead.value_learning.information import InformationStructure
from stratagem.agent.lookahead.value_learning.instructions import Slot
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.relevance import find_ancestors


class RowLayout:
    """Assigns planes to the relevant slots of a mission.

    Attributes:
        reward_nodes: The nodes that a reward or a goal reads.
        last_reward_step: The last step with a reward or a goal, but at least 1.
        nodes: In topological order, the reward nodes, the sensors of their hidden ancestors, the ancestors of both,
            and the actions that have a cost or that others wait for.
        actions: The actions among `nodes`.
        max_lags: For each node that a later step reads, the greatest lag at which it does.
        planes: The rows of each slot.
        row_count: The end of those rows.
    """

    def __init__(self, model: CompiledMission, information: InformationStructure) -> None:
        objective = model.objective
        self.reward_nodes = {factor.node for factor in objective.rewards.factors}
        self.reward_nodes.update(model.split_variable(goal.variable)[1] for goal in objective.goals)
        reward_steps = [int(np.max(factor.steps, initial=1)) for factor in objective.rewards.factors]
        self.last_reward_step = max([1, *reward_steps, *(goal.step for goal in objective.goals)])
        relevant_nodes = find_ancestors(model, self.reward_nodes)
        relevant_nodes |= find_ancestors(model, _find_informative_sensors(model, information))
        relevant_nodes.update(np.flatnonzero(model.actions.is_predecessor).tolist())
        if objective.cost_weight:
            relevant_nodes.update(action for action, spec in enumerate(model.actions.specs) if any(spec.costs))
        self.nodes = sorted(relevant_nodes)
        self.actions = [node for node in self.nodes if node < len(model.actions.specs)]

        self.max_lags: dict[int, int] = {}
        for parent, lag in sorted({slot for node in self.nodes for slot in model.lagged_parents[node] if slot[1]}):
            self.max_lags[parent] = lag
        slots = [(node, 0) for node in self.nodes]
        slots += [(node, lag) for node, max_lag in self.max_lags.items() for lag in range(1, max_lag + 1)]
        self.planes: dict[Slot, range] = {}
        self.row_count = ONES_ROW + 1
        for node, lag in slots:
            self.planes[node, lag] = range(self.row_count, self.row_count + model.network.state_counts.item(node))
            self.row_count = self.planes[node, lag].stop

    def list_shifts(self) -> list[tuple[int, int]]:
        """Return the pairs (target row, source row) whose copies, in order, advance the slots by one step."""
        return [
            pair
            for node, max_lag in self.max_lags.items()
            for lag in range(max_lag, 0, -1)
            for pair in zip(self.planes[node, lag], self.planes[node, lag - 1], strict=True)
        ]


def _find_informative_sensors(model: CompiledMission, information: InformationStructure) -> set[int]:
    """Return the sensors that are hidden or read a hidden node, with their conditions."""
    known_nodes = information.known_nodes
    sensors = set()
    for node, sensor in information.sensors.items():
        if node not in known_nodes or any(parent not in known_nodes for parent, _ in model.lagged_parents[node]):
            sensors |= sensor.nodes
    return sensors
