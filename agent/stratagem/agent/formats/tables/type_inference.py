"""Type inference for a text column: it is numeric, a column of dates, or categorical."""

from collections.abc import Callable
from math import nan

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.tables.column_values import factorize_texts, normalize_text
from stratagem.agent.formats.tables.date_parsing import contains_dates, parse_dates
from stratagem.agent.formats.tables.number_parsing import parse_numbers
from stratagem.agent.model.schema.size_limits import MAX_QUOTED_LENGTH
from stratagem.agent.runtime.arrays import Floats

type RowLocator = Callable[[int], str]  # Maps a row index to the source of an error, such as "data.csv:7: pay".

NONE_LABEL = "none"  # A category among integer codes, as in none, 1, 2. Among other numbers it is a missing value.

_MISSING_NUMBER_MARKERS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", NONE_LABEL, "-", "?"})
_MAX_CODE_COUNT = 12  # So few distinct integers beside some text, as in 1, 2, 3, "4+", are codes of categories.
_CODE_MAGNITUDE_LIMIT = 1000  # Exclusive, for the codes beside `NONE_LABEL`.
_MIN_ROWS_PER_INVALID_ROW = 3  # A numeric column has at most one invalid value in so many non-missing rows.


class ParsedColumn:
    """A text column, parsed as numbers or as dates. Each distinct value is parsed once.

    A value is *missing* if it is empty or a marker such as `NA`, and *invalid* if it is neither missing nor parsable.

    Args:
        texts: [row] the column.
        decimal_mark: The file's decimal mark, "." or ","; or None to infer it from the column.

    Attributes:
        are_dates: Whether the values were parsed as dates. A date's number is its days since 1970.
    """

    def __init__(self, texts: list[str], decimal_mark: str | None = None) -> None:
        self._texts = texts
        self._values, self._value_indices = factorize_texts(texts, normalize_text)
        self.are_dates = contains_dates(self._values)
        parsed = parse_dates(self._values) if self.are_dates else parse_numbers(self._values, decimal_mark)
        self._ambiguous_value = parsed.ambiguous_value
        # These three arrays are indexed by [distinct value].
        self._numbers = np.array(parsed.numbers, np.float64)
        self._is_missing = np.array([value in _MISSING_NUMBER_MARKERS for value in self._values], np.bool_)
        self._is_invalid = ~(np.isfinite(self._numbers) | self._is_missing)

    @property
    def is_categorical(self) -> bool:
        """Whether the values are categories, as opposed to numbers or dates with at most a few invalid values."""
        valid_numbers = self._numbers[np.isfinite(self._numbers)]
        if not len(valid_numbers):
            return True
        are_codes = len(valid_numbers) <= _MAX_CODE_COUNT and not (valid_numbers % 1).any() and not self.are_dates
        if are_codes and NONE_LABEL in self._values and (np.abs(valid_numbers) < _CODE_MAGNITUDE_LIMIT).all():
            return True
        invalid_row_count = int(self._is_invalid[self._value_indices].sum())
        if are_codes:
            return invalid_row_count > 0
        present_row_count = int((~self._is_missing[self._value_indices]).sum())
        return invalid_row_count * _MIN_ROWS_PER_INVALID_ROW > present_row_count

    @property
    def numbers(self) -> Floats:
        """[row] the numbers, with NaN for a missing or invalid value."""
        return np.where(self._is_invalid, nan, self._numbers)[self._value_indices]

    def require_numbers(self, locate_row: RowLocator) -> Floats:
        """Return [row] the numbers, with NaN for a missing value.

        Raises:
            InvalidInput: A value is invalid or ambiguous. The error's source is `locate_row(its row)`.
        """
        if self._is_invalid.any():
            row = int(self._is_invalid[self._value_indices].argmax())
            expected_type = "date" if self.are_dates else "number"
            text = self._texts[row][:MAX_QUOTED_LENGTH]
            message = f"{text!r} is not a {expected_type}; correct it, or leave the cell empty"
            raise InvalidInput(message, source=locate_row(row))
        self.check_unambiguous(locate_row)
        return self.numbers

    def check_unambiguous(self, locate_row: RowLocator) -> None:
        """Raise `InvalidInput`, located by `locate_row`, if a number or a date has two interpretations."""
        if not self._ambiguous_value:
            return
        row = int((self._value_indices == self._values.index(self._ambiguous_value)).argmax())
        example = "dates like 2024-01-31" if self.are_dates else "numbers like 1234.5"
        raise InvalidInput(f"{self._ambiguous_value!r} is ambiguous; write {example}", source=locate_row(row))
