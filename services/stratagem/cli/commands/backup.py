"""The `backup` command."""

import signal
import sys
from types import FrameType
from typing import Annotated, NoReturn

from cyclopts import Parameter

from stratagem.cli.options import FileName

_SIGNAL_EXIT_CODE_BASE = 128  # A shell reports termination by a signal as this plus the signal's number.


def copy_store(
    source: Annotated[FileName, Parameter("STORE", help="An SQLite file, or a postgresql:// URL.")],
    target: Annotated[FileName, Parameter("OUT", help="A new file, or an empty PostgreSQL database.")],
    /,
) -> None:
    """Copy a consistent snapshot of a store, even while it is in use."""
    from stratagem.services.stores.backup import back_up_store

    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        back_up_store(source, target)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    print("The copy is complete.", file=sys.stderr)


def _exit_on_signal(signal_number: int, _: FrameType | None) -> NoReturn:
    """Raise `SystemExit`, which unwinds the stack and so deletes the temporary file. The default action would not."""
    sys.exit(_SIGNAL_EXIT_CODE_BASE + signal_number)
