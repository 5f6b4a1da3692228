"""A CSV reader for spreadsheet exports, with any usual separator, decimal commas, a preamble and empty rows.

pandas tokenizes the rows below the detected header. This module infers the decimal mark and the column types, and
rejects any input that has more than one interpretation.
"""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.input_files import read_file_bytes
from stratagem.agent.formats.tables.column_values import ColumnValues
from stratagem.agent.formats.tables.csv_header import ENCODING_ERROR_MESSAGE, CsvHeader, detect_header
from stratagem.agent.formats.tables.number_parsing import detect_decimal_marks
from stratagem.agent.formats.tables.table import Table, normalize_column_name
from stratagem.agent.formats.tables.type_inference import ParsedColumn

MAX_CSV_BYTES = 2**30

_IDENTIFIER_COLUMNS = ("case", "person", "candidate", "job")
_DECIMAL_MARK_SAMPLE_SIZE = 1000  # Distinct values of each column.
_FOOTER_PATTERN = re.compile(r"(?:grand )?totals?:?|sum:?|```", re.IGNORECASE)
_LINE_END_PATTERN = re.compile(rb"\r\n|\r|\n|\Z")

type _DataFrame = Any  # pandas is imported lazily, since that is slow.
type _Series = Any


class CsvContent(NamedTuple):
    """The content of a CSV file.

    Attributes:
        columns: The values of each named column.
        decimal_mark: "." or ",", or None if the file's numbers do not determine it.
    """

    columns: dict[str, ColumnValues]
    decimal_mark: str | None


def load_table(path: str | Path) -> Table:
    """Load a CSV file of decisions, cases, people or jobs.

    The header is the row that has the most of the identifier columns `case`, `person`, `candidate` and `job`. Those
    stay text, as do categories and dates. Other columns become numbers. Column names are normalized, so that
    `Min Grade` is `min_grade`.

    Args:
        path: A UTF-8 file whose separator is a comma, a semicolon, a tab or a vertical bar.

    Raises:
        InvalidInput: The file is unreadable or malformed, or has an invalid or ambiguous number or date.
    """
    content = read_file_bytes(Path(path), MAX_CSV_BYTES)
    with _translate_parser_errors(str(path)):
        header = detect_header(content, _IDENTIFIER_COLUMNS, str(path))
        return Table.from_columns(_read_body(content, header, _IDENTIFIER_COLUMNS, str(path)).columns)


def load_text_columns(path: str | Path, expected_names: Collection[str] = ()) -> CsvContent:
    """Load a CSV file with every column as text, under its name as it is in the file.

    Args:
        path: The file.
        expected_names: Column names that help to identify the header.

    Raises:
        InvalidInput: The file is unreadable or malformed.
    """
    content = read_file_bytes(Path(path), MAX_CSV_BYTES)
    with _translate_parser_errors(str(path)):
        header = detect_header(content, [normalize_column_name(name) for name in expected_names], str(path))
        body = _read_body(content, header, [name for name in header.names if name], str(path))
    original_names = dict(zip(header.names, header.original_names, strict=True))
    columns = {original_names[name].strip(): values for name, values in body.columns.items()}
    return CsvContent(columns, body.decimal_mark)


@contextmanager
def _translate_parser_errors(source: str) -> Iterator[None]:
    """Convert the decoding and tokenizing errors that the block raises to `InvalidInput`."""
    from pandas.errors import ParserError

    try:
        yield
    except UnicodeDecodeError:
        raise InvalidInput(ENCODING_ERROR_MESSAGE, source=source) from None
    except (ParserError, csv.Error) as error:
        message = str(error).rpartition("error: ")[2].strip()
        message = re.sub(r"Expected \d+ fields in (line \d+).*", r"\1 has more cells than the header", message)
        raise InvalidInput(f"{message}; check its quotes and separators", source=source) from None


