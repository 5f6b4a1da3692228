"""Writes results to the terminal and to files, and escapes the names in them, which come from untrusted input."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from io import StringIO
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from pydantic import BaseModel

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # C0 and C1, except the line feed.
# The start of a text that a spreadsheet would evaluate. A signed number is not a formula.
_FORMULA_PATTERN = re.compile(r"[=@\t\r]|[+-](?![\d.]+$)")
_CSV_SIGNIFICANT_DIGITS = 9


def escape_control_characters(text: str) -> str:
    """Replace control characters by backslash escapes, so that a name cannot inject terminal commands."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_result[Result: BaseModel](result: Result, as_json: bool, format_result: Callable[[Result], str]) -> None:
    """Print `result` as one line of JSON, or else as the text that `format_result` returns for it."""
    print(result.model_dump_json() if as_json else format_result(result))


def write_file(path: str | Path, content: str | bytes, *, may_overwrite: bool) -> None:
    """Write bytes, or text as UTF-8.

    Raises:
        InvalidInput: If the file cannot be written, or exists and `may_overwrite` is false.
    """
    from stratagem.agent import InvalidInput

    mode = "w" if may_overwrite else "x"
    try:
        if isinstance(content, bytes):
            with Path(path).open(mode + "b") as binary_file:
                binary_file.write(content)
        else:
            with Path(path).open(mode, encoding="utf-8") as text_file:
                text_file.write(content)
    except OSError as error:
        raise InvalidInput(f"cannot be written ({error.strerror}); name another file", source=str(path)) from None


def validate_output_file(path: str | Path) -> None:
    """Raise `InvalidInput` unless `path` can be opened for writing, before a long computation. No file is changed."""
    from stratagem.agent import InvalidInput

    file = Path(path)
    if file.is_fifo():  # Closing it would end its reader's input.
        return
    is_new = not file.exists()
    try:
        file.open("ab").close()
        if is_new:
            file.resolve().unlink()
    except OSError as error:
        message = f"cannot be written ({error.strerror}); name a file in a writable directory"
        raise InvalidInput(message, source=str(path)) from None


def write_file_with_fallback(path: str, content: bytes) -> None:
    """Write the result of a long computation to `path`, replacing any file there.

    Raises:
        InvalidInput: If `path` cannot be written. The message names a temporary file that holds `content` instead.
    """
    from stratagem.agent import InvalidInput

    try:
        write_file(path, content, may_overwrite=True)
    except InvalidInput as error:
        try:
            with NamedTemporaryFile(prefix="stratagem-", suffix=f"-{Path(path).name}", delete=False) as fallback_file:
                fallback_file.write(content)
        except OSError:
            raise error from None
        raise InvalidInput(f"{error.message}. The result is in {fallback_file.name}", source=path) from None


def reject_input_as_output(output_file: str, input_files: Iterable[str | None]) -> None:
    """Check that writing `output_file` would not destroy one of the `input_files` that were given.

    Raises:
        InvalidInput: If it resolves to the same path as one of them.
    """
    from stratagem.agent import InvalidInput

    if any(Path(output_file).resolve() == Path(input_file).resolve() for input_file in input_files if input_file):
        raise InvalidInput("is also an input, and would be overwritten; name another file", source=output_file)


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` as CSV that is safe to print and to open in a spreadsheet."""
    csv.writer(file, lineterminator="\n").writerows(map(_format_csv_value, row) for row in rows)


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return the text that `write_csv` writes for `rows`."""
    buffer = StringIO()
    write_csv(buffer, rows)
    return buffer.getvalue()


def _format_csv_value(value: object) -> object:
    """Round a float, and neutralize formula injection and control characters in a text."""
    if isinstance(value, float):
        return f"{value:.{_CSV_SIGNIFICANT_DIGITS}g}"
    if not isinstance(value, str):
        return value
    escaped = escape_control_characters(value)
    return f"'{escaped}" if _FORMULA_PATTERN.match(value) else escaped
