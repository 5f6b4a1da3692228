"""A columnar table, in which each column is either a float array or a list of strings."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import nan
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from stratagem.agent.formats.tables.column_values import ColumnValues, normalize_text, serialize_number
from stratagem.agent.runtime.arrays import Floats
from stratagem.agent.validation import ValidatedModel, convert_scalar_to_text

MAX_COLUMNS = 500

_MAX_EXACT_INTEGER = 2**53  # A column with a larger number stays text, since a float would round it.
_LIST_SEPARATOR = ";"


@lru_cache(maxsize=4096)
def normalize_column_name(text: str) -> str:
    """Return the canonical form of a column name, so that `Min Grade` and `min-grade` are both `min_grade`."""
    return re.sub("[ -]", "_", normalize_text(text))


def _validate_column_name(name: object) -> str:
    return normalize_column_name(str(convert_scalar_to_text(name)))


def _validate_float_array(values: Any) -> Floats:
    try:
        return np.asarray(values, np.float64)
    except TypeError, OverflowError:
        raise ValueError("expected numbers") from None


# The types of pydantic fields: a float array that is serialized as nested lists, and a normalized column name.
FloatArrayField = Annotated[Floats, PlainValidator(_validate_float_array), PlainSerializer(np.ndarray.tolist)]
ColumnName = Annotated[str, Field(min_length=1, max_length=200), BeforeValidator(_validate_column_name)]


class Column(ValidatedModel):
    """A named column, which has either numbers or texts.

    Attributes:
        name: The normalized name.
        numbers: [row] the values of a numeric column, with NaN for a missing value.
        texts: [row] the values of a text column, with "" for a missing value.
    """

    name: ColumnName
    numbers: FloatArrayField = Field(default_factory=lambda: np.empty(0))
    texts: list[str] = []

    @property
    def values(self) -> ColumnValues:
        """[row] the texts if there are any, and otherwise the numbers."""
        return self.texts or self.numbers


class Table(ValidatedModel):
    """A table of people, jobs, candidates or decisions. `len(table)` is its row count.

    `Table.parse` also accepts `{column name: values}`, a list of rows as dictionaries, or a pandas data frame. A value
    of None is missing, and a list becomes its items joined by `;`.

    Attributes:
        columns: Columns of equal length, with distinct names.
    """

    columns: Annotated[list[Column], Field(max_length=MAX_COLUMNS)] = []

    @model_validator(mode="before")
    @classmethod
    def _convert_plain_data(cls, data: Any) -> Any:
        """Convert a list of rows, a mapping of columns or a data frame to the model's fields."""
        if isinstance(data, Sequence) and all(isinstance(row, Mapping) for row in data):
            names = dict.fromkeys(name for row in data for name in row)
            data = {name: [row.get(name) for row in data] for name in names}
        if not hasattr(data, "items") or list(data) == ["columns"]:
            return data
        return {"columns": [_build_column_fields(name, values) for name, values in data.items()]}

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        """Require distinct names, and in every column one value for each row."""
        row_count = len(self)
        names: set[str] = set()
        for column in self.columns:
            if column.name in names:
                raise ValueError(f"two columns are named {column.name!r}; rename one")
            names.add(column.name)
            if column.numbers.ndim != 1 or (column.texts and len(column.numbers)) or len(column.values) != row_count:
                raise ValueError(
                    f"give {column.name!r} either numbers or texts, one for each of the {row_count:,} rows"
                )
        return self

    def __len__(self) -> int:
        if not self.columns:
            return 0
        first_column = self.columns[0]
        return np.size(first_column.numbers) or len(first_column.texts)

    def to_dict(self) -> dict[str, ColumnValues]:
        """Return each column's values under its name. The values are shared, not copied."""
        return {column.name: column.values for column in self.columns}

    @classmethod
    def from_columns(cls, values_by_name: Mapping[str, ColumnValues]) -> Table:
        """Build a table without validation, from columns that have normalized names and equal lengths."""
        columns = []
        for name, values in values_by_name.items():
            if isinstance(values, list):
                columns.append(Column.model_construct(name=name, texts=values))
            else:
                columns.append(Column.model_construct(name=name, numbers=values))
        return cls.model_construct(columns=columns)


def _build_column_fields(name: object, raw_values: Any) -> dict[str, Any]:
    """Return the fields of a `Column`, which is numeric if every value is a number or None."""
    if isinstance(raw_values, str) or not hasattr(raw_values, "__iter__"):
        raise ValueError(f"give {name!r} a list, with a value for each row")
    if getattr(raw_values, "dtype", None) == np.float64:
        return {"name": name, "numbers": raw_values}
    values = raw_values.tolist() if hasattr(raw_values, "tolist") else list(raw_values)
    if all(value is None or _fits_float(value) for value in values):
        return {"name": name, "numbers": [nan if value is None else value for value in values]}
    return {"name": name, "texts": [_convert_value_to_text(value) for value in values]}


def _fits_float(value: object) -> bool:
    """Return whether `value` is a number, possibly NaN, that a float represents exactly."""
    return isinstance(value, int | float) and not abs(value) > _MAX_EXACT_INTEGER


def _convert_value_to_text(value: object) -> str:
    """Return a value as it would appear in a CSV file."""
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        return _LIST_SEPARATOR.join(map(_convert_value_to_text, value))
    if isinstance(value, float):
        return serialize_number(value)
    return str(convert_scalar_to_text(value))
