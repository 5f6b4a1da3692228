"""One component as a compiled mission of its own, which the tabular engine can flatten and filter.

A component's *local* node indices are positions in `Component.nodes`.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.decomposition.partition import Component
from stratagem.agent.model.action_set import ActionSet
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.legality import Legality
from stratagem.agent.model.objective import Objective
from stratagem.agent.model.packed_network import PackedNetwork
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, compute_offsets, concatenate_ranges


class Restriction:
    """The restriction of a mission without priors and without `terminal` to one of its components.

    Args:
        model: The mission.
        component: The component.
        goals_by_node: The indices of the mission's goals on each node.
    """

    def __init__(self, model: CompiledMission, component: Component, goals_by_node: Mapping[int, list[int]]) -> None:
        self._model = model
        self._component = component
        self._local_nodes = {node: local_node for local_node, node in enumerate(component.nodes)}
        self._network = _restrict_network(model, np.array(component.nodes))
        goal_indices = [index for node in sorted(component.own_nodes) for index in goals_by_node.get(node, ())]
        self._objective = self._restrict_objective(goal_indices)
        self._observation_nodes = self._map_nodes(model.observation_nodes)
        self._condition_nodes = self._map_nodes(model.observation_condition_nodes)

    def compute_key(self) -> Hashable:
        """Return a value that is equal for components with the same network, sensors and rewards."""
        objective = self._objective
        sensors = ((node, self._condition_nodes.get(name)) for name, node in self._observation_nodes.items())
        goals = zip(objective.goals, objective.undiscounted_weights, strict=True)
        executed_nodes = self._model.legality.executed_nodes if self._model.legality else {}
        return (
            tuple(array.tobytes() for array in self._network),
            tuple(self._model.nodes[node].observability for node in self._component.nodes),
            tuple(self._local_nodes.get(executed_nodes.get(node, UNKNOWN)) for node in self._component.nodes),
            frozenset(sensors),
            tuple((goal.variable, goal.states, weight) for goal, weight in goals),
            tuple((factor.node, factor.values.tobytes(), tuple(factor.steps)) for factor in objective.rewards.factors),
        )

    def build_model(self) -> CompiledMission:
        """Return the component's mission. It has the whole of each resource, and no constant rewards."""
        model = self._model
        component = self._component
        specs = [model.actions.specs[action] for action in component.nodes[: component.action_count]]
        actions = {spec.node.name: model.mission.actions[spec.node.name] for spec in specs}
        mission = model.mission.model_copy(update={"actions": actions})
        chance_nodes = self._map_nodes(model.chance_nodes)
        return replace(
            model,
            mission=mission,
            canonical_json="",
            digest="",
            nodes=tuple(model.nodes[node] for node in component.nodes),
            chance_nodes={name: node for name, node in chance_nodes.items() if name in self._observation_nodes},
            observation_nodes=self._observation_nodes,
            observation_condition_nodes=self._condition_nodes,
            precondition_nodes=self._map_action_nodes(model.precondition_nodes),
            legality=self._restrict_legality(model.legality) if model.legality else None,
            rule_lists=[],
            node_index_map={},
            network=self._network,
            actions=ActionSet(mission, {spec.node.name: spec.node for spec in specs}),
            objective=self._objective,
        )

    def _map_nodes[Key](self, nodes: Mapping[Key, int]) -> dict[Key, int]:
        """Return the entries of `nodes` that the component has, with local indices."""
        return {key: self._local_nodes[node] for key, node in nodes.items() if node in self._local_nodes}

    def _map_action_nodes(self, nodes: Mapping[int, int]) -> dict[int, int]:
        """Return the entries of `nodes`, by action index, that the component has, with local keys and values."""
        mapped_nodes = self._map_nodes(nodes).items()
        return {self._local_nodes[action]: node for action, node in mapped_nodes if action in self._local_nodes}

    def _restrict_objective(self, goal_indices: Sequence[int]) -> Objective:
        node_count = len(self._local_nodes)
        objective = self._model.objective.select_goals(goal_indices)
        goals = tuple(
            goal._replace(variable=goal.step * node_count + self._local_nodes[goal.variable % self._model.node_count])
            for goal in objective.goals
        )
        factors = tuple(
            factor._replace(node=self._local_nodes[factor.node], compute_exact_value=None)
            for factor in objective.rewards.factors
            if factor.node in self._component.own_nodes
        )
        constants = np.zeros_like(objective.rewards.constants)
        rewards = replace(
            objective.rewards, factors=factors, cost_factors=(), constants=constants, node_count=node_count
        )
        return replace(objective, goals=goals, rewards=rewards)

    def _restrict_legality(self, legality: Legality) -> Legality | None:
        """Return the executed nodes and their groups. The network itself has the conditions and the fallbacks."""
        groups = tuple(
            group._replace(actions=actions, conditions=(), fallbacks=(), input_offsets={})
            for group in legality.groups
            if (actions := tuple(self._local_nodes[action] for action in group.actions if action in self._local_nodes))
        )
        return Legality(self._map_action_nodes(legality.executed_nodes), {}, groups) if groups else None


