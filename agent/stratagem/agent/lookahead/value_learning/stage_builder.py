"""Lists the slots that each stage of a circuit samples and filters."""

from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from stratagem.agent.inference.sampling.simd import ONES_ROW, ZEROS_ROW
from stratagem.agent.lookahead.value_learning.information import InformationStructure
from stratagem.agent.lookahead.value_learning.instructions import Slot
from stratagem.agent.lookahead.value_learning.layout import RowLayout
from stratagem.agent.lookahead.value_learning.tables import EdgeColumn, NodeColumn, Stage
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.step_structure import find_step_ancestors
from stratagem.agent.runtime.arrays import UNKNOWN, Rows


class StageBuilder:
    """Lists the slots of both stages.

    Attributes:
        late_predicted_nodes: The nodes after the action that the policy or a reward reads, with their ancestors.
        edges: [edge, `EdgeColumn`] the edges of the stages that have been built.
        message_row_count: The number of rows that their messages need.
    """

    def __init__(self, model: CompiledMission, information: InformationStructure, layout: RowLayout) -> None:
        self._model = model
        self._information = information
        self._layout = layout
        self._index_by_node = {node: index for index, node in enumerate(layout.nodes)}
        self._late_nodes = set(layout.nodes).difference(layout.actions, information.early_nodes)
        self.late_predicted_nodes = self._late_nodes & find_step_ancestors(
            model, [*layout.max_lags, *layout.reward_nodes]
        )
        self._hidden_parents = {
            node: sorted(slot for slot in model.lagged_parents[node] if slot[0] not in information.known_nodes)
            for node in layout.nodes
        }
        self._exactly_predicted_nodes = self._find_exactly_predicted_nodes()
        self.edges: list[tuple[int, int, int]] = []
        self.message_row_count = 0

    def build_stage(self, *, is_early: bool) -> Stage:
        """Return the stage before or after the action."""
        nodes = self._get_stage_nodes(is_early)
        filtered = self._list_filtered_slots(nodes, is_early)
        kept_nodes = nodes if is_early or filtered else nodes.intersection(self._layout.max_lags)
        return Stage(
            sampled=self._tabulate_nodes(nodes),
            known=self._tabulate_nodes(kept_nodes & self._information.known_nodes),
            derived=self._tabulate_nodes(()),
            filtered=np.array(filtered, np.int64).reshape(-1, len(NodeColumn)),
            edges=np.array(self.edges, np.int64).reshape(-1, len(EdgeColumn)),
        )

    def adapt_to_uncertain_start(self, stage: Stage, *, is_early: bool) -> Stage:
        """Return `stage` for episodes that start with an uncertain state of a known node.

        The functions of that state are then uncertain too, so only the observed nodes may copy their true state to the
        belief, and no true state may be sampled from the belief's prediction.
        """
        known_nodes = self._get_stage_nodes(is_early) & self._information.known_nodes
        sampled = stage.sampled.copy()
        sampled[:, NodeColumn.IS_PREDICTED_EXACTLY] = False
        return stage._replace(
            sampled=sampled,
            known=self._tabulate_nodes(known_nodes & self._information.observed_nodes),
            derived=self._tabulate_nodes(known_nodes - self._information.observed_nodes),
        )

    @property
    def has_correlated_state(self) -> bool:
        """Whether hidden nodes that later steps read affect each other, so that their marginals are biased."""
        hidden_state = set(self._layout.max_lags) - self._information.known_nodes
        sources = {node: {node} for node in hidden_state}
        for node in self._layout.nodes:
            parent_sources = (sources.get(parent, set()) for parent, _ in self._hidden_parents[node])
            node_sources = sources.get(node, set()).union(*parent_sources)
            if len(node_sources) > 1 and node in hidden_state:
                return True
            sources[node] = node_sources
        return False

    def _get_stage_nodes(self, is_early: bool) -> set[int]:
        """Return the nodes that the stage before or after the action computes."""
        if is_early:
            return set(self._layout.nodes).difference(self._layout.actions, self._late_nodes)
        return self._late_nodes

    def _find_exactly_predicted_nodes(self) -> set[int]:
        """Return the predicted nodes without a parameter whose parents are certain once the action is chosen."""
        information = self._information
        exact_nodes: set[int] = set()
        certain_nodes = information.known_nodes - self._late_nodes
        for node in sorted(self.late_predicted_nodes - information.parameterized_nodes):
            parents = self._model.lagged_parents[node]
            if all(parent in (information.known_nodes if lag else certain_nodes) for parent, lag in parents):
                exact_nodes.add(node)
                if node not in information.random_nodes:
                    certain_nodes.add(node)
        return exact_nodes

    def _tabulate_nodes(self, nodes: Iterable[int]) -> Rows:
        """Return the table of the current step's slots of `nodes`, without the columns of the belief update."""
        table = [self._describe_slot((node, 0), is_computed=True) for node in sorted(nodes)]
        return np.array(table, np.uint32).reshape(-1, NodeColumn.OBSERVED_ROW)

    def _describe_slot(self, slot: Slot, *, is_computed: bool) -> list[int]:
        """Return the columns of `slot` that precede `NodeColumn.OBSERVED_ROW`."""
        node, _ = slot
        planes = self._layout.planes[slot]
        return [
            self._index_by_node[node] if is_computed else UNKNOWN,
            planes.start,
            planes.stop,
            node in self._information.random_nodes,
            node in self._information.known_nodes,
            node in self._exactly_predicted_nodes,
        ]

    def _list_filtered_slots(self, nodes: set[int], is_early: bool) -> list[list[int]]:
        """Return the rows of `Stage.filtered` for the stage that computes `nodes`, and add their edges."""
        known_nodes = self._information.known_nodes
        hidden_state = set(self._layout.max_lags) - known_nodes
        if not (hidden_state or (is_early and nodes - known_nodes)):
            return []
        observed_rows = {
            node: ONES_ROW if sensor.condition is None else self._layout.planes[sensor.condition, 0][1]
            for node, sensor in self._information.sensors.items()
            if sensor.is_early == is_early and node in self._index_by_node
            if node not in known_nodes or (node in nodes and self._hidden_parents[node])
        }
        senders, updated_slots = self._trace_messages(nodes, observed_rows)
        needed_nodes = nodes if is_early else hidden_state
        filtered_nodes = find_step_ancestors(self._model, needed_nodes | set(observed_rows), known_nodes - senders)
        filtered_nodes -= known_nodes - senders

        table = []
        for node, lag in sorted(slot for slot in updated_slots if slot[1] or slot[0] not in nodes):
            observed_row = ZEROS_ROW if lag else observed_rows.get(node, ZEROS_ROW)
            table.append([*self._describe_slot((node, lag), is_computed=False), observed_row, 0, 0, False])
        for node in sorted(filtered_nodes & nodes):
            first_edge = len(self.edges)
            for parent in filter(updated_slots.__contains__, self._hidden_parents[node]):
                planes = self._layout.planes[parent]
                self.edges.append((planes.start, planes.stop, self.message_row_count))
                self.message_row_count += len(planes) * (node in senders)
                updated_slots.add((node, 0))
            update_columns = [observed_rows.get(node, ZEROS_ROW), first_edge, len(self.edges), node in senders]
            table.append([*self._describe_slot((node, 0), is_computed=True), *update_columns])
        return table

    def _trace_messages(self, nodes: set[int], observed_nodes: Collection[int]) -> tuple[set[int], set[Slot]]:
        """Return those of `nodes` that pass evidence to their hidden parents, and the slots that have evidence.

        A hidden node passes nothing on to its own past if no other node reads that, since it would change no belief.
        """
        child_counts = Counter(parent for node in nodes for parent in self._hidden_parents[node])
        senders = set()
        informed_slots = {(node, 0) for node in observed_nodes}
        for node in sorted(nodes, reverse=True):
            is_chain = self._hidden_parents[node] == [(node, 1)] and child_counts[node, 1] == 1
            if (node, 0) in informed_slots and not (is_chain and self._layout.max_lags[node] == 1):
                senders.add(node)
                informed_slots.update(self._hidden_parents[node])
        return senders, informed_slots
