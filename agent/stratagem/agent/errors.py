"""The exception hierarchy. Each class has a stable `code`, by which an error crosses a process boundary."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar, Self

FieldPath = tuple[str | int, ...]
"""The keys and list indices that lead to a value in a document, such as `("goals", 0, "node")`."""

_MAX_LISTED_NAME_COUNT = 8
_MAX_SHOWN_NAME_LENGTH = 100  # Characters.
_PATH_SEGMENT_PATTERN = re.compile(r"\[(?P<index>\d+)\]|(?P<key>[^.\[]+)")


class StratagemError(Exception):
    """The base class of all errors. An operation that raises one has changed nothing.

    `str(error)` is `source: field path: message`, without the parts that are empty.

    Args:
        message: What is wrong, with the offending value and the fix.
        field_path: The field that the error is about, if any.
        source: The file, or the file and line, that holds the field.

    Attributes:
        code: The error's stable name, which is also the reason in a gRPC status.
        message: The `message` argument.
        field_path: The `field_path` argument, such as `("goals", 0, "node")`.
    """

    code: ClassVar[str] = "INTERNAL"

    def __init__(self, message: str, field_path: FieldPath = (), source: str = "") -> None:
        parts = (source, format_field_path(field_path), message)
        super().__init__(": ".join(part for part in parts if part))
        self.message = message
        self.field_path = field_path
        self._source = source

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.message, self.field_path, self._source)

    def with_source(self, source: str) -> Self:
        """Return a copy that names `source`, such as `mission.yaml:12`, as its location."""
        return type(self)(self.message, self.field_path, source)


class InvalidInput(StratagemError):
    """A mission, plan, report or setting is malformed or exceeds a size limit."""

    code = "INVALID_ARGUMENT"


class Infeasible(StratagemError):
    """No plan satisfies the mission's limits, chance constraints or evidence."""

    code = "INFEASIBLE"


class OutOfTurn(StratagemError):
    """A report is out of step order: it is for a future step, or it completes a step a second time."""

    code = "OUT_OF_TURN"


class Contradiction(StratagemError):
    """A report contradicts an earlier report of the same run."""

    code = "CONTRADICTION"


class ImpossibleObservation(StratagemError):
    """The observations have probability 0 under the model."""

    code = "IMPOSSIBLE_OBSERVATION"


class TooFewDecisions(StratagemError):
    """An advisor has too few recorded decisions to train a model."""

    code = "TOO_FEW_DECISIONS"


class NotFound(StratagemError):
    """The run, advisor or ranking does not exist."""

    code = "NOT_FOUND"


class AlreadyExists(StratagemError):
    """The id belongs to a run of another mission, or the name to an advisor with other rules."""

    code = "ALREADY_EXISTS"


class Conflict(StratagemError):
    """A concurrent writer changed the run or the advisor first. The request can be retried."""

    code = "CONFLICT"


class Cancelled(StratagemError):
    """The caller cancelled the request before a run's decision or a trained model was ready."""

    code = "CANCELLED"


class Unavailable(StratagemError):
    """The service or its store cannot be reached."""

    code = "UNAVAILABLE"


class Unauthenticated(StratagemError):
    """The service does not accept the caller's credentials."""

    code = "UNAUTHENTICATED"


class Overloaded(StratagemError):
    """The service is at its concurrency limit. The request can be retried."""

    code = "OVERLOADED"


class Exhausted(StratagemError):
    """The store is full, the tenant has reached its quota of runs, or a message exceeds the size limit."""

    code = "EXHAUSTED"


def format_field_path(field_path: FieldPath) -> str:
    """Return a field path as text, such as `goals[0].node`."""
    segments = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in field_path)
    return "".join(segments).removeprefix(".")


def restore_error(code: str, text: str, field: str = "") -> StratagemError:
    """Rebuild an error that another process raised.

    Args:
        code: Its `code`. An unknown code gives the base class.
        text: Its `str`.
        field: Its formatted field path, if it has one.
    """
    class_by_code = {error_class.code: error_class for error_class in StratagemError.__subclasses__()}
    error_class = class_by_code.get(code, StratagemError)
    field_path = tuple(segment["key"] or int(segment["index"]) for segment in _PATH_SEGMENT_PATTERN.finditer(field))
    prefix = f"{format_field_path(field_path)}: "
    if field_path and text.startswith(prefix):
        return error_class(text.removeprefix(prefix), field_path)
    return error_class(text)


def format_unknown_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return the message for an unknown name, with the closest known name or else a list of them.

    Args:
        kind: What the name should refer to, such as "node".
        name: The unknown name.
        known_names: The valid names.
    """
    name = name[:_MAX_SHOWN_NAME_LENGTH]
    name_by_casefold = {known_name.casefold(): known_name for known_name in known_names}
    if not name_by_casefold:
        return f"no {kind} {name!r}; none is declared"
    if matches := get_close_matches(name.casefold(), name_by_casefold, n=1):
        return f"no {kind} {name!r}; did you mean {name_by_casefold[matches[0]]!r}?"
    listed_names = list(name_by_casefold.values())[:_MAX_LISTED_NAME_COUNT]
    if len(name_by_casefold) > _MAX_LISTED_NAME_COUNT:
        listed_names.append("…")
    return f"no {kind} {name!r}; use one of: {', '.join(listed_names)}"
