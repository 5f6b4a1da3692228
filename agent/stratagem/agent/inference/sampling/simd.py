"""SIMD primitives for bit-sliced simulation, as LLVM intrinsics that only numba kernels can call.

In bit-sliced simulation each bit of a machine word belongs to a different scenario, so one bitwise instruction advances
many scenarios. The terms are:

- word: a `uint64`, with one bit for each of 64 scenarios.
- half word: 32 of those bits. Results are counted for each half, so that even one word shows its sampling error.
- vector: `VECTOR_WORDS` consecutive words, which fill one AVX-512 register. LLVM splits it for narrower processors.
- row: the words that hold one Boolean signal for all scenarios.

There are two interfaces. `blend_vector` and `vectors_differ` work in memory, at word offsets. The others pass a
`BitVector512` in a register; it supports the operators `&`, `|`, `^` and `~`. No function checks bounds.

An intrinsic runs at compile time: it receives numba types, and returns a signature and a function that emits LLVM IR.
Its docstring describes the call that a kernel makes, which omits the first parameter.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

WORD_BITS = 64
WORD_BYTES = 8
HALF_WORD_BITS = 32
VECTOR_WORDS = 8
VECTOR_HALF_WORDS = 2 * VECTOR_WORDS

ZEROS_WORD = np.uint64(0)
ONES_WORD = np.uint64(2**WORD_BITS - 1)

# Every array of rows begins with these two constant rows.
ZEROS_ROW = 0
ONES_ROW = 1

_WORD_ALIGNMENT_BYTES = 8
_FLOAT_ALIGNMENT_BYTES = 4
_WORD_VECTOR = ir.VectorType(ir.IntType(WORD_BITS), VECTOR_WORDS)
_HALF_WORD_VECTOR = ir.VectorType(ir.IntType(HALF_WORD_BITS), VECTOR_HALF_WORDS)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_HALF_WORDS)

define_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


class BitVector512(types.Type):  # type: ignore[misc]
    """The numba type of one vector in a register."""

    def __init__(self) -> None:
        super().__init__("BitVector512")


_BIT_VECTOR = BitVector512()
register_model(BitVector512)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _WORD_VECTOR))


def _emit_data_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of the data of the array that is the first argument."""
    return context.make_array(signature.args[0])(context, builder, arguments[0]).data


def _emit_offset_pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Emit vector pointers for the arguments (words, *word_offsets)."""
    data = _emit_data_pointer(context, builder, signature, arguments)
    return [builder.bitcast(builder.gep(data, [offset]), _WORD_VECTOR.as_pointer()) for offset in arguments[1:]]


def emit_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any, vector_type: Any) -> Any:
    """Emit a vector pointer for the arguments (array, row, ...), where each row is one vector."""
    data = _emit_data_pointer(context, builder, signature, arguments)
    return builder.gep(builder.bitcast(data, vector_type.as_pointer()), [arguments[1]])


def emit_broadcast(builder: Any, scalar: Any, vector_type: Any) -> Any:
    """Emit a vector with `scalar` in every element."""
    seed = builder.insert_element(vector_type(ir.Undefined), scalar, ir.IntType(32)(0))
    zero_indices = ir.VectorType(ir.IntType(32), vector_type.count)(None)
    return builder.shuffle_vector(seed, seed, zero_indices)


def emit_llvm_call(builder: Any, name: str, result_type: Any, operands: Sequence[Any]) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(builder.module.declare_intrinsic(name, fnty=function_type), operands)


def _emit_inequality_mask(builder: Any, left: Any, right: Any) -> Any:
    """Emit an integer with one bit for each word, which is set where the two vectors differ."""
    return builder.bitcast(builder.icmp_unsigned("!=", left, right), ir.IntType(VECTOR_WORDS))


@define_intrinsic
def count_bits(_typing_context: Any, word: Any) -> Any:
    """Return the number of set bits in an unsigned integer (popcount)."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return word(word), emit_code


