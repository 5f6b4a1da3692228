"""The server's settings, each declared once with its type, default, help text, flag and environment variable."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self, get_args, get_origin

from pydantic import Field, model_validator

from stratagem.agent.errors import InvalidInput
from stratagem.agent.validation import ValidatedModel

_SECONDS_PER_DAY = 86_400

_Count = Annotated[int, Field(ge=1, le=10**9)]
_ThreadCount = Annotated[int, Field(ge=1, le=1024)]
_QueueLength = Annotated[int, Field(ge=0, le=10**6)]
_Delay = Annotated[float, Field(ge=0, le=_SECONDS_PER_DAY)]
_TimeLimit = Annotated[float, Field(gt=0, le=_SECONDS_PER_DAY)]
_HeaderName = Annotated[str, Field(pattern="^[A-Za-z0-9_-]+$")]
_LogLevel = Literal["debug", "info", "warning", "error"]


@dataclass(frozen=True)
class _Names:
    """The public names of a setting. They are written out, so that renaming a field cannot change them."""

    flag: str
    variable: str
    metavar: str | None


class SettingSpec(NamedTuple):
    """What a command line needs in order to offer one setting.

    Attributes:
        field: The field of `ServerSettings`.
        flag: The flag of `stratagem serve`, such as "--tls-cert".
        variable: The environment variable, such as "STRATAGEM_TLS_CERT".
        metavar: The placeholder for the value in help text, or None for a switch, which takes no value.
        help: The help text, without the default.
        default: The value when neither the flag nor the variable is given.
        choices: The valid values, if they are enumerated.
    """

    field: str
    flag: str
    variable: str
    metavar: str | None
    help: str
    default: object
    choices: tuple[str, ...]


class ServerSettings(ValidatedModel):
    """The configuration of one server process. Each field's docstring is its help text."""

    listen: Annotated[str, _Names("--listen", "STRATAGEM_LISTEN", "HOST:PORT")] = "127.0.0.1:50051"
    """The address to listen on. Port 0 selects a free port."""
    # A URL may hold a password, so it stays out of the repr.
    store: Annotated[str | Path, _Names("--store", "STRATAGEM_STORE", "FILE|URL"), Field(repr=False)] = "stratagem.db"
    """An SQLite file, or a postgresql:// URL."""
    tls_cert: Annotated[Path | None, _Names("--tls-cert", "STRATAGEM_TLS_CERT", "FILE")] = None
    """The server's certificate chain, in PEM format."""
    tls_key: Annotated[Path | None, _Names("--tls-key", "STRATAGEM_TLS_KEY", "FILE")] = None
    """The server's private key, in PEM format."""
    tokens: Annotated[Path | None, _Names("--tokens", "STRATAGEM_TOKENS", "FILE")] = None
    """Bearer tokens: a tenant and a token on each line."""
    client_ca: Annotated[Path | None, _Names("--client-ca", "STRATAGEM_CLIENT_CA", "FILE")] = None
    """Require a client certificate from this CA. Its common name is the tenant."""
    behind_proxy: Annotated[bool, _Names("--behind-proxy", "STRATAGEM_BEHIND_PROXY", None)] = False
    """Allow any address, because a proxy terminates TLS and authenticates clients."""
    tenant_header: Annotated[_HeaderName | None, _Names("--tenant-header", "STRATAGEM_TENANT_HEADER", "NAME")] = None
    """With --behind-proxy: the header in which the proxy names the tenant."""
    metrics: Annotated[str | None, _Names("--metrics", "STRATAGEM_METRICS", "HOST:PORT")] = None
    """Serve Prometheus metrics on this address."""
    log_level: Annotated[_LogLevel, _Names("--log-level", "STRATAGEM_LOG_LEVEL", "LEVEL")] = "info"
    """The minimum severity that is logged."""
    drain_seconds: Annotated[_Delay, _Names("--drain-seconds", "STRATAGEM_DRAIN_SECONDS", "S")] = 25
    """The time that calls in progress get after SIGTERM."""
    max_seconds: Annotated[_TimeLimit, _Names("--max-seconds", "STRATAGEM_MAX_SECONDS", "S")] = 3600
    """The maximum time limit of one plan or decision."""
    max_runs: Annotated[_Count, _Names("--max-runs", "STRATAGEM_MAX_RUNS", "N")] = 1_000_000
    """The maximum number of stored runs per tenant."""
    max_plans: Annotated[_ThreadCount, _Names("--max-plans", "STRATAGEM_MAX_PLANS", "N")] = 8
    """The maximum number of concurrent plans and other long calls."""
    max_decisions: Annotated[_ThreadCount, _Names("--max-decisions", "STRATAGEM_MAX_DECISIONS", "N")] = 32
    """The maximum number of concurrent decisions and rankings."""
    max_queue: Annotated[_QueueLength, _Names("--max-queue", "STRATAGEM_MAX_QUEUE", "N")] = 256
    """The maximum number of queued plans, and of queued decisions."""
    max_streams: Annotated[_Count, _Names("--max-streams", "STRATAGEM_MAX_STREAMS", "N")] = 4096
    """The maximum number of open WatchRun and DriveRun streams."""

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        """Reject security settings that are incomplete or that contradict each other."""
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("--tls-cert and --tls-key require each other; give both or neither")
        if self.client_ca and not self.tls_cert:
            raise ValueError("--client-ca requires TLS; add --tls-cert and --tls-key")
        if self.tenant_header and (self.tokens or self.client_ca or not self.behind_proxy):
            raise ValueError("--tenant-header requires --behind-proxy, and excludes --tokens and --client-ca")
        return self

    @classmethod
    def from_flags(cls, flags: Mapping[str, object]) -> Self:
        """Combine command-line flags, environment variables and defaults, in that order of precedence.

        Args:
            flags: Raw values by field name. None means that the flag was not given. Other keys are ignored.

        Raises:
            InvalidInput: A flag is empty, or a value is invalid. The error names the flag or the variable.
        """
        values: dict[str, object] = {}
        source_by_field: dict[object, str] = {}
        for spec in list_setting_specs():
            flag_value = flags.get(spec.field)
            # Otherwise `--tokens "$UNSET"` would silently turn authentication off.
            if flag_value == "":
                raise InvalidInput("is empty; give a value, or omit the flag", source=spec.flag)
            if flag_value is None:
                values[spec.field] = os.environ.get(spec.variable)
                source_by_field[spec.field] = spec.variable
            else:
                values[spec.field] = flag_value
                source_by_field[spec.field] = spec.flag
        try:
            return cls.parse(values)
        except InvalidInput as error:
            source = source_by_field.get(error.field_path[0], "") if error.field_path else ""
            raise InvalidInput(error.message, source=source) from None


def list_setting_specs() -> list[SettingSpec]:
    """Return a description of each field of `ServerSettings`, in the order of declaration."""
    specs = []
    for name, field in ServerSettings.model_fields.items():
        (names,) = (item for item in field.metadata if isinstance(item, _Names))
        help_text = field.description or ""
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        specs.append(SettingSpec(name, names.flag, names.variable, names.metavar, help_text, field.default, choices))
    return specs
