"""The `serve` command. Its options are generated from `ServerSettings`, so `app` imports this module on demand."""

import inspect
import signal
import sys
from threading import Event
from typing import Annotated

from cyclopts import Parameter

from stratagem.cli.options import FileName
from stratagem.services.server.config import ServerSettings, SettingSpec, list_setting_specs

# A decision releases the GIL at each kernel call, and by default could wait 5 ms to get it back.
_GIL_SWITCH_INTERVAL_SECONDS = 0.0005
_SIGNAL_POLL_SECONDS = 1  # On Windows, Ctrl-C does not interrupt a wait without a timeout.


def run_service(**flags: str | bool | None) -> None:
    """Start the gRPC service."""
    from stratagem.agent.advisor.models.tree_ensemble import load_kernel
    from stratagem.cli.context import warm_up_process
    from stratagem.services.server.lifecycle import run_server
    from stratagem.services.server.telemetry import configure_json_logging

    settings = ServerSettings.from_flags(flags)
    configure_json_logging(settings.log_level)
    load_kernel()
    warm_up_process()
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    stop_requested = Event()
    with run_server(settings) as address:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_requested.set())
        print(f"listening on {address}", flush=True)
        while not stop_requested.wait(_SIGNAL_POLL_SECONDS):
            pass


def _declare_option(spec: SettingSpec) -> inspect.Parameter:
    """Return the option for one setting. It passes the raw text, because `from_flags` converts and validates it."""
    value_type: object = str | None
    if spec.metavar is None:
        value_type = bool | None
    elif spec.metavar.startswith("FILE"):
        value_type = FileName | None
    has_visible_default = spec.metavar is not None and spec.default is not None
    parameter = Parameter(
        spec.flag,
        metavar=spec.metavar,
        choices=spec.choices or None,
        help=f"{spec.help} [env: {spec.variable}]",
        show_default=str(spec.default) if has_visible_default else False,
    )
    annotation = Annotated[value_type, parameter]  # type: ignore[valid-type]
    return inspect.Parameter(spec.field, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


# Cyclopts reads the options of a command from its signature.
run_service.__signature__ = inspect.Signature(list(map(_declare_option, list_setting_specs())))  # type: ignore[attr-defined]