@define_intrinsic
def find_lowest_bit(_typing_context: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of `word`, which must not be 0."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_zero_undefined = ir.IntType(1)(1)
        return builder.cttz(arguments[0], is_zero_undefined)

    return types.int64(word), emit_code


@define_intrinsic
def blend_vector(_typing_context: Any, words: Any, out: Any, mask: Any, selected: Any, base: Any, partial: Any) -> Any:
    """Compute `out = partial ^ (mask & (selected ^ base))` for the vectors at these word offsets into `words`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, *sources = _emit_offset_pointers(context, builder, signature, arguments)
        mask, selected, base, partial = (builder.load(source, align=_WORD_ALIGNMENT_BYTES) for source in sources)
        change = builder.and_(mask, builder.xor(selected, base))
        builder.store(builder.xor(partial, change), target, align=_WORD_ALIGNMENT_BYTES)

    return types.void(words, types.int64, types.int64, types.int64, types.int64, types.int64), emit_code


@define_intrinsic
def vectors_differ(_typing_context: Any, words: Any, left: Any, right: Any) -> Any:
    """Return whether the vectors at the word offsets `left` and `right` into `words` differ."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = _emit_offset_pointers(context, builder, signature, arguments)
        left, right = (builder.load(pointer, align=_WORD_ALIGNMENT_BYTES) for pointer in pointers)
        mask = _emit_inequality_mask(builder, left, right)
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(words, types.int64, types.int64), emit_code


@define_intrinsic
def load_vector(_typing_context: Any, rows: Any, row: Any) -> Any:
    """Return vector number `row` of the contiguous `uint64` array `rows`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_row_pointer(context, builder, signature, arguments, _WORD_VECTOR)
        return builder.load(pointer, align=_WORD_ALIGNMENT_BYTES)

    return _BIT_VECTOR(rows, types.int64), emit_code


@define_intrinsic
def store_vector(_typing_context: Any, rows: Any, row: Any, vector: Any) -> Any:
    """Overwrite vector number `row` of the contiguous `uint64` array `rows`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_row_pointer(context, builder, signature, arguments, _WORD_VECTOR)
        builder.store(arguments[2], pointer, align=_WORD_ALIGNMENT_BYTES)

    return types.void(rows, types.int64, _BIT_VECTOR), emit_code


@define_intrinsic
def broadcast_bit(_typing_context: Any, bit: Any) -> Any:
    """Return a vector in which every bit equals the lowest bit of the integer or Boolean `bit`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lowest_bit = builder.and_(arguments[0], arguments[0].type(1))
        return emit_broadcast(builder, builder.neg(lowest_bit), _WORD_VECTOR)

    return _BIT_VECTOR(types.int64), emit_code


@define_intrinsic
def rotate_words(_typing_context: Any, vector: Any, bit_count: Any) -> Any:
    """Return `vector` with each word rotated left by `bit_count` modulo 64."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = arguments[0], arguments[0], emit_broadcast(builder, arguments[1], _WORD_VECTOR)
        return emit_llvm_call(builder, f"llvm.fshl.v{VECTOR_WORDS}i64", _WORD_VECTOR, operands)

    return _BIT_VECTOR(_BIT_VECTOR, types.uint64), emit_code


@define_intrinsic
def is_zero_vector(_typing_context: Any, vector: Any) -> Any:
    """Return whether no bit of `vector` is set."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = _emit_inequality_mask(builder, arguments[0], _WORD_VECTOR(None))
        return builder.icmp_unsigned("==", mask, mask.type(0))

    return types.boolean(_BIT_VECTOR), emit_code


@define_intrinsic
def count_vector_bits(_typing_context: Any, vector: Any) -> Any:
    """Return the number of set bits in `vector`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counts = emit_llvm_call(builder, f"llvm.ctpop.v{VECTOR_WORDS}i64", _WORD_VECTOR, [arguments[0]])
        return emit_llvm_call(builder, f"llvm.vector.reduce.add.v{VECTOR_WORDS}i64", _WORD_VECTOR.element, [counts])

    return types.int64(_BIT_VECTOR), emit_code


@define_intrinsic
def accumulate_bit_counts(_typing_context: Any, sums: Any, row: Any, vector: Any, weight: Any) -> Any:
    """Add `weight` times the number of set bits in each half word of `vector` to a row of `sums`.

    `sums` is a contiguous `float32` array, and each of its rows has `VECTOR_HALF_WORDS` elements.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        half_words = builder.bitcast(arguments[2], _HALF_WORD_VECTOR)
        counts = emit_llvm_call(builder, f"llvm.ctpop.v{VECTOR_HALF_WORDS}i32", _HALF_WORD_VECTOR, [half_words])
        terms = builder.fmul(
            builder.sitofp(counts, _FLOAT_VECTOR), emit_broadcast(builder, arguments[3], _FLOAT_VECTOR)
        )
        pointer = emit_row_pointer(context, builder, signature, arguments, _FLOAT_VECTOR)
        totals = builder.fadd(builder.load(pointer, align=_FLOAT_ALIGNMENT_BYTES), terms)
        builder.store(totals, pointer, align=_FLOAT_ALIGNMENT_BYTES)

    return types.void(sums, types.int64, _BIT_VECTOR, types.float32), emit_code


def _register_binary_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    """Implement `operators` on two `BitVector512` values by the `IRBuilder` method `instruction`."""

    @define_intrinsic
    def apply_instruction(_typing_context: Any, left: Any, right: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments)

        return _BIT_VECTOR(_BIT_VECTOR, _BIT_VECTOR), emit_code

    # numba requires a selector and its implementation to have equal signatures, annotations included; hence lambdas.
    for python_operator in operators:
        overload(python_operator)(
            lambda left, right: (lambda left, right: apply_instruction(left, right)) if left == _BIT_VECTOR else None
        )


_register_binary_operators("and_", operator.and_, operator.iand)
_register_binary_operators("or_", operator.or_, operator.ior)
_register_binary_operators("xor", operator.xor, operator.ixor)
overload(operator.invert)(lambda vector: (lambda vector: vector ^ broadcast_bit(1)) if vector == _BIT_VECTOR else None)
