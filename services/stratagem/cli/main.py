"""The entry point: parses the command line, runs the command, and maps its outcome to an exit code."""

import errno
import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from io import TextIOWrapper

from stratagem.cli.app import UsageError, parse_command_line
from stratagem.cli.output import escape_control_characters

# Allocations between young collections. The imports of a command create many objects and no garbage.
_GC_THRESHOLD = 50_000
_WRITE_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


class ExitCode(IntEnum):
    """The exit status of the process."""

    SUCCESS = 0
    FAILURE = 1
    INVALID_INPUT = 2
    INFEASIBLE = 3
    INTERRUPTED = 130  # As a shell reports SIGINT.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code.

    Args:
        arguments: The command line without the program name. The default is `sys.argv[1:]`.
    """
    _configure_process()
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        command = parse_command_line(arguments)
    except UsageError as error:
        _print_error(str(error))
        return ExitCode.INVALID_INPUT
    return _run_command(command, arguments)


def _configure_process() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's log repeats our errors, less clearly.
    gc.set_threshold(_GC_THRESHOLD)


def _run_command(command: Callable[[], object], arguments: Sequence[str]) -> ExitCode:
    """Call `command`, parsed from `arguments`, and report an expected error in one line instead of a traceback."""
    try:
        command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:  # The reader has exited, as `head` does.
        _discard_output()
        return ExitCode.FAILURE
    except OSError as error:
        # The commands report the errors of their own files as `InvalidInput`, which leaves standard output.
        if error.filename or error.errno not in _WRITE_ERROR_NUMBERS:
            raise
        _discard_output()
        _print_error(f"the output cannot be written ({error.strerror}); redirect it to another file")
        return ExitCode.FAILURE
    except Exception as error:
        from stratagem.agent import StratagemError
        from stratagem.cli.field_flags import format_command_error

        if not isinstance(error, StratagemError):
            raise
        _print_error(format_command_error(error, arguments))
        return _classify_error(error)
    return ExitCode.SUCCESS


def _discard_output() -> None:
    """Redirect standard output after a failed write, so that the flush at exit does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _classify_error(error: Exception) -> ExitCode:
    """Return the exit code of a `StratagemError`."""
    from stratagem.agent import Exhausted, Infeasible, Overloaded, StratagemError, Unauthenticated, Unavailable

    is_internal = type(error) is StratagemError
    if is_internal or isinstance(error, Unavailable | Unauthenticated | Overloaded | Exhausted):
        return ExitCode.FAILURE
    return ExitCode.INFEASIBLE if isinstance(error, Infeasible) else ExitCode.INVALID_INPUT


def _print_error(message: str) -> None:
    print(escape_control_characters(f"error: {message}"), file=sys.stderr)
