"""The exact reductions of a large flat model whose state is always known, and the rules for when they pay.

They omit the actions that nothing depends on, merge states that differ only in columns that can no longer matter, and
copy the no-op's transition for the joint actions that have no effect in a state (see `relevance`).
"""

from collections.abc import Collection, Sequence
from math import prod

import numpy as np

from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.relevance import find_inert_actions
from stratagem.agent.runtime.arrays import UNKNOWN, Bools, States
from stratagem.agent.tabular.layout import Layout, list_measured_nodes
from stratagem.agent.tabular.limits import WorkMeter
from stratagem.agent.tabular.relevance import MAX_STATE_COUNT, RelevanceAnalysis
from stratagem.agent.tabular.row_keys import RowIndex
from stratagem.agent.tabular.schedule import Operation
from stratagem.agent.tabular.step_network import StepNetwork

# A smaller model keeps its form, in which pins and interventions need no other planner and no new search.
MIN_OMITTED_ACTION_COUNT = 64
MIN_COMBINATION_COUNT = 2**14  # Of the state columns.

# Merging is abandoned if less than this fraction of this many states has changed.
_MIN_CHANGED_FRACTION = 0.1
_TRIAL_STATE_COUNT = 200


class IneffectiveMergingError(Exception):
    """Too few states have irrelevant columns to repay the analysis."""


def list_omitted_actions(model: CompiledMission) -> list[int]:
    """Return the actions that can only cost something, if they are many, and else none."""
    measured_nodes = list_measured_nodes(model)
    specs = model.actions.specs
    actions = [
        action
        for action in np.flatnonzero(find_inert_actions(model)).tolist()
        if action not in measured_nodes and min(model.objective.cost_weight * cost for cost in specs[action].costs) >= 0
    ]
    return actions if len(actions) >= MIN_OMITTED_ACTION_COUNT else []


def create_relevance_analysis(
    network: StepNetwork, layout: Layout, schedules: Sequence[Sequence[Operation]], action_columns: Sequence[int]
) -> RelevanceAnalysis | None:
    """Return the analysis of the transitions with those `schedules`; None if the model is small or does not suit it."""
    if prod(map(network.get_state_count, layout.state_columns)) < MIN_COMBINATION_COUNT:
        return None
    columns = (operation.column for schedule in schedules for operation in schedule)
    if network.model.objective.is_conjunctive or max(map(network.get_state_count, columns)) > MAX_STATE_COUNT:
        return None
    model = network.model
    # An illegal command has no effect either, but its row must be marked as illegal.
    measured_columns: Collection[int] = list_measured_nodes(model).union(
        model.legality.executed_nodes if model.legality else ()
    )
    return RelevanceAnalysis(network, schedules, layout.state_columns, action_columns, measured_columns)


class Reducer:
    """Applies `analysis` during one search.

    Args:
        analysis: The analysis.
        choices: [joint action, action column] the commands.
        meter: It is charged for the analysis.
        merges_states: Whether to clear the irrelevant columns of the states.

    Attributes:
        merging_analysis: `analysis` if `merges_states`, and else None.
    """

    def __init__(self, analysis: RelevanceAnalysis, choices: States, meter: WorkMeter, *, merges_states: bool) -> None:
        self._analysis = analysis
        self._is_started = (choices != 0).astype(np.float32)
        self._meter = meter
        self._analyzed_count = 0
        self._changed_count = 0
        self.merging_analysis = analysis if merges_states else None

    def find_distinct_rows(self, states: States) -> Bools:
        """Return whether each row [state, joint action] may differ from that of the first joint action, or is it."""
        is_effective, pass_count = self._analysis.find_effective_actions(states)
        self._meter.add_work(pass_count * self._analysis.pass_work)
        is_distinct: Bools = (is_effective @ self._is_started.T > 0) | self._is_started[0].any()
        is_distinct[:, 0] = True
        return is_distinct

    def merge_states(self, states: States, known_states: RowIndex) -> States:
        """Return equivalent `states` [row, column]. Those that `known_states` has are unchanged.

        Raises:
            IneffectiveMergingError: The states so far show that merging does not pay.
        """
        if self.merging_analysis is None:
            return states
        new_rows = np.flatnonzero(known_states.find_rows(list(states.T), len(states)) == UNKNOWN)
        distinct_states = RowIndex(known_states.radices)
        indices = distinct_states.add_rows(list(states[new_rows].T), len(new_rows))
        cleared_states = distinct_states.rows.copy()
        for start in range(0, len(cleared_states), _TRIAL_STATE_COUNT):
            rows = slice(start, start + _TRIAL_STATE_COUNT)
            cleared_states[rows] = self._clear_columns(distinct_states.rows[rows])
        merged_states = states.copy()
        merged_states[new_rows] = cleared_states[indices]
        return merged_states

    def _clear_columns(self, states: States) -> States:
        cleared_states, pass_count = self._analysis.clear_irrelevant_columns(states)
        self._meter.add_work(pass_count * self._analysis.pass_work)
        if self._analyzed_count < _TRIAL_STATE_COUNT:
            self._analyzed_count += len(states)
            self._changed_count += int((cleared_states != states).any(axis=1).sum())
            is_rare = self._changed_count < _MIN_CHANGED_FRACTION * self._analyzed_count
            if is_rare and self._analyzed_count >= _TRIAL_STATE_COUNT:
                raise IneffectiveMergingError
        return cleared_states
