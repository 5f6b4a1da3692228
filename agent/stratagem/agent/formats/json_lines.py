"""Run events (reports and amendments) as JSON Lines: the input of `stratagem run`, and the format of run logs."""

import json
from pathlib import Path
from typing import Any

from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.input_files import read_file_bytes
from stratagem.agent.requests import Line, parse_run_event

_FORMAT_HINT = 'write one object on each line, like {"step": 1, "done": {}}'


def parse_json_line(line: bytes) -> Line:
    """Parse one line of UTF-8 JSON as a report or an amendment.

    Raises:
        InvalidInput: The line is not a JSON object, repeats a key, or is not a valid event.
    """
    try:
        value = json.loads(line, object_pairs_hook=_build_object)
    except (ValueError, RecursionError) as error:
        position = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidInput(f"the line is not JSON{position}; {_FORMAT_HINT}, in UTF-8") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"the line is not a JSON object; {_FORMAT_HINT}")
    return parse_run_event(value)


def serialize_run_event(event: Line) -> str:
    """Return a report or an amendment as one line of JSON, without its default values and without a newline."""
    return event.model_dump_json(exclude_defaults=True)


def load_run_log(path: str | Path) -> list[tuple[str, Line]]:
    """Load a run log, skipping blank lines.

    Returns:
        A `(source, event)` pair for each event, in which the source is `path:line`.

    Raises:
        InvalidInput: The file cannot be read, has an invalid line, or has no event.
    """
    log = []
    for line_number, line in enumerate(read_file_bytes(Path(path)).splitlines(), start=1):
        if not line.strip():
            continue
        source = f"{path}:{line_number}"
        try:
            log.append((source, parse_json_line(line)))
        except InvalidInput as error:
            raise error.with_source(source) from None
    if not log:
        raise InvalidInput("contains no reports; write a log with `stratagem simulate --log`", source=str(path))
    return log


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's entries as a dictionary. `json` itself would silently keep the last of a repeated key."""
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise InvalidInput("is given twice; keep one", (key,))
        entries[key] = value
    return entries
