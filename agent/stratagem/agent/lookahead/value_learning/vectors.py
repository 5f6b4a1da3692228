"""SIMD primitives on vectors of 64 single-precision floats, as LLVM intrinsics that only numba kernels can call.

A `FloatVector` lives in registers, and supports `+`, `-`, `*` and `/`, also with a number as the right operand. A
*mask* is a `uint64` with one bit for each lane. No function checks bounds. `inference.sampling.simd` describes how
intrinsics work.
"""

import operator
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model
from numpy.typing import NDArray

from stratagem.agent.inference.sampling.simd import (
    WORD_BITS,
    define_intrinsic,
    emit_broadcast,
    emit_llvm_call,
    emit_row_pointer,
)

LANE_COUNT = WORD_BITS
NO_LANES = np.uint64(0)
ALL_LANES = np.uint64(2**LANE_COUNT - 1)
FIRST_LANE = np.uint64(1)

type Singles = NDArray[np.float32]
type Vector = Any  # A `FloatVector`. It exists only in compiled code.
type Mask = np.uint64

_FLOAT_BYTES = 4
_CACHE_LINE_BYTES = 64
_FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INTEGERS = ir.VectorType(ir.IntType(32), LANE_COUNT)
_BITS = ir.VectorType(ir.IntType(1), LANE_COUNT)
_TYPE_SUFFIX = f"v{LANE_COUNT}f32"
_GOLDEN_RATIO_32 = 0x9E3779B9
_HASH_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))  # The shifts and multipliers of MurmurHash3's finalizer.
_MANTISSA_BITS = 24


class FloatVector(types.Type):  # type: ignore[misc]
    """The numba type of one vector in registers."""

    def __init__(self) -> None:
        super().__init__("FloatVector")


_VECTOR = FloatVector()
register_model(FloatVector)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))


def allocate_rows(*shape: int) -> Singles:
    """Return an array [*shape, lane] of zeros whose rows are aligned to cache lines."""
    size = prod(shape) * LANE_COUNT
    values = np.zeros(size + LANE_COUNT, np.float32)
    first_index = -values.ctypes.data % _CACHE_LINE_BYTES // _FLOAT_BYTES
    return values[first_index : first_index + size].reshape(*shape, LANE_COUNT)


def copy_aligned(rows: Singles) -> Singles:
    """Return a copy of `rows` [..., lane] that is aligned to cache lines."""
    result = allocate_rows(*rows.shape[:-1])
    result[:] = rows
    return result


def _emit_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    """Emit `value` as a vector, which broadcasts a number."""
    if value_type == _VECTOR:
        return value
    return emit_broadcast(builder, context.cast(builder, value, value_type, types.float32), _FLOATS)


