"""The schema of a mission's `sets`: named lists of members with attributes. `set_expansion` applies them."""

import re
from collections.abc import Mapping, Sized
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from stratagem.agent.errors import InvalidInput
from stratagem.agent.model.schema import size_limits
from stratagem.agent.validation import Name, ValidatedModel

_RANGE_PATTERN = re.compile(r"\s*(?P<first>\d{1,9})\s*\.\.\s*(?P<last>\d{1,9})\s*")
_PLACEHOLDER_SYNTAX = frozenset("<>.")


class Member(ValidatedModel):
    """A member of a set."""

    name: Name
    """The text that replaces the set's placeholder."""
    attributes: dict[Name, Any] = {}
    """The values that placeholders such as `<line.homes>` refer to."""


def _parse_member_range(value: object) -> object:
    """Return a `range` for text such as `1..20`, and any other value unchanged."""
    if isinstance(value, str) and (match := _RANGE_PATTERN.fullmatch(value)):
        return range(int(match["first"]), int(match["last"]) + 1)
    return value


def _normalize_members(value: object) -> object:
    """Convert a list of names, a range, or a mapping from names to attributes into a list of `Member` inputs."""
    value = _parse_member_range(value)
    if isinstance(value, Mapping):
        return [{"name": name, "attributes": attributes} for name, attributes in value.items()]
    if not isinstance(value, list | tuple | range):
        raise ValueError("write [a, b], 1..20 or {a: {attribute: value}}")
    if len(value) > size_limits.MAX_SET_MEMBERS:
        raise ValueError(f"has more than {size_limits.MAX_SET_MEMBERS:,} members; split the mission")
    return [member if isinstance(member, Mapping | Member) else {"name": member} for member in value]


_MembersInput = str | list[Name | Member] | dict[Name, dict[Name, Any] | None]
Members = Annotated[
    list[Member],
    Field(min_length=1, max_length=size_limits.MAX_SET_MEMBERS),
    BeforeValidator(_normalize_members, json_schema_input_type=_MembersInput),
]


class _SetsSection(ValidatedModel):
    """The `sets` key alone, which must be validated before the rest of a mission can be expanded."""

    sets: dict[Name, Members] = {}


def parse_sets(value: object) -> dict[str, list[Member]]:
    """Return the members of each set, given the unvalidated value of a mission's `sets`.

    Raises:
        InvalidInput: If a set is malformed or a size limit is exceeded.
    """
    _validate_total_member_count(value)
    try:
        sets = _SetsSection.parse({"sets": value}).sets
    except InvalidInput as error:
        # The path below the set's name refers to the normalized list, which the document may not contain.
        raise InvalidInput(error.message, error.field_path[:2]) from None
    for name, members in sets.items():
        if not _PLACEHOLDER_SYNTAX.isdisjoint(name):
            raise InvalidInput("a set's name cannot contain `<`, `>` or `.`; rename it", ("sets", name))
        if len({member.name for member in members}) < len(members):
            raise InvalidInput("a member is listed twice; use distinct names", ("sets", name))
    return sets


def _validate_total_member_count(sets: object) -> None:
    """Raise `InvalidInput` if the unvalidated `sets` have too many members, without expanding their ranges."""
    if not isinstance(sets, Mapping):
        return
    sizes = [len(members) for members in map(_parse_member_range, sets.values()) if isinstance(members, Sized)]
    # A single set that is too large gets its own error.
    member_count = sum(min(size, size_limits.MAX_SET_MEMBERS) for size in sizes)
    if member_count > size_limits.MAX_TOTAL_SET_MEMBERS:
        message = f"have more than {size_limits.MAX_TOTAL_SET_MEMBERS:,} members in total; split the mission"
        raise InvalidInput(message, ("sets",))
