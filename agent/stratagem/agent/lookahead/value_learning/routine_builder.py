"""Compiles the routines of a circuit, specialized for what is known about the actions (partial evaluation)."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from stratagem.agent.inference.sampling.simd import ONES_ROW, ZEROS_ROW
from stratagem.agent.lookahead.value_learning.features import FeatureSet
from stratagem.agent.lookahead.value_learning.instructions import (
    Instruction,
    InstructionCompiler,
    RestrictedDiagram,
    Slot,
    create_copy,
)
from stratagem.agent.lookahead.value_learning.layout import RowLayout
from stratagem.agent.model.action_spec import IDLE_CHOICE
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.runtime.arrays import UNKNOWN

_MIN_PROBE_SAVING = 3  # A cone gets a probe if it has this many times the probe's instructions.


class Program(NamedTuple):
    """The routines of one step, as in `Circuit`."""

    node_routines: list[int]
    idle_routine: int
    cone_routines: list[int]
    probe_routines: list[int]


class RoutineBuilder:
    """Compiles the routines of the nodes and the cones of the candidates.

    Attributes:
        is_exclusive: Whether at most one action can start at a step.
        compiler: Compiles single diagrams.
        instructions: [routine] its instructions. Routine 0 is empty.
        changed_rows: [routine] the rows whose trial row it writes.
    """

    def __init__(
        self, model: CompiledMission, layout: RowLayout, features: FeatureSet, predicted_nodes: Collection[int]
    ) -> None:
        self._layout = layout
        self._features = features
        self._feature_rows = set(features.rows.values())
        self._predicted_nodes = sorted(predicted_nodes)
        self._action_count = len(model.actions.specs)
        self.is_exclusive = model.actions.resources.are_exclusive(layout.actions)
        self._children: dict[int, list[int]] = defaultdict(list)
        for node in self._predicted_nodes:
            for parent, lag in model.lagged_parents[node]:
                if not lag:
                    self._children[parent].append(node)
        self.compiler = InstructionCompiler(model.network, 2 * features.row_count)
        self.instructions: list[list[Instruction]] = [[]]
        self.changed_rows: list[list[int]] = [[]]
        self._node_routines: dict[tuple[int, int], int] = {}

    def compile_program(self, diagrams: dict[int, int], candidates: Sequence[tuple[int, int]]) -> Program:
        """Return the routines of the step that has the given `diagrams` by node."""
        idle_states = dict.fromkeys(self._layout.actions, IDLE_CHOICE)  # Of the nodes that are then constant.
        idle_instructions = []
        for node in self._predicted_nodes:
            restricted = self.compiler.restrict_diagram(diagrams[node], node, idle_states)
            idle_instructions += self._compile_in_place(restricted, node)
            if restricted.state != UNKNOWN:
                idle_states[node] = restricted.state
        given_states = idle_states if self.is_exclusive else {}
        cones = [self._compile_cone(diagrams, given_states, *candidate) for candidate in candidates]
        return Program(
            node_routines=[self._compile_node(node, diagram) for node, diagram in diagrams.items()],
            idle_routine=self._add_routine(idle_instructions, []),
            cone_routines=cones,
            probe_routines=[
                self._compile_probe(diagrams, given_states, candidate, cone)
                for candidate, cone in zip(candidates, cones, strict=True)
            ],
        )

    def count_instructions(self, program: Program) -> int:
        """Return the number of instructions that a step of `program` executes at least."""
        first_tests = (probe or cone for probe, cone in zip(program.probe_routines, program.cone_routines, strict=True))
        routines = (*program.node_routines, program.idle_routine, *first_tests)
        return sum(len(self.instructions[routine]) for routine in routines)

    def _compile_in_place(self, diagram: RestrictedDiagram, node: int) -> list[Instruction]:
        """Return the instructions that evaluate `diagram` into the planes of `node`."""
        planes = self._layout.planes
        return self.compiler.compile_diagram(diagram, planes[node, 0], planes.__getitem__)

    def _compile_node(self, node: int, diagram: int) -> int:
        """Return the routine that evaluates `diagram` for any actions; an empty one if `node` is an action."""
        if node >= self._action_count and (node, diagram) not in self._node_routines:
            instructions = self._compile_in_place(self.compiler.restrict_diagram(diagram, node, {}), node)
            self._node_routines[node, diagram] = self._add_routine(instructions, [])
        return self._node_routines.get((node, diagram), 0)

    def _compile_cone(self, diagrams: dict[int, int], given_states: dict[int, int], action: int, choice: int) -> int:
        """Return the routine of a candidate's cone. The nodes that it does not change have their `given_states`."""
        planes = self._layout.planes
        offset = self._features.row_count
        states = given_states | {action: choice}
        changed_nodes = {action}

        def get_planes(slot: Slot) -> range:
            shift = offset if not slot[1] and slot[0] in changed_nodes else 0
            return range(planes[slot].start + shift, planes[slot].stop + shift)

        idle_plane = planes[action, 0][IDLE_CHOICE]
        choice_plane = planes[action, 0][choice]
        changed_rows = [idle_plane, choice_plane]
        instructions = [create_copy(idle_plane + offset, ZEROS_ROW), create_copy(choice_plane + offset, ONES_ROW)]
        for _, row, amounts in self._features.accumulators:
            if amount := amounts.get((action, choice)):
                changed_rows.append(row)
                amount_row = self.compiler.get_constant_row(amount)
                instructions.append(Instruction(row + offset, row, amount_row, ONES_ROW, ZEROS_ROW))
        pending = list(self._children[action])
        visited_nodes = set(pending)
        while pending:
            node = heappop(pending)
            restricted = self.compiler.restrict_diagram(diagrams[node], node, states)
            is_same_constant = restricted.state == states.get(node)
            if is_same_constant or changed_nodes.isdisjoint(restricted.parents):
                continue
            states.pop(node, None)
            if restricted.state != UNKNOWN:
                states[node] = restricted.state
            changed_nodes.add(node)
            changed_rows += planes[node, 0]
            instructions += self.compiler.compile_diagram(restricted, get_planes((node, 0)), get_planes)
            for child in set(self._children[node]) - visited_nodes:
                heappush(pending, child)
                visited_nodes.add(child)
        return self._add_routine(instructions, changed_rows)

    def _compile_probe(
        self, diagrams: dict[int, int], given_states: dict[int, int], candidate: tuple[int, int], cone: int
    ) -> int:
        """Return the routine that recomputes only the children of a candidate, or 0 if it would not save work."""
        planes = self._layout.planes
        offset = self._features.row_count
        action, choice = candidate
        if planes[action, 0][choice] in self._feature_rows or any(
            candidate in item.amounts for item in self._features.accumulators
        ):
            return 0
        states = given_states | {action: choice}
        instructions: list[Instruction] = []
        changed_rows: list[int] = []
        for node in self._children[action]:
            targets = range(planes[node, 0].start + offset, planes[node, 0].stop + offset)
            restricted = self.compiler.restrict_diagram(diagrams[node], node, states)
            instructions += self.compiler.compile_diagram(restricted, targets, planes.__getitem__)
            changed_rows += planes[node, 0][1:]
            if _MIN_PROBE_SAVING * len(instructions) > len(self.instructions[cone]):
                return 0
        return self._add_routine(instructions, changed_rows)

    def _add_routine(self, instructions: list[Instruction], changed_rows: list[int]) -> int:
        self.instructions.append(instructions)
        self.changed_rows.append(changed_rows)
        return len(self.instructions) - 1
