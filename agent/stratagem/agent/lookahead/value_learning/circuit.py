"""Compiles a mission to a circuit (see `tables`), and caches it."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain

import numpy as np

from stratagem.agent.lookahead.rollout.diagram_compiler import ProgramSizeError
from stratagem.agent.lookahead.value_learning.features import FeatureSet
from stratagem.agent.lookahead.value_learning.information import InformationStructure
from stratagem.agent.lookahead.value_learning.instructions import InstructionColumn
from stratagem.agent.lookahead.value_learning.layout import RowLayout
from stratagem.agent.lookahead.value_learning.routine_builder import RoutineBuilder
from stratagem.agent.lookahead.value_learning.stage_builder import StageBuilder
from stratagem.agent.lookahead.value_learning.tables import Circuit, Code
from stratagem.agent.lookahead.value_learning.vectors import Singles
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime import cost_model
from stratagem.agent.runtime.arrays import Rows, compute_offsets, to_int_array

_MAX_ROW_COUNT = 40_000  # A thread's arrays take about 1.5 KB for each row.
_MAX_TABLE_SIZE = 4_000_000  # Steps times the rows that the policy reads.
_MAX_INPUT_COUNT = 250_000  # Steps times features. The record of a batch takes 256 bytes for each.
_CACHED_MISSION_COUNT = 16
_CORRELATED_TRUE_REWARD_WEIGHT = 0.5
_BYTES_PER_ROW = 150  # In the Python objects that describe the rows.
_MIN_VALUE_SCALE = 1e-12  # Smaller ones count as 0.


def _to_rows(values: Iterable[int]) -> Rows:
    return np.fromiter(values, np.uint32)


class CompiledCircuit:
    """The circuit of a mission, with what its callers need to fill and read its rows. Use `get_circuit` to share it.

    Attributes:
        information: What is observed and what is hidden.
        layout: The rows of the slots.
        features: The inputs of the value function.
        candidates: [candidate] the action and the choice.
        tables: The kernels' argument.
        uncertain_start_tables: Replaces `tables` if `InitialStates.has_uncertain_known_node`.
        is_exclusive: Whether at most one action can start at a step.
        step_seconds: The estimated time of one step of a batch under the greedy policy.
        probability_rows: The rows that hold constants.
        row_count: The number of rows.
        message_row_count: The number of rows for the messages of a belief update.

    Raises:
        ProgramSizeError: The circuit would be too large.
    """

    def __init__(self, model: CompiledMission) -> None:
        self.information = InformationStructure(model)
        self.layout = RowLayout(model, self.information)
        self.features = FeatureSet(model, self.information, self.layout)
        layout = self.layout
        _validate_size(self.features, model.horizon)
        self.candidates = [
            (action, choice) for action in layout.actions for choice in model.actions.specs[action].start_choices
        ]
        reward_weights = _list_reward_weights(model, layout)
        output_rows = list(dict.fromkeys([*self.features.rows.values(), *reward_weights]))
        weight_table = np.zeros((model.horizon + 1, len(output_rows)), np.float32)
        for output, row in enumerate(output_rows):
            weight_table[:, output] = reward_weights.get(row, 0.0)

        stages = StageBuilder(model, self.information, layout)
        routines = RoutineBuilder(model, layout, self.features, stages.late_predicted_nodes)
        diagrams = model.network.variable_diagrams.reshape(-1, model.node_count)[1:, layout.nodes]
        diagrams[:, : len(layout.actions)] = 0
        programs: dict[tuple[int, ...], int] = {}
        program_by_step = [programs.setdefault(tuple(row), len(programs)) for row in diagrams.tolist()]
        compiled_programs = [
            routines.compile_program(dict(zip(layout.nodes, program, strict=True)), self.candidates)
            for program in programs
        ]
        node_routines, idle_routines, cone_routines, probe_routines = zip(*compiled_programs, strict=True)
        output_by_row = {row: output for output, row in enumerate(output_rows)}
        changed_outputs = [
            sorted(output_by_row[row] for row in rows if row in output_by_row) for rows in routines.changed_rows
        ]
        action_planes = [layout.planes[action, 0] for action in layout.actions]
        self.tables = Circuit(
            code=Code(
                np.array([*chain(*routines.instructions)], np.uint32).reshape(-1, len(InstructionColumn)),
                _to_rows(compute_offsets(map(len, routines.instructions))),
            ),
            program_by_step=to_int_array((0, *program_by_step)),  # Step 0 is never simulated.
            node_routines=np.array(node_routines, np.uint32),
            idle_routines=np.array(idle_routines, np.uint32),
            cone_routines=np.array(cone_routines, np.uint32),
            probe_routines=np.array(probe_routines, np.uint32),
            changed_offsets=_to_rows(compute_offsets(map(len, routines.changed_rows))),
            changed_rows=_to_rows(chain(*routines.changed_rows)),
            output_offsets=_to_rows(compute_offsets(map(len, changed_outputs))),
            changed_outputs=_to_rows(chain(*changed_outputs)),
            trial_offset=self.features.row_count,
            early=stages.build_stage(is_early=True),
            late=stages.build_stage(is_early=False),
            shifts=np.array(layout.list_shifts(), np.uint32).reshape(-1, 2),
            action_planes=np.array([(rows.start, rows.stop) for rows in action_planes], np.uint32).reshape(-1, 2),
            candidate_plane=_to_rows(layout.planes[action, 0][choice] for action, choice in self.candidates),
            output_rows=_to_rows(output_rows),
            feature_count=len(self.features.rows),
            reward_outputs=_to_rows(np.flatnonzero(weight_table.any(axis=0))),
            reward_weights=weight_table,
            true_reward_weight=_CORRELATED_TRUE_REWARD_WEIGHT * stages.has_correlated_state,
            value_scales=_compute_value_scales(model, weight_table, layout.last_reward_step),
            time_rows=_to_rows(self.features.time_rows),
            time_values=self.features.time_values.astype(np.float32),
        )
        self.uncertain_start_tables = self.tables._replace(
            early=stages.adapt_to_uncertain_start(self.tables.early, is_early=True),
            late=stages.adapt_to_uncertain_start(self.tables.late, is_early=False),
        )
        self.is_exclusive = routines.is_exclusive
        self.step_seconds = cost_model.estimate_greedy_step_seconds(
            max(routines.count_instructions(program) for program in compiled_programs),
            len(self.features.rows),
            len(self.candidates),
            len(self.tables.late.filtered) + len(self.tables.early.filtered) > 0,
        )
        self.probability_rows = routines.compiler.probability_rows
        self.row_count = routines.compiler.row_count
        self.message_row_count = stages.message_row_count
        if self.row_count + self.message_row_count > _MAX_ROW_COUNT:
            raise ProgramSizeError

    @property
    def byte_count(self) -> int:
        """The approximate memory use."""
        return (
            self.tables.code.instructions.nbytes + self.tables.reward_weights.nbytes + _BYTES_PER_ROW * self.row_count
        )


@lru_cache(maxsize=_CACHED_MISSION_COUNT)
def get_circuit(model: CompiledMission) -> CompiledCircuit | None:
    """Return the circuit of `model`, or None if it would be too large."""
    try:
        return CompiledCircuit(model)
    except ProgramSizeError:
        return None


def _validate_size(features: FeatureSet, horizon: int) -> None:
    """Raise `ProgramSizeError` if the rows of `features`, or their tables for `horizon` steps, would be too large."""
    if (
        2 * features.row_count > _MAX_ROW_COUNT
        or horizon * features.row_count > _MAX_TABLE_SIZE
        or horizon * len(features.rows) > _MAX_INPUT_COUNT
    ):
        raise ProgramSizeError


def _list_reward_weights(model: CompiledMission, layout: RowLayout) -> dict[int, Singles]:
    """Return the undiscounted reward [step] of each plane that has one, from the goals and the rewards."""
    objective = model.objective
    weights: dict[int, Singles] = defaultdict(lambda: np.zeros(model.horizon + 1, np.float32))
    for goal, weight in zip(objective.goals, objective.undiscounted_weights, strict=True):
        _, node = model.split_variable(goal.variable)
        for state in goal.states:
            weights[layout.planes[node, 0][state]][goal.step] += weight
    for factor in objective.rewards.factors:
        for state in np.flatnonzero(factor.values).tolist():
            weights[layout.planes[factor.node, 0][state]][factor.steps] += factor.values[state]
    return dict(weights)


def _compute_value_scales(model: CompiledMission, reward_weights: Singles, last_reward_step: int) -> Singles:
    """Return the greatest later reward of each step, relative to the greatest of all; 0 from `last_reward_step`.

    A mission whose weights decline from step to step is then learned like one with the equivalent `discount`.
    """
    max_cost = model.objective.cost_weight * model.actions.choice_table.cost.max(initial=0)
    magnitudes = abs(reward_weights).sum(axis=1, dtype=np.float64) + max_cost
    scales = np.zeros(len(magnitudes))
    for step in reversed(range(last_reward_step)):
        scales[step] = max(magnitudes[step + 1], model.objective.rewards.discount * scales[step + 1])
    scales /= scales.max() or 1.0
    return np.where(scales < _MIN_VALUE_SCALE, 0.0, scales).astype(np.float32)
