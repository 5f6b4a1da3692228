"""Translates Cyclopts' exceptions into messages that give the flag, the offending value and the fix."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

from cyclopts import Argument, CycloptsError, exceptions

from stratagem.cli.commands.advisor_options import MULTI_VALUE_FLAGS

_MIN_SIMILARITY = 0.7  # The `difflib` ratio from which a name is suggested.


def format_usage_error(error: CycloptsError, tokens: Sequence[str], command_names: Collection[str]) -> str:
    """Return the message for `error`, without a final period.

    Args:
        error: The exception from parsing.
        tokens: The command line.
        command_names: The commands that are valid where parsing stopped.
    """
    match error:
        case exceptions.UnknownCommandError(unused_tokens=[name, *_]):
            return _format_unknown_command(name, command_names)
        case exceptions.UnknownOptionError():
            return _format_unknown_option(error)
        case exceptions.UnusedCliTokensError(unused_tokens=[token, *_]):
            return f"unexpected argument {token!r}; remove it, or put its flag before it"
        case exceptions.MissingArgumentError(argument=Argument() as argument):
            return _format_missing_argument(argument, tokens)
        case exceptions.CoercionError() | exceptions.ValidationError() if error.argument is not None:
            return _format_invalid_value(error, error.argument)
        case exceptions.ValidationError():
            return error.exception_message.lower() + "; give only one"  # The only validator of a group.
    return str(error).removesuffix(".")


def _find_similar_name(text: str, names: Collection[str]) -> str | None:
    """Return the shortest name that starts with `text`, or else the most similar name, if there is one."""
    completions = sorted((name for name in names if text and name.startswith(text)), key=len)
    return next(iter(completions or get_close_matches(text, names, n=1, cutoff=_MIN_SIMILARITY)), None)


def _is_option(argument: Argument) -> bool:
    return argument.field_info.kind is argument.field_info.KEYWORD_ONLY


def _format_unknown_command(name: str, command_names: Collection[str]) -> str:
    if name.startswith("-"):
        return f"expected a command, got the option {name}; use one of: {', '.join(command_names)}"
    if similar_name := _find_similar_name(name, command_names):
        return f"no command {name!r}; did you mean {similar_name!r}?"
    return f"no command {name!r}; use one of: {', '.join(command_names)}"


def _format_unknown_option(error: exceptions.UnknownOptionError) -> str:
    flag, _, _ = (error.token.keyword or error.token.value).partition("=")
    name = flag.lstrip("-")
    option_names = []
    for argument in error.argument_collection:
        argument_name = argument.name.lstrip("-")
        if not _is_option(argument):
            if argument_name.partition(".")[0].lower() == name:
                return f"no option {flag}; give {argument_name} without a flag"
        elif argument.name.startswith("--"):
            option_names.append(argument_name)
    if similar_name := _find_similar_name(name, option_names):
        return f"no option {flag}; did you mean --{similar_name}?"
    return f"no option {flag}"


def _format_missing_argument(argument: Argument, tokens: Sequence[str]) -> str:
    if _is_option(argument):
        return f"{argument.name} requires a value" if argument.name in tokens else f"{argument.name} is required"
    message = f"{argument.name} is required"
    for flag in MULTI_VALUE_FLAGS:
        if flag in tokens:
            return f"{message}; {_format_multi_value_hint(flag)}"
    return message


def _format_invalid_value(error: CycloptsError, argument: Argument) -> str:
    values = [token.value for token in argument.tokens]
    choices = argument.get_choices() or ()
    for value in values:
        if choices and value not in choices:
            return f"{argument.name}: must be one of {', '.join(choices)}, got {value!r}"
    reason = error.exception_message if isinstance(error, exceptions.ValidationError) else error.msg
    if not reason:
        return f"{argument.name}: invalid value {' '.join(values)!r}"
    message = f"{argument.name}: {str(reason).removesuffix('.')}"
    if argument.name in MULTI_VALUE_FLAGS and len(values) > 1:
        message += f"; {_format_multi_value_hint(argument.name)}"
    return message


def _format_multi_value_hint(flag: str) -> str:
    return f"{flag} consumes every value up to the next option, so put the arguments before it"
