"""The in-memory form of a table column, and the normalization and dictionary encoding of its text."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import isfinite
from unicodedata import normalize as normalize_unicode

import numpy as np

from stratagem.agent.runtime.arrays import Floats, Ints

type ColumnValues = Floats | list[str]  # [row]. A missing value is NaN or "".

NUMBER_PATTERN = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?")  # Matches normalized text.
DIGIT_BY_BOOLEAN = {"true": "1", "yes": "1", "false": "0", "no": "0"}

_MAX_EXACT_DIGITS = 15  # A float could not distinguish longer numerals, such as identifiers.


def normalize_text(text: str) -> str:
    """Return `text` in Unicode form NFKC, case-folded, trimmed, and with single spaces between its words."""
    return " ".join(normalize_unicode("NFKC", text).casefold().split())


def serialize_number(number: float) -> str:
    """Return the shortest text that parses back to `number`, without a final `.0`; "" if it is not finite."""
    return repr(number).removesuffix(".0") if isfinite(number) else ""


def convert_to_texts(column_values: ColumnValues) -> list[str]:
    """Return a column as text. A text column is returned as it is, not copied."""
    if isinstance(column_values, list):
        return column_values
    return [serialize_number(number) for number in column_values.tolist()]


@lru_cache(maxsize=4096)
def canonicalize_label(text: str) -> str:
    """Return the canonical form of a category, so that `Red` equals `red.`, and `1`, `1.0` and `Yes` are equal."""
    text = normalize_text(text).removesuffix(".")
    if len(text) <= _MAX_EXACT_DIGITS and NUMBER_PATTERN.fullmatch(text):
        return serialize_number(float(text))
    return DIGIT_BY_BOOLEAN.get(text, text)


def factorize_texts(texts: Sequence[str], normalize: Callable[[str], str] = str) -> tuple[list[str], Ints]:
    """Dictionary-encode a text column.

    Args:
        texts: [row] the column.
        normalize: Maps a text to its value. It is called once for each distinct text.

    Returns:
        The distinct values in order of first occurrence, and [row] the index of each text's value among them.
    """
    index_by_value: dict[str, int] = {}
    index_by_text = {}
    for text in dict.fromkeys(texts):
        index_by_text[text] = index_by_value.setdefault(normalize(text), len(index_by_value))
    return list(index_by_value), np.fromiter(map(index_by_text.__getitem__, texts), np.int64, len(texts))