def _read_body(content: bytes, header: CsvHeader, text_columns: Collection[str], source: str) -> CsvContent:
    """Return the rows below the header, by normalized column name. `text_columns` are exempt from type inference."""
    frame = _read_data_frame(content, header, text_columns)
    decimal_marks = _detect_decimal_marks_in_text(frame)
    if decimal_marks == {","} and header.separator != ",":
        # Then a point separates thousands, and pandas has misread a value such as 1.234.
        frame = _read_data_frame(content, header, header.names)
    elif _has_fractional_numbers(frame):
        decimal_marks.add(".")
    decimal_mark = decimal_marks.pop() if len(decimal_marks) == 1 else None

    line_numbers = frame.index + header.line_count + 1  # [row]
    if len(frame) > 1 and _ends_with_footer(frame):
        message = "the last row is a total or an end marker, not data; remove it"
        raise InvalidInput(message, source=f"{source}:{line_numbers[-1]}")
    columns: dict[str, ColumnValues] = {}
    for index, name in enumerate([*header.names, ""]):
        series = frame.pop(index)
        if name in columns:
            raise InvalidInput(f"two columns are named {name!r}; rename one", source=f"{source}:{header.line_count}")
        if name:
            columns[name] = _convert_column(series, name, name in text_columns, decimal_mark, source, line_numbers)
        elif index > 0 and series.notna().any():  # An unnamed first column is a data frame's index.
            message = f"column {index + 1} has a value and no name; name it, or check this row's separators"
            raise InvalidInput(message, source=f"{source}:{line_numbers[series.notna().argmax()]}")
    if not len(line_numbers):
        raise InvalidInput("has no rows below its header; add some", source=source)
    return CsvContent(columns, decimal_mark)


def _convert_column(
    series: _Series, name: str, is_text: bool, decimal_mark: str | None, source: str, line_numbers: Any
) -> ColumnValues:
    """Return a column as numbers if it is numeric, and otherwise as text. Dates are validated, and stay text."""
    if _is_numeric(series):
        numbers: ColumnValues = series.to_numpy(np.float64)
        return numbers
    texts: list[str] = series.fillna("").astype(str).tolist()
    if is_text:
        return texts
    column = ParsedColumn(texts, decimal_mark)
    if column.is_categorical:
        return texts
    numbers = column.require_numbers(lambda row: f"{source}:{line_numbers[row]}: {name}")
    return texts if column.are_dates else numbers


def _detect_decimal_marks_in_text(frame: _DataFrame) -> set[str]:
    """Return the decimal marks in the columns that pandas left as text, and that are not categorical."""
    decimal_marks: set[str] = set()
    for _, series in frame.items():
        if _is_numeric(series):
            continue
        sample = [str(value) for value in series.dropna().unique()[:_DECIMAL_MARK_SAMPLE_SIZE]]
        if not ParsedColumn(sample).is_categorical:
            decimal_marks |= detect_decimal_marks(sample)
    return decimal_marks


def _has_fractional_numbers(frame: _DataFrame) -> bool:
    """Return whether pandas, which assumes a decimal point, has parsed any value as a non-integer."""
    return any((series.dropna() % 1).any() for _, series in frame.items() if series.dtype.kind == "f")


def _ends_with_footer(frame: _DataFrame) -> bool:
    """Return whether the last row starts with a label such as `Total` that no other row has in that column."""
    last_row = frame.iloc[-1].dropna()
    label = last_row.iloc[0]
    return bool(_FOOTER_PATTERN.fullmatch(str(label).strip()) and (frame[last_row.index[0]] == label).sum() == 1)


def _is_numeric(series: _Series) -> bool:
    """Return whether pandas has parsed the column as Booleans or as numbers, none of which is infinite."""
    return series.dtype.kind in "iufb" and not np.isinf(series).any()


def _clear_leading_lines(content: bytes, line_count: int) -> bytes:
    """Return `content` with its first `line_count` lines emptied, so that later lines keep their numbers."""
    *_, line_end = islice(_LINE_END_PATTERN.finditer(content), line_count)
    return b"\n" * line_count + memoryview(content)[line_end.end() :]


def _read_data_frame(content: bytes, header: CsvHeader, text_columns: Collection[str]) -> _DataFrame:
    """Tokenize the rows below the header.

    Returns:
        A frame without the empty rows, whose index counts rows from the header. Its columns are labeled by position,
        and one extra column absorbs a trailing separator.
    """
    import pandas as pd

    frame = pd.read_csv(
        # The header is cleared, because `skiprows` has separate quoting rules, which ignore `skipinitialspace`.
        BytesIO(_clear_leading_lines(content, header.line_count).replace(b"\0", b"")),
        sep=header.separator,
        skiprows=header.line_count,
        names=range(len(header.names) + 1),
        dtype={index: object for index, name in enumerate(header.names) if name in text_columns},
        encoding="utf-8-sig",
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
    )
    if not isinstance(frame.index, pd.RangeIndex):  # pandas has taken the surplus cells of the first row as an index.
        raise pd.errors.ParserError(f"line {header.line_count + 1} has more cells than the header")
    return frame.dropna(how="all")
