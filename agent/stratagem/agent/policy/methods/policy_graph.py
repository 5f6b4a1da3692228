"""A policy graph (a finite-state controller with one layer for each step), and its execution.

A node has a joint action, and an edge for each observation that can follow it. Layer 0 has one node without an action,
whose edges are the `seen: before` observations of step 1. The graph refers to everything by name, so it is also the
form in which a policy file stores it.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from stratagem.agent.errors import FieldPath
from stratagem.agent.inference.belief.history import History
from stratagem.agent.lookahead.mission_simulator import MissionSimulator
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.schema.size_limits import MAX_HORIZON
from stratagem.agent.policy.stored_arrays import make_corrupt_error
from stratagem.agent.runtime.arrays import UNKNOWN, Ints, States
from stratagem.agent.validation import ValidatedModel

MAX_NODE_COUNT = 50_000
MAX_OBSERVATION_ENTRY_COUNT = 2_000_000  # Edges × observed nodes.

_BYTES_PER_NODE = 600
_BYTES_PER_OBSERVATION_ENTRY = 40

type Edge = tuple[list[str | None], int]
"""The state of each observed node, or None where it is not observed, and the index of a node of the next layer."""


class GraphNode(ValidatedModel):
    """A node of a policy graph."""

    act: dict[str, str] = {}
    """The state of each action that starts."""
    value: float | None = None
    """The expected value of this and all later steps, discounted to this one."""
    stderr: Annotated[float, Field(ge=0)] = 0
    """The standard error of `value`."""
    next: list[Edge] = []
    """The edges. The first is that of the nominal plan."""


class GraphLayer(ValidatedModel):
    """The nodes of one step."""

    observed: list[str] = []
    """The events and effects that edges test: at this step or, if they are `seen: before`, at the next."""
    nodes: Annotated[list[GraphNode], Field(min_length=1, max_length=MAX_NODE_COUNT, fail_fast=True)]
    """The nodes."""


class PolicyGraphParameters(ValidatedModel):
    """A policy graph."""

    is_exact: bool = False
    """Whether the policy is optimal and its values are exact."""
    layers: Annotated[list[GraphLayer], Field(max_length=MAX_HORIZON + 1, fail_fast=True)]
    """One layer for each step from 0."""


class GraphPosition(NamedTuple):
    """The node of a run's current step.

    Attributes:
        node: The node.
        plan_matrix: [step, action] the executed actions, the node's action, and the nominal plan after it.
        is_provisional: Whether a `seen: before` observation that selects the node is still missing.
    """

    node: GraphNode
    plan_matrix: States
    is_provisional: bool


class _Layer(NamedTuple):
    """A `GraphLayer` in the indices of the compiled mission.

    Attributes:
        variables: [observation] the network variable.
        choices: [node] the choice of each action that starts, by action.
        edges: [node] the next node by the states [observation], with `UNKNOWN` for those that are not observed.
    """

    variables: Ints
    choices: list[dict[int, int]]
    edges: list[dict[tuple[int, ...], int]]


class PolicyGraph:
    """A policy graph that has been validated against its mission.

    Args:
        model: The mission.
        parameters: The graph.
        field_path: Its position in the file.

    Raises:
        InvalidInput: The graph does not fit the mission.
    """

    def __init__(self, model: CompiledMission, parameters: PolicyGraphParameters, field_path: FieldPath) -> None:
        layers = parameters.layers
        layers_path = (*field_path, "layers")
        if len(layers) != model.horizon + 1:
            raise make_corrupt_error(f"must have {model.horizon + 1} entries, got {len(layers)}", layers_path)
        self.parameters = parameters
        self._model = model
        next_node_counts = [*(len(layer.nodes) for layer in layers[1:]), 0]
        self._layers = [
            self._compile_layer(step, layer, next_node_counts[step], (*layers_path, step))
            for step, layer in enumerate(layers)
        ]
        self._initial_history = History.create_initial(model)
        self._is_observable = np.array([node.observability != "never" for node in model.nodes])
        self._is_early = np.array([node.observability == "before" for node in model.nodes])

    @property
    def byte_count(self) -> int:
        """The approximate memory use."""
        return sum(
            _BYTES_PER_NODE + _BYTES_PER_OBSERVATION_ENTRY * len(edges) * (len(layer.variables) + 1)
            for layer in self._layers
            for edges in layer.edges
        )

    def find_position(self, history: History) -> GraphPosition | None:
        """Follow `history` from the root. Return None if it has an action or evidence that the graph does not."""
        step = history.last_completed_step + 1
        if self._has_extra_evidence(history):
            return None
        observations = history.observations.ravel()
        plan_matrix = self._model.actions.make_idle_plan()
        node: int | None = 0
        for earlier_step, layer in enumerate(self._layers[:step]):
            assert node is not None
            self._write_action(plan_matrix, earlier_step, node)
            is_awaited = (layer.variables >= step * self._model.node_count) & (observations[layer.variables] == UNKNOWN)
            node = _follow_edge(layer.edges[node], observations[layer.variables].tolist(), is_awaited.tolist())
            if node is None:
                return None
        assert node is not None
        for later_step, later_node in self._iterate_nominal_path(step, node):
            self._write_action(plan_matrix, later_step, later_node)
        is_followed = history.executed_actions[: step + 1] == plan_matrix[: step + 1]
        is_followed[step] |= history.executed_actions[step] == 0
        if not is_followed.all():
            return None
        return GraphPosition(self.parameters.layers[step].nodes[node], plan_matrix, bool(is_awaited.any()))

    def sample_return(self, simulator: MissionSimulator, rng: np.random.Generator) -> float:
        """Simulate one episode. After an observation that the graph lacks, it follows the nominal plan."""
        model = self._model
        (state,) = simulator.sample_initial_states(1, rng)
        observations = np.full(state.node_states.shape, UNKNOWN)
        plan_matrix = model.actions.make_idle_plan()
        node = 0
        after_action: dict[str, str] = {}
        while not simulator.has_ended(state):
            step = state.step
            self._write_observations(observations[step - 1], after_action)
            self._write_observations(observations[step], simulator.get_early_observations(state))
            layer = self._layers[step - 1]
            edges = layer.edges[node]
            node = edges.get(tuple(observations.ravel()[layer.variables].tolist()), next(iter(edges.values())))
            self._write_action(plan_matrix, step, node)
            transition = simulator.sample_transition([state], plan_matrix[None, step].astype(np.int64), rng)
            (state,) = transition.states
            after_action = transition.observations[0].after_action
        return simulator.compute_return(state)

    def _write_observations(self, states: Ints, observed: dict[str, str]) -> None:
        """Write `observed` to the `states` [node] of one step."""
        for name, state_name in observed.items():
            node, state = self._model.parse_observation(name, state_name, ())
            states[node] = state

    def _write_action(self, plan_matrix: States, step: int, node: int) -> None:
        for action, choice in self._layers[step].choices[node].items():
            plan_matrix[step, action] = choice

    def _iterate_nominal_path(self, first_step: int, node: int) -> Iterator[tuple[int, int]]:
        """Yield each step from `first_step` on with its node, following the first edges from `node`."""
        for step in range(first_step, len(self._layers)):
            yield step, node
            node = next(iter(self._layers[step].edges[node].values()), 0)

    def _has_extra_evidence(self, history: History) -> bool:
        """Return whether `history` has soft evidence, an intervention, or a report that `seen` does not provide."""
        step = history.last_completed_step + 1
        is_reported = history.observations != self._initial_history.observations
        is_reported[1:step] &= ~self._is_observable
        is_reported[step] &= ~self._is_early
        return bool(history.likelihoods or history.intervened_variables or is_reported.any())

    def _compile_layer(self, step: int, layer: GraphLayer, next_node_count: int, field_path: FieldPath) -> _Layer:
        model = self._model
        nodes = []
        variables = []
        for name in layer.observed:
            node = model.observation_nodes.get(name)
            observed_step = step + (node is not None and model.nodes[node].observability == "before")
            if node is None or not 1 <= observed_step <= model.horizon:
                raise make_corrupt_error(f"{name!r:.100} is not observed at this step", (*field_path, "observed"))
            nodes.append(node)
            variables.append(model.get_variable(observed_step, node))
        paths = [(*field_path, "nodes", index) for index in range(len(layer.nodes))]
        return _Layer(
            variables=np.array(variables, np.int64),
            choices=[
                dict(parse_start(model, name, state, (*path, "act", name)) for name, state in node.act.items())
                for node, path in zip(layer.nodes, paths, strict=True)
            ],
            edges=[
                self._compile_edges(node.next, nodes, next_node_count, (*path, "next"))
                for node, path in zip(layer.nodes, paths, strict=True)
            ],
        )

    def _compile_edges(
        self, edges: Sequence[Edge], nodes: Sequence[int], next_node_count: int, field_path: FieldPath
    ) -> dict[tuple[int, ...], int]:
        if next_node_count and not edges:
            raise make_corrupt_error("must have an edge before the last step", field_path)
        next_node_by_states = {}
        for names, next_node in edges:
            if len(names) != len(nodes) or not 0 <= next_node < next_node_count:
                message = f"each edge must have {len(nodes)} states and a node below {next_node_count}"
                raise make_corrupt_error(f"{message}, got {len(names)} and {next_node}", field_path)
            states = (
                UNKNOWN if name is None else self._model.nodes[node].parse_state(name, field_path)
                for node, name in zip(nodes, names, strict=True)
            )
            next_node_by_states[tuple(states)] = next_node
        return next_node_by_states


def parse_start(model: CompiledMission, action_name: str, state: str, field_path: FieldPath) -> tuple[int, int]:
    """Return the index of an action in a policy file, and the choice that starts it in `state`.

    Raises:
        InvalidInput: There is no such action, or `state` does not start it.
    """
    action = model.actions.index_by_name.get(action_name)
    if action is None:
        raise make_corrupt_error(f"the mission has no action {action_name!r:.100}", field_path)
    spec = model.actions.specs[action]
    choice = spec.parse_choice(state, field_path)
    if not spec.is_start(choice):
        raise make_corrupt_error(f"must start the action, got {state!r:.100}", field_path)
    return action, choice


def _follow_edge(edges: dict[tuple[int, ...], int], states: Sequence[int], is_awaited: Sequence[bool]) -> int | None:
    """Return the target of the first edge that has `states` wherever they are not awaited."""
    if not any(is_awaited):
        return edges.get(tuple(states))
    known_positions = [position for position, awaited in enumerate(is_awaited) if not awaited]
    matches = (
        node
        for edge_states, node in edges.items()
        if all(edge_states[position] == states[position] for position in known_positions)
    )
    return next(matches, None)