def _define_lanewise(result_type: Any, emit_operation: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Return an intrinsic on two vectors or numbers. `emit_operation` takes the IR builder and the two vectors."""

    @define_intrinsic
    def apply_operation(_typing_context: Any, left: Any, right: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = zip(arguments, signature.args, strict=True)
            return emit_operation(builder, *(_emit_vector(context, builder, *operand) for operand in operands))

        return result_type(left, right), emit_code

    return apply_operation


def _register_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    """Implement `operators` with a vector as the left operand by the `IRBuilder` method `instruction`."""
    apply_instruction = _define_lanewise(
        _VECTOR, lambda builder, left, right: getattr(builder, instruction)(left, right, flags=("contract",))
    )
    # numba requires a selector and its implementation to have equal signatures, annotations included; hence lambdas.
    for python_operator in operators:
        overload(python_operator)(
            lambda left, right: (lambda left, right: apply_instruction(left, right)) if left == _VECTOR else None
        )


_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub, operator.isub)
_register_operators("fmul", operator.mul, operator.imul)
_register_operators("fdiv", operator.truediv, operator.itruediv)

# The greater of two vectors or numbers in each lane.
take_maximum = _define_lanewise(
    _VECTOR, lambda builder, left, right: builder.select(builder.fcmp_ordered(">", left, right), left, right)
)
# The mask of the lanes in which the first vector or number exceeds the second.
find_greater = _define_lanewise(
    types.uint64,
    lambda builder, left, right: builder.bitcast(builder.fcmp_ordered(">", left, right), ir.IntType(LANE_COUNT)),
)


@define_intrinsic
def load_row(_typing_context: Any, rows: Any, row: Any) -> Any:
    """Return vector number `row` of the contiguous `float32` array `rows`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(emit_row_pointer(context, builder, signature, arguments, _FLOATS), align=_FLOAT_BYTES)

    return _VECTOR(rows, types.int64), emit_code


@define_intrinsic
def store_row(_typing_context: Any, rows: Any, row: Any, value: Any) -> Any:
    """Overwrite vector number `row` of the contiguous `float32` array `rows` with a vector or a number."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_row_pointer(context, builder, signature, arguments, _FLOATS)
        builder.store(_emit_vector(context, builder, arguments[2], value), pointer, align=_FLOAT_BYTES)

    return types.void(rows, types.int64, value), emit_code


@define_intrinsic
def add_to_row(_typing_context: Any, rows: Any, row: Any, vector: Any) -> Any:
    """Add `vector` to vector number `row` of the contiguous `float32` array `rows`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_row_pointer(context, builder, signature, arguments, _FLOATS)
        total = builder.fadd(builder.load(pointer, align=_FLOAT_BYTES), arguments[2], flags=("contract",))
        builder.store(total, pointer, align=_FLOAT_BYTES)

    return types.void(rows, types.int64, _VECTOR), emit_code


@define_intrinsic
def broadcast_number(_typing_context: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_vector(context, builder, arguments[0], number)

    return _VECTOR(number), emit_code


@define_intrinsic
def select_lanes(_typing_context: Any, mask: Any, selected: Any, default: Any) -> Any:
    """Return `selected` in the lanes of `mask`, and `default` in the others. Each is a vector or a number."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(
            builder.bitcast(arguments[0], _BITS),
            _emit_vector(context, builder, arguments[1], selected),
            _emit_vector(context, builder, arguments[2], default),
        )

    return _VECTOR(types.uint64, selected, default), emit_code


def _define_elementary_function(name: str) -> Callable[..., Any]:
    """Return an intrinsic that applies the LLVM function `name` to each lane."""

    @define_intrinsic
    def apply_function(_typing_context: Any, vector: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit_llvm_call(builder, f"llvm.{name}.{_TYPE_SUFFIX}", _FLOATS, arguments)

        return _VECTOR(_VECTOR), emit_code

    return apply_function


take_magnitude = _define_elementary_function("fabs")
take_square_root = _define_elementary_function("sqrt")


@define_intrinsic
def sum_lanes(_typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, by pairwise addition."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        while (half := total.type.count // 2) > 0:
            index_type = ir.VectorType(ir.IntType(32), half)
            lower = builder.shuffle_vector(total, total, index_type(list(range(half))))
            upper = builder.shuffle_vector(total, total, index_type(list(range(half, 2 * half))))
            total = builder.fadd(lower, upper)
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(_VECTOR), emit_code


@define_intrinsic
def sample_uniform(_typing_context: Any, random_word: Any, stream_count: Any) -> Any:
    """Return a uniform number in [0, 1) for each lane, as a hash of its stream and the low half of `random_word`.

    A lane's stream is its index modulo `stream_count`, which is a power of 2.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def emit_constant(value: int) -> Any:
            return _INTEGERS([value] * LANE_COUNT)

        stream_counts = emit_broadcast(builder, builder.trunc(arguments[1], ir.IntType(32)), _INTEGERS)
        streams = builder.and_(_INTEGERS(list(range(LANE_COUNT))), builder.sub(stream_counts, emit_constant(1)))
        stream_keys = builder.mul(streams, emit_constant(_GOLDEN_RATIO_32))
        bits = builder.add(emit_broadcast(builder, builder.trunc(arguments[0], ir.IntType(32)), _INTEGERS), stream_keys)
        for shift, multiplier in _HASH_ROUNDS:
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, emit_constant(shift))), emit_constant(multiplier))
        integers = builder.sitofp(builder.lshr(bits, emit_constant(32 - _MANTISSA_BITS)), _FLOATS)
        return builder.fmul(integers, _FLOATS([2.0**-_MANTISSA_BITS] * LANE_COUNT))

    return _VECTOR(types.uint64, types.int64), emit_code