def restrict_history(
    history: History, nodes: Ints, action_count: int, step: int, early_nodes: Collection[int]
) -> History:
    """Return the history of one component at the decision of `step`, without checkpoints, pins and bans.

    Args:
        history: The mission's history.
        nodes: [local node] the component's nodes.
        action_count: The number of its actions.
        step: A step up to the current one.
        early_nodes: The local nodes whose evidence at `step` precedes the decision.
    """
    node_count = history.observations.shape[1]
    is_known = np.zeros((len(history.observations), len(nodes)), np.bool_)
    is_known[:step] = True
    is_known[step, list(early_nodes)] = True
    variables = np.arange(len(is_known))[:, None] * node_count + nodes
    local_variables = dict(zip(variables[is_known].tolist(), np.flatnonzero(is_known).tolist(), strict=True))
    executed_actions = history.executed_actions[:, nodes[:action_count]]
    executed_actions[step:] = 0
    return History(
        last_completed_step=step - 1,
        executed_actions=executed_actions,
        observations=np.where(is_known, history.observations[:, nodes], np.int16(UNKNOWN)),
        intervened_variables=frozenset(
            map(local_variables.__getitem__, history.intervened_variables & {*local_variables})
        ),
        likelihoods={
            local_variables[variable]: weights
            for variable, weights in history.likelihoods.items()
            if variable in local_variables
        },
    )


def _restrict_network(model: CompiledMission, nodes: Ints) -> PackedNetwork:
    """Return the network of `nodes`, which are in ascending order and include their ancestors."""
    network = model.network
    state_counts = network.state_counts[nodes]
    # Each new diagram is an old one at one node, since its parent distances change. The constant diagrams stay first.
    old_diagrams = network.variable_diagrams.reshape(-1, model.node_count)[:, nodes]
    constant_count = int(state_counts.max())
    keys = np.where(old_diagrams < constant_count, 0, nodes) * len(network.diagram_offsets) + old_diagrams
    distinct_keys, variable_diagrams = np.unique(np.append(np.arange(constant_count), keys), return_inverse=True)
    diagram_owners, diagrams = np.divmod(distinct_keys, len(network.diagram_offsets))

    diagram_sizes = np.diff(network.diagram_offsets)[diagrams]
    diagram_nodes = concatenate_ranges(network.diagram_offsets[diagrams], diagram_sizes)
    children = diagram_owners.repeat(diagram_sizes)
    is_leaf = network.parent_distances[diagram_nodes] == 0
    parent_steps, parents = model.split_variable(children - network.parent_distances[diagram_nodes])
    distances = nodes.searchsorted(children) - nodes.searchsorted(parents) - parent_steps * len(nodes)

    entry_counts = network.entry_counts[diagram_nodes]
    branch_counts = np.where(is_leaf, 0, network.state_counts[parents])
    entries = concatenate_ranges(network.data_offsets[diagram_nodes], entry_counts)
    branches = concatenate_ranges(network.data_offsets[diagram_nodes], branch_counts)
    return network._replace(
        state_counts=state_counts,
        variable_diagrams=variable_diagrams[constant_count:],
        diagram_offsets=compute_offsets(diagram_sizes),
        parent_distances=distances,
        data_offsets=np.where(is_leaf, compute_offsets(entry_counts)[:-1], compute_offsets(branch_counts)[:-1]),
        entry_counts=entry_counts,
        branches=network.branches[branches],
        entry_states=network.entry_states[entries],
        probabilities=network.probabilities[entries],
        parameter_columns=network.parameter_columns[entries],
        column_strides=network.column_strides[entries],
    )
