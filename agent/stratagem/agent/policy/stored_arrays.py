"""Numeric arrays in a policy file: little-endian, in row-major order, compressed with zlib and encoded in Base64."""

import base64
import zlib
from collections.abc import Sequence
from math import prod
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stratagem.agent.errors import FieldPath, InvalidInput
from stratagem.agent.validation import ValidatedModel

MAX_ARRAY_BYTES = 2**28  # After decompression.
_MAX_AXIS_COUNT = 4
_MAX_MAGNITUDE = 1e100  # Sums and products of a few stored numbers cannot overflow.
_COMPRESSION_LEVEL = 1

type ElementType = Literal["uint8", "int16", "int32", "int64", "float32", "float64"]


class StoredArray(ValidatedModel):
    """An array of finite numbers."""

    dtype: ElementType
    """The type of the elements."""
    shape: Annotated[list[Annotated[int, Field(ge=0, le=MAX_ARRAY_BYTES)]], Field(max_length=_MAX_AXIS_COUNT)]
    """The length of each axis."""
    data: str
    """The encoded elements."""

    @classmethod
    def from_array(cls, array: NDArray[Any], dtype: ElementType) -> Self:
        """Encode `array`, converted to `dtype`."""
        content = array.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
        data = base64.b64encode(zlib.compress(content, _COMPRESSION_LEVEL)).decode()
        return cls(dtype=dtype, shape=list(array.shape), data=data)

    def to_array(self, dtype: ElementType, shape: Sequence[int | None], field_path: FieldPath) -> NDArray[Any]:
        """Return a new contiguous array. The caller must check the range of elements that are indices.

        Args:
            dtype: The expected type.
            shape: The expected length of each axis, or None for any.
            field_path: The array's position in the file.

        Raises:
            InvalidInput: The type or the shape differs, the array is too large, or the data is corrupt or not finite.
        """
        self._validate_layout(dtype, shape, field_path)
        stored_type = np.dtype(dtype).newbyteorder("<")
        content = self._decompress_data(prod(self.shape) * stored_type.itemsize, field_path)
        array = np.frombuffer(content, stored_type).astype(dtype).reshape(self.shape)
        if not abs(float(array.min(initial=0))) + abs(float(array.max(initial=0))) <= _MAX_MAGNITUDE:
            raise make_corrupt_error(f"must have finite numbers of at most {_MAX_MAGNITUDE:g}", (*field_path, "data"))
        return array

    def _validate_layout(self, dtype: ElementType, shape: Sequence[int | None], field_path: FieldPath) -> None:
        if self.dtype != dtype:
            raise make_corrupt_error(f"must be {dtype}, got {self.dtype}", (*field_path, "dtype"))
        lengths = zip(shape, self.shape, strict=False)
        if len(shape) != len(self.shape) or any(expected not in (None, actual) for expected, actual in lengths):
            expected_shape = ", ".join("any" if length is None else str(length) for length in shape)
            raise make_corrupt_error(f"must be [{expected_shape}], got {self.shape}", (*field_path, "shape"))
        if prod(max(length, 1) for length in self.shape) * np.dtype(dtype).itemsize > MAX_ARRAY_BYTES:
            message = f"must need at most {MAX_ARRAY_BYTES:,} bytes, got {self.shape}"
            raise make_corrupt_error(message, (*field_path, "shape"))

    def _decompress_data(self, byte_count: int, field_path: FieldPath) -> bytes:
        """Return the content, without decompressing more than one byte beyond the expected `byte_count`."""
        decompressor = zlib.decompressobj()
        try:
            content = decompressor.decompress(base64.b64decode(self.data, validate=True), byte_count + 1)
        except ValueError, zlib.error:
            raise make_corrupt_error("is not zlib data in Base64", (*field_path, "data")) from None
        if len(content) != byte_count or not decompressor.eof:
            raise make_corrupt_error(f"must hold the {byte_count:,} bytes of `shape`", (*field_path, "data"))
        return content


def make_corrupt_error(problem: str, field_path: FieldPath) -> InvalidInput:
    """Return the error for a field of a policy file that `solve` cannot have written."""
    return InvalidInput(f"{problem}; the policy file is corrupt, so run `solve` again", field_path)
