"""Bit-sliced primitives of the rollout kernel. Each acts on all 512 scenarios of a block without branching on them."""

from stratagem.agent.inference.sampling.simd import broadcast_bit, count_vector_bits, load_vector, store_vector
from stratagem.agent.lookahead.rollout.kernel_data import BLOCK_SIZE, ScenarioMask
from stratagem.agent.lookahead.rollout.multiplexers import SelectColumn
from stratagem.agent.runtime.arrays import Rows, Words
from stratagem.agent.runtime.jit import inline_subroutine


@inline_subroutine
def load_literal(rows: Words, literal: int) -> ScenarioMask:
    """Return the scenarios in which `literal` is true: its row, complemented if the literal's lowest bit is set."""
    return load_vector(rows, literal >> 1) ^ broadcast_bit(literal)


@inline_subroutine
def take_majority_vote(scenarios: ScenarioMask) -> ScenarioMask:
    """Return all scenarios if `scenarios` has more than half of them, and none otherwise."""
    return broadcast_bit(2 * count_vector_bits(scenarios) > BLOCK_SIZE)


@inline_subroutine
def execute_selects(selects: Rows, rows: Words) -> None:
    """Execute `selects` [instruction, `SelectColumn`] on `rows`, in order."""
    for index in range(len(selects)):
        if_clear = load_vector(rows, selects[index, SelectColumn.IF_CLEAR.value])
        condition = load_vector(rows, selects[index, SelectColumn.CONDITION.value])
        if_set = load_vector(rows, selects[index, SelectColumn.IF_SET.value])
        store_vector(rows, selects[index, SelectColumn.TARGET.value], if_clear ^ (condition & (if_set ^ if_clear)))


@inline_subroutine
def subtract_constant(bits: Words, first_bit: int, end_bit: int, amount: int, scenarios: ScenarioMask) -> None:
    """Subtract `amount` in `scenarios` from a bit-sliced unsigned integer (a ripple-borrow subtractor).

    The integer has the rows `bits[first_bit:end_bit]`, the least significant first.
    """
    borrow = broadcast_bit(0)
    for bit in range(first_bit, end_bit):
        minuend = load_vector(bits, bit)
        subtrahend = broadcast_bit(amount >> (bit - first_bit)) & scenarios
        store_vector(bits, bit, minuend ^ subtrahend ^ borrow)
        borrow = (subtrahend & borrow) | (~minuend & (subtrahend | borrow))
