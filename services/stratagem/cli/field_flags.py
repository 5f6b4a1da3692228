"""Rewrites an error about a request field as one about the flag that supplied the field."""

from collections.abc import Sequence

from stratagem.agent.errors import StratagemError, format_field_path

# Any other field has the flag of its own name: `change_penalty` has `--change-penalty`.
_FLAG_BY_FIELD = {
    "default_capacity": "--capacity",
    "events": "--event",
    "level": "--require",
    "nodes": "--node",
    "run_id": "--id",
    "topics": "--only",
}
_ENCLOSING_FIELDS = ("settings", "training")  # Their own fields have the flags.
_OVERRIDE_FLAGS = ("--set", "--initial")  # The source of their errors is a label such as "set budget".


def format_command_error(error: StratagemError, arguments: Sequence[str]) -> str:
    """Return the text of `error`, with the flag in place of the field if `arguments` contain that flag."""
    given_flags = {argument.partition("=")[0] for argument in arguments}
    source = str(error).removesuffix(str(error.with_source(""))).removesuffix(": ")
    if source:
        keyword, _, override_path = source.partition(" ")
        if override_path and f"--{keyword}" in given_flags.intersection(_OVERRIDE_FLAGS):
            return _format_override_error(error, f"--{keyword}", override_path)
        return str(error)
    keys = [key for key in error.field_path if isinstance(key, str)]
    if keys and keys[0] in _ENCLOSING_FIELDS:
        keys = keys[1:]
    if not keys:
        return str(error)
    flag = _FLAG_BY_FIELD.get(keys[0], "--" + keys[0].replace("_", "-"))
    if flag not in given_flags:
        return str(error)
    return f"{' '.join([flag, *keys[1:]])}: {error.message}"


def _format_override_error(error: StratagemError, flag: str, override_path: str) -> str:
    """Name the override, and also the field unless that would repeat `override_path`."""
    field = format_field_path(error.field_path)
    if override_path.startswith(field) or field.endswith(f".{override_path}"):
        return f"{flag} {override_path}: {error.message}"
    return f"{flag} {override_path}: {field}: {error.message}"
