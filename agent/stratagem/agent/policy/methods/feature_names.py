"""Names for the features of decision lists, so that a policy file does not depend on the rows of the step programs.

Only the features that a run reproduces exactly have a name. A rollout tracks its estimates of hidden states from step
to step, while a run takes them from its belief; and the window of an ongoing run lacks the earlier observations.

| name | meaning |
|---|---|
| `X == 'a'` | X has the state at the current step |
| `prev.X == 'a'` | it had the state at the previous step |
| `prev.X >= 3`, `prev.X + prev.Y >= 3` | the same for a threshold on one integer node, or on the sum of two |
| `last(X) == 'a'` | its latest observation was the state |
| `ever(X) == 'a'` | it has been observed in the state |
| `ever(action(A))` | the action has been started |
"""

from functools import lru_cache

from stratagem.agent.lookahead.policies.features import HistoryFeature
from stratagem.agent.lookahead.rollout.rollout_model import get_rollout_model
from stratagem.agent.lookahead.rollout.step_program import CompiledDynamics
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.nodes import PREVIOUS_PREFIX
from stratagem.agent.model.ongoing.node_keys import index_nodes_by_key

_CACHED_MISSION_COUNT = 32


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def index_features_by_name(model: CompiledMission) -> dict[str, int]:
    """Return the row of each named feature. The result is shared, and must not be modified."""
    namer = _FeatureNamer(model, get_rollout_model(model).dynamics)
    return namer.name_state_features() | namer.name_threshold_features() | namer.name_history_features()


class _FeatureNamer:
    """Names each kind of feature of one mission. The methods return the row by name."""

    def __init__(self, model: CompiledMission, dynamics: CompiledDynamics) -> None:
        self._model = model
        self._features = dynamics.features
        self._name_by_node = {node: key for key, node in index_nodes_by_key(model).items()}
        self._name_by_node |= {node: f"observed({name})" for name, node in model.observation_nodes.items()}
        self._name_by_node |= {node: name for name, node in model.chance_nodes.items()}
        for node, action in self._features.action_by_node.items():
            wrapper = "action" if node == action else "executed"
            self._name_by_node[node] = f"{wrapper}({model.actions.names[action]})"
        first_rows = {(node, 0): dynamics.programs.plane_offsets.item(node) for node in self._name_by_node}
        first_rows |= {key: row for key, row in dynamics.lagged_rows.items() if key[0] in self._name_by_node}
        # The node, its lag and the state that each bit plane holds.
        self._source_by_row = {
            first_row + state - 1: (node, lag, state)
            for (node, lag), first_row in first_rows.items()
            for state in range(1, len(model.nodes[node].states))
        }

    def name_state_features(self) -> dict[str, int]:
        """Name the features that are bit planes of nodes."""
        row_by_name = {}
        for row in self._source_by_row.keys() & self._features.rows.tolist():
            node, lag, state = self._source_by_row[row]
            row_by_name[f"{self._format_variable(node, lag)} == {self._format_state(node, state)}"] = row
        return row_by_name

    def name_threshold_features(self) -> dict[str, int]:
        """Name the comparisons of integer nodes."""
        row_by_name = {}
        for planes, feature in self._features.ordinal_feature_by_planes.items():
            if self._source_by_row.keys() >= set(planes):
                variables = {self._source_by_row[row][:2] for row in planes}
                total = " + ".join(sorted(self._format_variable(node, lag) for node, lag in variables))
                minimum = sum(int(self._model.nodes[node].states[0]) for node, _ in variables)
                for row, threshold in zip(feature.rows, feature.thresholds, strict=True):
                    row_by_name[f"{total} >= {minimum + threshold}"] = row
        return row_by_name

    def name_history_features(self) -> dict[str, int]:
        """Name the features of earlier observations and actions."""
        row_by_name = {}
        for feature in filter(self._is_reproducible, self._features.history_features):
            name = f"{'last' if feature.is_latest else 'ever'}({self._name_by_node[feature.node]})"
            if len(feature.states) == 1 and (feature.is_latest or feature.node not in self._features.action_by_node):
                name += f" == {self._format_state(feature.node, feature.states[0])}"
            row_by_name[name] = feature.row
        return row_by_name

    def _is_reproducible(self, feature: HistoryFeature) -> bool:
        """Return whether a run's history determines `feature`."""
        model = self._model
        is_action = feature.node in self._features.action_by_node
        if not is_action and model.nodes[feature.node].observability == "never":
            return False
        conditional_nodes = map(model.observation_nodes.get, model.observation_condition_nodes)
        reads_one_step = feature.is_latest and feature.node not in conditional_nodes
        return feature.node in self._name_by_node and (reads_one_step or not model.mission.is_ongoing)

    def _format_variable(self, node: int, lag: int) -> str:
        return PREVIOUS_PREFIX * lag + self._name_by_node[node]

    def _format_state(self, node: int, state: int) -> str:
        """Return the quoted name of a state, or its index if it has no name of its own, as in an auxiliary node."""
        names = self._model.nodes[node].states
        return f"'{names[state]}'" if names[state] and names.index(names[state]) == state else str(state)
