"""Detection of a CSV file's separator and header row, which may follow a title or other preamble.

Each of the first rows, split at each possible separator, is a candidate, and the best-scoring candidate wins.
"""

import csv
from collections.abc import Collection, Iterator
from io import StringIO
from itertools import islice
from typing import NamedTuple

from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.tables.table import MAX_COLUMNS, normalize_column_name

ENCODING_ERROR_MESSAGE = "is not UTF-8 text; save it as `CSV UTF-8`"

_SEPARATORS = ",;\t|"
_SAMPLE_BYTES = 100_000
_SAMPLE_ROWS = 30
_UTF16_PROBE_LENGTH = 10  # UTF-16 text has a NUL among so many first characters.


class CsvHeader(NamedTuple):
    """A header row.

    Attributes:
        separator: The character between its cells.
        line_count: The number of physical lines up to its end. A quoted cell may span several.
        names: [column] the normalized names; "" for an unnamed column.
        original_names: [column] the names as they are in the file.
    """

    separator: str
    line_count: int
    names: list[str]
    original_names: list[str]

    @property
    def width(self) -> int:
        """The number of named columns after the first, which is unnamed if it is a data frame's index."""
        return sum(1 for name in self.names[1:] if name)


class _HeaderScore(NamedTuple):
    """The evidence that a row is the header, in descending order of importance."""

    expected_name_count: int
    alphabetic_name_count: int
    width: int


def detect_header(content: bytes, expected_names: Collection[str], source: str) -> CsvHeader:
    """Return the header of a CSV file.

    Args:
        content: The file.
        expected_names: Normalized column names that the header probably contains.
        source: The file's name in error messages.

    Raises:
        InvalidInput: The file is empty, is in UTF-16, or has too many columns.
    """
    sample = content[:_SAMPLE_BYTES].decode("utf-8-sig", "ignore")
    if "\0" in sample[:_UTF16_PROBE_LENGTH]:
        raise InvalidInput(ENCODING_ERROR_MESSAGE, source=source)
    candidates = list(_iterate_candidates(sample))
    if not candidates:
        raise InvalidInput("is empty; give a header and some rows", source=source)
    best = max(candidates, key=lambda candidate: _score_candidate(candidate, expected_names))
    if len(best.names) > MAX_COLUMNS:
        raise InvalidInput(f"has {len(best.names):,} columns; use at most {MAX_COLUMNS}", source=source)
    if _score_candidate(best, expected_names).expected_name_count:
        return best
    # Without an expected name, a row of categories can outscore the header. So take the first row that is as wide.
    return next(row for row in candidates if row.separator == best.separator and row.width >= best.width)


def _iterate_candidates(sample: str) -> Iterator[CsvHeader]:
    """Yield the non-blank rows at the start of `sample`, for each separator in turn."""
    for separator in _SEPARATORS:
        reader = csv.reader(StringIO(sample, newline=None), delimiter=separator, skipinitialspace=True)
        for row in islice(reader, _SAMPLE_ROWS):
            if any(cell.strip() for cell in row):
                yield CsvHeader(separator, reader.line_num, [normalize_column_name(cell) for cell in row], row)


def _score_candidate(candidate: CsvHeader, expected_names: Collection[str]) -> _HeaderScore:
    return _HeaderScore(
        expected_name_count=len(set(candidate.names).intersection(expected_names)),
        alphabetic_name_count=sum(name[:1].isalpha() for name in candidate.names),
        width=candidate.width,
    )
