"""The Boolean features that a policy's guards may read. Each is a row that depends only on observations and actions.

If no persistent state is hidden, the previous step's state is a sufficient statistic, and the features are its bit
planes. Otherwise there are two more kinds:

- *History features* tell whether a node was in some states when it was last observed, or ever.
- *State estimates* track the most likely state of each hidden node, given the estimates of its parents.

An integer node has *threshold features*, which tell whether its state is at least some value. So has each integer node
of the current step that is a function of what is known before acting, and the sum of an integer node and the
one other that flows into it, such as an inventory position.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stratagem.agent.inference.sampling.simd import ONES_ROW, ZEROS_ROW
from stratagem.agent.lookahead.rollout.diagram_compiler import TRUE_LITERAL, DiagramCompiler
from stratagem.agent.lookahead.rollout.multiplexers import Select, compile_copy
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.runtime.arrays import Bools, to_int_array

_INTERNAL_NODE_KINDS = ("action", "auxiliary")
_MAX_THRESHOLD_COUNT = 64  # Of one integer node. More are subsampled evenly.
_MAX_ENUMERATED_STATE_COUNT = 8  # An integer node with more states has no features for single states.


class OrdinalFeature(NamedTuple):
    """The features of an integer node. Each of `rows` is set where its state index is at least that of `thresholds`."""

    rows: range
    thresholds: list[int]


class HistoryFeature(NamedTuple):
    """The feature in `row`: whether `node` was in `states` when last observed (`is_latest`), or else at any step."""

    row: int
    node: int
    states: Sequence[int]
    is_latest: bool


class PolicyFeatures:
    """Chooses the features of a mission, and adds the instructions that update them to `compiler`.

    Args:
        model: The compiled mission.
        compiler: The compiler of the step programs, after it has compiled all nodes.
        action_descendants: The nodes that depend on an action within their step.

    Attributes:
        rows: [feature] the row of each feature.
        has_hidden_state: Whether a node that affects the next step cannot be deduced from the observations.
        action_by_node: The action of each command node and each executed node.
        ordinal_features: The threshold features, by node.
        ordinal_feature_by_planes: The same, by the bit planes of the one or two nodes whose sum they compare.
        derived_nodes: The nodes of the current step that features read although they are not observed before acting.
        history_features: The features that must be initialized from a run's history.
        state_estimate_rows: For each such hidden node, the bit planes of its estimate at the previous step.
        sensing_actions_by_row: For some features, the ground actions that make them informative.
    """

    def __init__(self, model: CompiledMission, compiler: DiagramCompiler, action_descendants: set[int]) -> None:
        self._model = model
        self._compiler = compiler
        self._action_nodes = range(len(model.actions.specs))
        self._node_by_row: dict[int, int] = {}  # The node that each feature describes.
        self._executed_nodes = model.legality.executed_nodes if model.legality else {}
        self.action_by_node = {action: action for action in self._action_nodes}
        self.action_by_node |= {node: action for action, node in self._executed_nodes.items()}
        self.ordinal_feature_by_planes: dict[tuple[int, ...], OrdinalFeature] = {}
        self.history_features: list[HistoryFeature] = []
        self.sensing_actions_by_row: dict[int, list[int]] = {}
        self._observation_nodes = {
            name: node for name, node in model.observation_nodes.items() if model.nodes[node].observability != "never"
        }
        conditions = model.observation_condition_nodes
        always_observed = {node for name, node in self._observation_nodes.items() if name not in conditions}
        self._deducible_nodes = self._find_deducible_nodes(always_observed)
        hidden_state_nodes = sorted(set(model.interface_nodes) - self._deducible_nodes)
        self.has_hidden_state = bool(hidden_state_nodes)

        informative_nodes = self._find_informative_nodes(always_observed)
        self._add_state_features(always_observed, informative_nodes)
        self._add_history_features(informative_nodes)
        self.derived_nodes = self._find_derived_nodes(always_observed, action_descendants)
        for node in sorted(self.derived_nodes):
            self._add_state_planes(node, compiler.get_planes(node))
        self._add_sum_features()

        estimated_nodes = sorted(find_step_ancestors(model, hidden_state_nodes) - self._deducible_nodes)
        self._current_estimate_rows = {node: self._allocate_planes(node) for node in estimated_nodes}
        self.state_estimate_rows = {node: self._allocate_planes(node) for node in hidden_state_nodes}
        self._condition_by_node = {model.chance_nodes[name]: condition for name, condition in conditions.items()}
        self._observation_by_node = {model.chance_nodes[name]: node for name, node in self._observation_nodes.items()}
        for node, rows in self.state_estimate_rows.items():
            compiler.append_to_epilogue(compile_copy(rows, self._current_estimate_rows[node]))
            self._add_state_planes(node, rows, self._condition_by_node.get(node))
        self.ordinal_features = list(self.ordinal_feature_by_planes.values())
        self.rows = to_int_array(self._node_by_row)
        self._feature_nodes = to_int_array(self._node_by_row.values())

    def compile_state_estimate(self, diagram: int, node: int) -> tuple[Select, ...]:
        """Return the instructions that estimate a hidden `node` by `diagram`. An observation of it is taken as true."""
        if node not in self._current_estimate_rows:
            return ()
        compiler = self._compiler

        def get_planes(source: int, lag: int) -> range:
            estimate_rows = self.state_estimate_rows if lag else self._current_estimate_rows
            return estimate_rows.get(source) or compiler.get_planes(source, lag)

        selects = compiler.compile_mode(diagram, node, get_planes)
        if node not in self._observation_by_node:
            return selects
        condition_row = ONES_ROW
        if node in self._condition_by_node:
            condition_row = compiler.get_planes(self._condition_by_node[node]).start
        observed_rows = compiler.get_planes(self._observation_by_node[node])
        row_pairs = zip(self._current_estimate_rows[node], observed_rows, strict=True)
        return *selects, *(Select(estimate, condition_row, observed, estimate) for estimate, observed in row_pairs)

    def find_related_features(self, action: int) -> Bools:
        """Return which features describe the action's effects, their other parents, or hidden ones' children."""
        nodes = self._model.nodes
        parents = self._compiler.parents
        children = self._compiler.children
        pending = [self._executed_nodes.get(action, action)]
        effects = set(pending)
        while pending:
            new_effects = children[pending.pop()] - effects
            effects |= new_effects
            pending += [node for node in new_effects if nodes[node].kind in _INTERNAL_NODE_KINDS]
        related = effects | {parent for node in effects for parent, _ in parents[node]}
        hidden = {node for node in related - self._deducible_nodes if nodes[node].kind not in _INTERNAL_NODE_KINDS}
        is_related = np.zeros(len(nodes), np.bool_)
        is_related[list(related.union(*(children[node] for node in hidden)))] = True
        return is_related[self._feature_nodes]

    def _find_deducible_nodes(self, observed_nodes: set[int]) -> set[int]:
        """Return `observed_nodes`, the actions, and the nodes that are deterministic functions of their history."""
        network = self._model.network
        compiler = self._compiler
        given_nodes = observed_nodes.union(self._action_nodes)
        initial_diagrams = network.variable_diagrams[: self._model.node_count]
        initial_entry_counts = network.entry_counts[network.diagram_offsets[initial_diagrams]]
        initially_known = set(np.flatnonzero(initial_entry_counts == 1).tolist())
        deducible = given_nodes | (initially_known - compiler.random_nodes)
        while True:
            undetermined = {
                node
                for node in deducible - given_nodes
                if any(parent not in deducible for parent, _ in compiler.parents[node])
            }
            if not undetermined:
                return deducible
            deducible -= undetermined

    def _find_derived_nodes(self, observed_nodes: set[int], action_descendants: set[int]) -> set[int]:
        """Return the integer events and effects that are functions of what is known before the step's actions."""
        nodes = self._model.nodes
        known_nodes = {node for node in observed_nodes if nodes[node].observability == "before"}
        derived_nodes = set()
        for node, parents in enumerate(self._compiler.parents):  # In topological order.
            if node in known_nodes or node in action_descendants or node in self._compiler.random_nodes:
                continue
            if all(parent in (self._deducible_nodes if lag else known_nodes) for parent, lag in parents):
                known_nodes.add(node)
                # A function of one parent adds little to that parent's features.
                if nodes[node].is_integer and nodes[node].kind != "auxiliary" and len(parents) > 1:
                    derived_nodes.add(node)
        return derived_nodes

    def _find_informative_nodes(self, observed_nodes: set[int]) -> list[int]:
        """Return those of `observed_nodes` that are evidence on hidden state or, without any, on an action's effect."""
        compiler = self._compiler
        if self.has_hidden_state:
            return [
                node
                for node in sorted(observed_nodes)
                if any(parent not in self._deducible_nodes for parent, _ in compiler.parents[node])
            ]
        uncertain_outcomes = (observed_nodes & compiler.parameterized_nodes).difference(self._model.interface_nodes)
        return [node for node in sorted(uncertain_outcomes) if self._find_ancestor_actions(node)]

    def _add_state_features(self, observed_nodes: set[int], informative_nodes: list[int]) -> None:
        """Add the early observations of the current step, and the known nodes of the previous one."""
        compiler = self._compiler
        for node in sorted(observed_nodes):
            if self._model.nodes[node].observability == "before":
                self._add_state_planes(node, compiler.get_planes(node))
        known_state_nodes = self._deducible_nodes.intersection(self._model.interface_nodes)
        for node in sorted(known_state_nodes.union(observed_nodes if self.has_hidden_state else informative_nodes)):
            self._add_state_planes(node, compiler.get_planes(node, 1))
            # State 0 has no plane, and is not the negation of one or of a threshold.
            if compiler.state_counts[node] > 2 and not self._model.nodes[node].is_integer:
                self._add_features(node, [self._compile_history_feature(node, [0], TRUE_LITERAL)])

    def _add_history_features(self, informative_nodes: list[int]) -> None:
        """Add the latest conditional observations, the states ever observed, and the actions ever taken."""
        compiler = self._compiler
        for name, condition in self._model.observation_condition_nodes.items():
            node = self._observation_nodes[name]
            is_observed = compiler.compile_predicate(condition, [1])
            states = range(compiler.state_counts[node])
            rows = [self._compile_history_feature(node, [state], is_observed) for state in states]
            self._add_features(node, rows[:1], condition)
            self._add_state_planes(node, rows[1:], condition)
        for node in informative_nodes:
            states = range(compiler.state_counts[node] if self._has_single_state_features(node) else 0)
            self._add_features(node, [self._compile_history_feature(node, [state], None) for state in states], node)
            self._add_state_planes(node, compiler.get_planes(node, 1), node)
        if self.has_hidden_state:
            for action in self._action_nodes:
                node = self._executed_nodes.get(action, action)
                if choices := range(1, compiler.state_counts[action]):
                    self._add_features(node, [self._compile_history_feature(node, choices, None)])

    def _add_sum_features(self) -> None:
        """Add the previous sum of each known integer node and its one other integer parent in that step, if any."""
        model = self._model
        compiler = self._compiler
        declared_nodes = set(model.chance_nodes.values())
        integer_nodes = {node for node in declared_nodes & self._deducible_nodes if model.nodes[node].is_integer}
        for node in sorted(integer_nodes.intersection(model.interface_nodes)):
            ancestors = find_step_ancestors(
                model, [node], boundary=(declared_nodes - {node}) | set(self.action_by_node)
            )
            family = (ancestors - declared_nodes) | {node}
            summands = {parent for member in family for parent, lag in compiler.parents[member] if lag == 1}
            other_nodes = summands & integer_nodes - {node}
            if node not in summands or len(other_nodes) != 1:
                continue
            fewer, more = sorted((compiler.get_planes(summand, 1) for summand in (node, *other_nodes)), key=len)
            if len(fewer) <= _MAX_THRESHOLD_COUNT:
                thresholds = _choose_thresholds(len(fewer) + len(more))
                rows = compiler.compile_sum_thresholds(more, fewer, thresholds)
                self.ordinal_feature_by_planes[*more, *fewer] = OrdinalFeature(rows, thresholds)
                self._add_features(node, rows)

    def _has_single_state_features(self, node: int) -> bool:
        is_small = self._compiler.state_counts[node] <= _MAX_ENUMERATED_STATE_COUNT
        return is_small or not self._model.nodes[node].is_integer

    def _add_state_planes(self, node: int, planes: Sequence[int], source_node: int | None = None) -> None:
        """Register the features of a state of `node` that `planes` hold, as `_add_features` does."""
        if self._has_single_state_features(node):
            self._add_features(node, planes, source_node)
        if self._model.nodes[node].is_integer and planes:
            key = tuple(planes)
            if key not in self.ordinal_feature_by_planes:
                thresholds = _choose_thresholds(len(planes))
                rows = self._compiler.compile_thresholds(planes, thresholds)
                self.ordinal_feature_by_planes[key] = OrdinalFeature(rows, thresholds)
            self._add_features(node, self.ordinal_feature_by_planes[key].rows, source_node)

    def _add_features(self, node: int, rows: Iterable[int], source_node: int | None = None) -> None:
        """Register `rows` as features of `node`. The actions that affect `source_node` are their sensing actions."""
        self._node_by_row |= dict.fromkeys(rows, node)
        if source_node is not None:
            self.sensing_actions_by_row |= dict.fromkeys(rows, self._find_ancestor_actions(source_node))

    def _allocate_planes(self, node: int) -> range:
        return self._compiler.allocate_rows(self._compiler.state_counts[node] - 1)

    def _find_ancestor_actions(self, node: int) -> list[int]:
        """Return the ground actions that affect `node` within one step."""
        offsets = self._model.actions.resources.demands.choice_offsets
        ancestors = find_step_ancestors(self._model, [node], boundary=self.action_by_node)
        actions = sorted({self.action_by_node[ancestor] for ancestor in ancestors if ancestor in self.action_by_node})
        return [
            ground_action for action in actions for ground_action in range(offsets[action] + 1, offsets[action + 1])
        ]

    def _compile_history_feature(self, node: int, states: Sequence[int], update_literal: int | None) -> int:
        """Return a new row: whether `node` was in `states` when `update_literal` last held or, without one, ever."""
        compiler = self._compiler
        row = compiler.allocate_rows().start
        value_literal = compiler.compile_predicate(node, states)
        self.history_features.append(HistoryFeature(row, node, states, is_latest=update_literal is not None))
        if update_literal is None:
            update_literal = value_literal
            value_literal = TRUE_LITERAL
        value_row, is_value_negated = divmod(value_literal, 2)
        if is_value_negated:
            negated_row = compiler.allocate_rows().start
            compiler.append_to_epilogue([Select(negated_row, value_row, ZEROS_ROW, ONES_ROW)])
            value_row = negated_row
        condition_row, is_condition_negated = divmod(update_literal, 2)
        if is_condition_negated:
            compiler.append_to_epilogue([Select(row, condition_row, if_set=row, if_clear=value_row)])
        else:
            compiler.append_to_epilogue([Select(row, condition_row, if_set=value_row, if_clear=row)])
        return row


def _choose_thresholds(max_state: int) -> list[int]:
    """Return evenly spaced states from 1 to `max_state`."""
    thresholds: list[int] = np.linspace(1, max_state, min(max_state, _MAX_THRESHOLD_COUNT)).round().astype(int).tolist()
    return thresholds
