"""The columns that form a flat model's state and its observation.

The state is taken at the moment of a decision. The *early* nodes of a step are sampled before it: those with
`seen: before`, and their ancestors in the step. A transition therefore samples the other nodes of its step, and then
the early nodes of the next step.
"""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.relevance import find_ancestors
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.runtime.graph_search import find_reachable
from stratagem.agent.tabular.step_network import MISSED_GOAL_COLUMN, StepNetwork

type ObservationMode = Literal["none", "all", "sufficient"]
"""Which observations a flat model has: none; those of `seen`; or those, unless the agent always knows the state."""


class Layout(NamedTuple):
    """The meaning of a flat model's states and observations. Columns are relative to the step of a transition.

    Attributes:
        early_nodes: The nodes that are sampled before the decision of their step.
        state_columns: The columns of the state before the transition, in ascending order.
        observation_columns: The columns that the transition reveals.
        condition_columns: For each conditionally observed column, the Boolean column that is true when it is.
        is_fully_observed: Whether the observation is the next state.
        has_derived_state: Whether that assumes the reports of all earlier steps, since some state follows from them.
    """

    early_nodes: frozenset[int]
    state_columns: tuple[int, ...]
    observation_columns: tuple[int, ...]
    condition_columns: Mapping[int, int]
    is_fully_observed: bool = False
    has_derived_state: bool = False


def build_layout(network: StepNetwork, mode: ObservationMode, extra_early_nodes: Collection[int]) -> Layout:
    """Return the layout with the fewest state columns that the objective, legality and the observations allow.

    Args:
        network: The mission's network.
        mode: The observations to include.
        extra_early_nodes: Nodes to treat as early although they are not `seen: before`. No action may affect them.
    """
    model = network.model
    observed_nodes = {} if mode == "none" else _list_observed_nodes(model)
    before_nodes = [node for node in observed_nodes.values() if model.nodes[node].observability == "before"]
    early_nodes = frozenset(find_step_ancestors(network.model, [*before_nodes, *extra_early_nodes]))
    measured_nodes = list_measured_nodes(model)
    state_columns = _list_state_columns(network, early_nodes, measured_nodes, measured_nodes)
    if mode == "sufficient" and _is_always_known(network, state_columns):
        next_columns = tuple(network.shift_column(column, 1) for column in state_columns)
        is_derived = _has_derived_state(model, state_columns)
        return Layout(
            early_nodes, state_columns, next_columns, {}, is_fully_observed=True, has_derived_state=is_derived
        )

    def get_transition_column(node: int) -> int:
        return network.shift_column(node, 1) if node in before_nodes else node

    condition_columns = {
        observed_nodes[name]: node for name, node in model.observation_condition_nodes.items() if name in observed_nodes
    }
    after_nodes = set(observed_nodes.values()).difference(before_nodes)
    late_targets = {*measured_nodes, *after_nodes, *condition_columns.values()}
    return Layout(
        early_nodes=early_nodes,
        state_columns=_list_state_columns(network, early_nodes, late_targets, {*late_targets, *before_nodes}),
        observation_columns=tuple(map(get_transition_column, observed_nodes.values())),
        condition_columns=condition_columns,
    )


def _list_observed_nodes(model: CompiledMission) -> dict[str, int]:
    """Return, by name, the node that the agent observes for each event or effect that it ever observes."""
    return {
        name: model.observation_nodes[name]
        for name, node in model.chance_nodes.items()
        if model.nodes[node].observability != "never"
    }


def list_measured_nodes(model: CompiledMission) -> set[int]:
    """Return the nodes of the goals, of the rewards and of the executed choices."""
    objective = model.objective
    nodes = {goal.variable % model.node_count for goal in objective.goals}
    nodes.update(factor.node for factor in objective.rewards.factors)
    if model.legality:
        nodes.update(model.legality.executed_nodes.values())
    return nodes


def _list_state_columns(
    network: StepNetwork, early_nodes: Collection[int], late_targets: Collection[int], targets: Collection[int]
) -> tuple[int, ...]:
    """Return the columns from before a decision that are needed after it.

    Args:
        network: The mission's network.
        early_nodes: The early nodes.
        late_targets: The nodes that a transition reads at its own step.
        targets: Those, and the nodes that it reads at the next step.
    """
    columns = {node for node in late_targets if node in early_nodes}
    for child in find_ancestors(network.model, targets):
        for parent, lag in network.model.lagged_parents[child]:
            min_lag = 0 if parent in early_nodes else 1
            max_lag = lag - 1 if child in early_nodes else lag
            columns.update(network.shift_column(parent, -step_count) for step_count in range(min_lag, max_lag + 1))
    if network.model.objective.is_conjunctive:
        columns.add(MISSED_GOAL_COLUMN)
    return tuple(sorted(columns))


def list_given_nodes(model: CompiledMission) -> set[int]:
    """Return the actions, and the nodes that are observed at every step and without noise."""
    exact_nodes = {
        node
        for name, node in _list_observed_nodes(model).items()
        if node == model.chance_nodes[name] and name not in model.observation_condition_nodes
    }
    return exact_nodes.union(range(len(model.actions.specs)))


def _has_derived_state(model: CompiledMission, state_columns: Collection[int]) -> bool:
    """Return whether a decision depends on a column that the last report lacks. None depends on a latch."""
    nodes = list_given_nodes(model)
    if model.terminal_node is not None:
        nodes.add(model.terminal_node)
    return any(MISSED_GOAL_COLUMN < column < 0 and column + model.node_count not in nodes for column in state_columns)


def _is_always_known(network: StepNetwork, state_columns: Collection[int]) -> bool:
    """Return whether the actions and the observations determine `state_columns` at each decision but the first."""
    model = network.model
    given_nodes = list_given_nodes(model)
    before_nodes = {node for node in given_nodes if model.nodes[node].observability == "before"}
    hidden_nodes = find_hidden_nodes(network, given_nodes)

    def is_known(column: int) -> bool:
        if column == MISSED_GOAL_COLUMN:
            return hidden_nodes.isdisjoint(goal.variable % model.node_count for goal in model.objective.goals)
        return column in before_nodes if column >= 0 else column % model.node_count not in hidden_nodes

    return all(map(is_known, state_columns))


def find_hidden_nodes(network: StepNetwork, given_nodes: Collection[int]) -> set[int]:
    """Return the nodes that are not functions of `given_nodes` at the steps from 1 on."""
    model = network.model
    has_uncertain_start = network.outcome_counts[0] > 1
    is_stochastic = network.outcome_counts.max(axis=0) > 1
    children: list[list[int]] = [[] for _ in model.nodes]
    random_nodes = []
    for child, parents in enumerate(model.lagged_parents):
        if child in given_nodes:
            continue
        for parent, _ in parents:
            children[parent].append(child)
        if is_stochastic[child] or any(lag and has_uncertain_start[parent] for parent, lag in parents):
            random_nodes.append(child)
    return find_reachable(random_nodes, children.__getitem__)
