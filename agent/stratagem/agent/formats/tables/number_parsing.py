"""Locale-independent parsing of a column of numbers, which may have digit grouping, a currency symbol or a unit.

The decimal mark ("." or ",") is inferred from the values that are valid under only one of the two conventions.
"""

import re
from collections.abc import Iterable
from math import nan
from typing import NamedTuple

from stratagem.agent.formats.tables.column_values import DIGIT_BY_BOOLEAN, NUMBER_PATTERN, normalize_text

_UNIT_SYMBOLS = "%$€£¥"
_QUANTITY_PATTERN = re.compile(
    r"(?P<sign>[+-]?)"
    r"(?P<prefix>[$€£¥]?) ?"
    r"(?P<numeral>\d[\d.,' ]*?(?:e[+-]?\d{1,3})?)"
    rf"(?P<suffix> ?[{_UNIT_SYMBOLS}]| [^\d\s][^\s]{{0,7}})?"  # A symbol, or a space and a short unit name.
)
_NUMERAL_PATTERN_BY_DECIMAL_MARK = {
    ".": re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[,' ]\d{3})+)(?:\.\d+)?(?:e[+-]?\d+)?"),
    ",": re.compile(r"(?:\d+|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d+)?(?:e[+-]?\d+)?"),
}


class ParsedNumbers(NamedTuple):
    """The result of parsing the distinct values of a column.

    Attributes:
        numbers: [value] the number, or NaN if the text is not one.
        ambiguous_value: The first text that has two interpretations, or "" if the column has none.
    """

    numbers: list[float]
    ambiguous_value: str


class _Quantity(NamedTuple):
    """The parts of a text such as `-$1,250.50` or `3 kg`. The unit is the prefix and the suffix together."""

    sign: str
    numeral: str
    unit: str


def detect_decimal_marks(texts: Iterable[str]) -> set[str]:
    """Return each decimal mark that is the only valid one for at least one of the texts."""
    decimal_marks = set()
    for text in texts:
        quantity = _split_quantity(normalize_text(text))
        valid_marks = _list_valid_decimal_marks(quantity.numeral) if quantity else []
        if len(valid_marks) == 1:
            decimal_marks.add(valid_marks[0])
    return decimal_marks


def parse_numbers(values: list[str], decimal_mark: str | None) -> ParsedNumbers:
    """Parse the values of one column as numbers. A percentage is divided by 100, and a Boolean is 0 or 1.

    Args:
        values: The column's distinct values, after `normalize_text`.
        decimal_mark: The file's decimal mark, or None to infer it from `values`.
    """
    quantities = [_split_quantity(value) for value in values]
    ambiguous_value = ""
    if not decimal_mark:
        detected_marks = detect_decimal_marks(value for value in values if "," in value or "." in value)
        decimal_mark = "," if detected_marks == {","} else "."
        if len(detected_marks) != 1:
            ambiguous_value = _find_ambiguous_value(values, quantities)
    unit = _find_column_unit([quantity.unit for quantity in quantities if quantity])
    numbers = [
        _parse_number(value, quantity, unit, decimal_mark) for value, quantity in zip(values, quantities, strict=True)
    ]
    return ParsedNumbers(numbers, ambiguous_value)


def _split_quantity(value: str) -> _Quantity | None:
    """Return the parts of a normalized text, or None if it does not have the form of a quantity."""
    match = _QUANTITY_PATTERN.fullmatch(value)
    if not match:
        return None
    sign, prefix, numeral, suffix = match.groups("")
    return _Quantity(sign, numeral, prefix + suffix)


def _list_valid_decimal_marks(numeral: str) -> list[str]:
    """Return the decimal marks under which `numeral` is well formed."""
    return [mark for mark, pattern in _NUMERAL_PATTERN_BY_DECIMAL_MARK.items() if pattern.fullmatch(numeral)]


def _find_ambiguous_value(values: list[str], quantities: list[_Quantity | None]) -> str:
    """Return the first value, such as `1,200`, whose comma may be a decimal mark or a group separator; else ""."""
    for value, quantity in zip(values, quantities, strict=True):
        if quantity and "," in quantity.numeral and len(_list_valid_decimal_marks(quantity.numeral)) > 1:
            return value
    return ""


def _find_column_unit(units: list[str]) -> str:
    """Return the unit that the column's numbers may have: the first one, if it is a symbol or all values have it."""
    first_unit = next(filter(None, units), "")
    if len(set(units)) > 1 and first_unit.strip() not in _UNIT_SYMBOLS:
        return ""
    return first_unit


def _parse_number(value: str, quantity: _Quantity | None, column_unit: str, decimal_mark: str) -> float:
    """Return the number that `value`, whose parts are `quantity`, denotes; NaN if there is none."""
    numeral_pattern = _NUMERAL_PATTERN_BY_DECIMAL_MARK[decimal_mark]
    if quantity and quantity.unit in ("", column_unit) and numeral_pattern.fullmatch(quantity.numeral):
        ungrouped_numeral = re.sub(rf"[^\de+\-{decimal_mark}]", "", quantity.numeral)
        number = float(quantity.sign + ungrouped_numeral.replace(",", "."))
        return number / 100 if value.endswith("%") else number
    literal = DIGIT_BY_BOOLEAN.get(value, value)
    return float(literal) if NUMBER_PATTERN.fullmatch(literal) else nan
