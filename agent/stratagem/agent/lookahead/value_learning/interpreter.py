"""Executes the routines of a circuit on rows, forward and in reverse-mode differentiation."""

from stratagem.agent.lookahead.value_learning.instructions import InstructionColumn
from stratagem.agent.lookahead.value_learning.tables import Code
from stratagem.agent.lookahead.value_learning.vectors import Singles, add_to_row, load_row, store_row
from stratagem.agent.runtime.jit import inline_subroutine


@inline_subroutine
def execute_routine(code: Code, routine: int, rows: Singles) -> None:
    """Execute `routine` on `rows`."""
    instructions = code.instructions
    for index in range(code.offsets[routine], code.offsets[routine + 1]):
        base = load_row(rows, instructions[index, InstructionColumn.BASE.value])
        weight = load_row(rows, instructions[index, InstructionColumn.WEIGHT.value])
        high = load_row(rows, instructions[index, InstructionColumn.HIGH.value])
        low = load_row(rows, instructions[index, InstructionColumn.LOW.value])
        store_row(rows, instructions[index, InstructionColumn.TARGET.value], base + weight * (high - low))


@inline_subroutine
def propagate_adjoints(code: Code, routine: int, rows: Singles, adjoints: Singles) -> None:
    """Add to the `adjoints` of the operands of `routine`, which has just been executed on `rows`."""
    instructions = code.instructions[code.offsets[routine] : code.offsets[routine + 1]]
    for index in range(len(instructions) - 1, -1, -1):
        target = instructions[index, InstructionColumn.TARGET.value]
        base = instructions[index, InstructionColumn.BASE.value]
        weight = instructions[index, InstructionColumn.WEIGHT.value]
        high = instructions[index, InstructionColumn.HIGH.value]
        low = instructions[index, InstructionColumn.LOW.value]
        adjoint = load_row(adjoints, target)
        weighted_adjoint = adjoint * load_row(rows, weight)
        add_to_row(adjoints, weight, adjoint * (load_row(rows, high) - load_row(rows, low)))
        add_to_row(adjoints, high, weighted_adjoint)
        add_to_row(adjoints, low, weighted_adjoint * -1.0)
        if base != target:  # Otherwise the instruction accumulates, and its predecessor has the same adjoint.
            add_to_row(adjoints, base, adjoint)


@inline_subroutine
def copy_rows(source: Singles, target: Singles, first_row: int, end_row: int) -> None:
    """Copy the rows `first_row:end_row` from `source` to `target`."""
    for row in range(first_row, end_row):
        store_row(target, row, load_row(source, row))


@inline_subroutine
def fill_rows(rows: Singles, first_row: int, end_row: int, value: float) -> None:
    """Set the rows `first_row:end_row` to `value`."""
    for row in range(first_row, end_row):
        store_row(rows, row, value)
