"""The mission's transition function as straight-line programs on bit planes.

A step's program first loads its random masks. Its *early* selects then compute what the policy needs: the nodes that
are observed before the action, the features and the masks of `legal`. The policy sets the actions' planes, and the
other selects compute the rest of the step. The last selects copy what the next step reads to the lagged rows.

Steps with the same diagrams share one program. Unlike the unrolled graph, the programs therefore do not grow with the
horizon, and their actions may differ between scenarios.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stratagem.agent.lookahead.policies.features import PolicyFeatures
from stratagem.agent.lookahead.rollout.diagram_compiler import (
    DiagramCompiler,
    MaskLoadColumn,
    NodeRoutine,
    ProgramSizeError,
)
from stratagem.agent.lookahead.rollout.legality_checks import LegalityCheckCompiler
from stratagem.agent.lookahead.rollout.multiplexers import Select, SelectColumn, compile_copy
from stratagem.agent.lookahead.rollout.reward_terms import compile_reward_terms
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.model.step_structure import (
    find_action_descendants,
    find_observed_early_nodes,
    find_step_ancestors,
)
from stratagem.agent.runtime.arrays import Ints, Rows, compute_offsets, to_int_array

_MIN_INERT_ACTION_COUNT = 32  # Fewer are not worth removing.
_MAX_LINKED_SELECT_COUNT = 10_000_000  # Over the distinct programs of all steps.


class StepProgram(NamedTuple):
    """The instructions of one step.

    Attributes:
        selects: [instruction, `SelectColumn`].
        early_count: The number of selects that precede the action.
        mask_loads: [instruction, `MaskLoadColumn`].
    """

    selects: Rows
    early_count: int
    mask_loads: Rows


class ProgramTable(NamedTuple):
    """The distinct programs of all steps, concatenated for the kernel.

    Attributes:
        program_by_step: [step] the index of the step's program.
        select_offsets: [program + 1] offsets into `selects`.
        early_counts: [program] the number of selects that precede the action.
        selects: [instruction, `SelectColumn`].
        mask_load_offsets: [program + 1] offsets into `mask_loads`.
        mask_loads: [instruction, `MaskLoadColumn`].
        plane_offsets: [node] the first of the node's bit planes.
    """

    program_by_step: Ints
    select_offsets: Ints
    early_counts: Ints
    selects: Rows
    mask_load_offsets: Ints
    mask_loads: Rows
    plane_offsets: Ints


class CompiledDynamics:
    """The step programs of a mission, and the layout of their rows.

    Attributes:
        programs: The programs of all steps.
        typical_program: The program with each node's longest routine, which stands for any step in estimates.
        predicate_literals: [predicate] a literal for each of `Objective.predicates`, valid at the end of its step.
        predicate_steps: [predicate] that step.
        reward_terms: The literals of the rewards.
        legality_checks: The tests by which a policy keeps its actions legal.
        inert_actions: The actions that the rollouts ignore, because they affect nothing and are free.
        features: The rows that a policy may read.
        row_count: The number of rows.
        action_row_end: The end of the actions' bit planes, which follow the two constant rows.
        spare_row: A row that no instruction reads.
        lagged_rows: For a pair (node, lag), the first of the node's bit planes as they were `lag` steps earlier.
        leaf_states: The random events that the mask loads refer to.

    Raises:
        ProgramSizeError: The programs would be too large.
    """

    def __init__(self, model: CompiledMission) -> None:
        self.inert_actions = _find_inert_actions(model)
        compiler = DiagramCompiler(model.network, self.inert_actions)
        node_diagrams, routine_indices = _list_node_diagrams(model)
        routines = [compiler.compile_node(diagram, node) for diagram, node in node_diagrams]
        self.predicate_steps, predicate_nodes = model.split_variable(model.objective.predicate_variables)
        self.predicate_literals = to_int_array(
            compiler.compile_predicate(node, predicate.states)
            for node, predicate in zip(predicate_nodes.tolist(), model.objective.predicates, strict=True)
        )
        action_descendants = find_action_descendants(model)
        self.features = PolicyFeatures(model, compiler, action_descendants)
        legality = LegalityCheckCompiler(model, compiler, action_descendants)
        early_nodes = find_observed_early_nodes(model) | find_step_ancestors(
            model, legality.static_nodes | self.features.derived_nodes
        )
        self.reward_terms = compile_reward_terms(model.objective.rewards, compiler)
        state_estimates = [self.features.compile_state_estimate(diagram, node) for diagram, node in node_diagrams]
        for node, lag in sorted(compiler.lagged_rows, reverse=True):  # The longest lag is overwritten first.
            shift = compile_copy(compiler.get_planes(node, lag), compiler.get_planes(node, lag - 1))
            compiler.append_to_epilogue(shift)
        self.spare_row = compiler.allocate_rows().start
        self.row_count = compiler.row_count
        self.action_row_end: int = compiler.plane_offsets.item(len(model.actions.specs))
        self.lagged_rows = compiler.lagged_rows
        self.leaf_states = compiler.leaf_states

        is_early = [node in early_nodes for _, node in node_diagrams]
        linker = _ProgramLinker(routines, is_early, state_estimates, compiler.prologue, compiler.epilogue)
        program_by_routines: dict[tuple[int, ...], int] = {}
        program_by_step = [
            program_by_routines.setdefault(tuple(step_routines), len(program_by_routines))
            for step_routines in routine_indices.tolist()
        ]
        node_selects = [(node, routine.selects) for (_, node), routine in zip(node_diagrams, routines, strict=True)]
        self.legality_checks = legality.build_checks(
            [dict(map(node_selects.__getitem__, step_routines)) for step_routines in program_by_routines]
        )
        if sum(len(routines[index].selects) for key in program_by_routines for index in key) > _MAX_LINKED_SELECT_COUNT:
            raise ProgramSizeError
        programs = [linker.link_program(step_routines) for step_routines in program_by_routines]
        lengths = [len(routine.selects) + len(routine.mask_loads) for routine in routines]
        routines_by_node = zip(*program_by_routines, strict=True)
        self.typical_program = linker.link_program(
            [max(indices, key=lengths.__getitem__) for indices in routines_by_node]
        )
        self.programs = ProgramTable(
            program_by_step=to_int_array((0, *program_by_step)),  # Step 0 is never simulated.
            select_offsets=compute_offsets(len(program.selects) for program in programs),
            early_counts=to_int_array(program.early_count for program in programs),
            selects=np.concatenate([program.selects for program in programs]),
            mask_load_offsets=compute_offsets(len(program.mask_loads) for program in programs),
            mask_loads=np.concatenate([program.mask_loads for program in programs]),
            plane_offsets=compiler.plane_offsets,
        )


class _ProgramLinker(NamedTuple):
    """The compiled parts of all programs. The first three lists have one element for each routine."""

    routines: list[NodeRoutine]
    is_early: list[bool]
    state_estimates: list[tuple[Select, ...]]
    prologue: list[Select]
    epilogue: list[Select]

    def link_program(self, routine_indices: Sequence[int]) -> StepProgram:
        """Return the program that runs the given routines, one for each chance node in topological order."""
        early_selects: list[Select] = []
        late_selects: list[Select] = []
        for index in routine_indices:
            selects = early_selects if self.is_early[index] else late_selects
            selects += self.routines[index].selects
        for index in routine_indices:
            late_selects += self.state_estimates[index]
        early_selects += self.prologue
        late_selects += self.epilogue
        mask_loads = [mask_load for index in routine_indices for mask_load in self.routines[index].mask_loads]
        return StepProgram(
            selects=np.concatenate((_schedule_selects(tuple(early_selects)), _schedule_selects(tuple(late_selects)))),
            early_count=len(early_selects),
            mask_loads=np.array(mask_loads, np.uint32).reshape(-1, len(MaskLoadColumn)),
        )


def _find_inert_actions(model: CompiledMission) -> Ints:
    """Return the actions without a child, a successor or a nominal cost, if they are many, as in some RDDL domains."""
    actions = model.actions
    relevant_nodes = {parent for node_parents in model.lagged_parents for parent, _ in node_parents}
    relevant_nodes.update(model.legality.executed_nodes if model.legality else ())
    relevant_nodes.update(actions.is_predecessor.nonzero()[0].tolist(), actions.scheduled_actions)
    inert_actions = to_int_array(
        action
        for action, spec in enumerate(actions.specs)
        if action not in relevant_nodes and not (model.objective.cost_weight and any(spec.costs))
    )
    return inert_actions if len(inert_actions) >= _MIN_INERT_ACTION_COUNT else inert_actions[:0]


def _list_node_diagrams(model: CompiledMission) -> tuple[list[tuple[int, int]], Ints]:
    """Return the distinct pairs (diagram, node) of steps 1 and later, and the index [step - 1, chance node] of each."""
    node_count = model.node_count
    chance_nodes = np.arange(len(model.actions.specs), node_count)
    diagrams = model.network.variable_diagrams.reshape(-1, node_count)[1:, chance_nodes]
    keys, indices = np.unique(diagrams * node_count + chance_nodes, return_inverse=True)
    return [divmod(key, node_count) for key in keys.tolist()], indices.reshape(model.horizon, -1)


@lru_cache(maxsize=16)
def _schedule_selects(selects: tuple[Select, ...]) -> Rows:
    """Return `selects` as an array, sorted by dependency level (as-soon-as-possible instruction scheduling).

    Few instructions then wait for the one just before them, which doubles the speed.
    """
    write_levels: dict[int, int] = {}  # By row.
    read_levels: dict[int, int] = {}
    levels = []
    for target, *sources in selects:
        last_write_level = max(write_levels.get(row, 0) for row in (target, *sources))
        level = max(last_write_level + 1, read_levels.get(target, 0))
        levels.append(level)
        write_levels[target] = level
        for row in sources:
            read_levels[row] = max(read_levels.get(row, 0), level)
    return np.array(selects, np.uint32).reshape(-1, len(SelectColumn))[np.argsort(levels, kind="stable")]
