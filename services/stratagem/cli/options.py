"""The argument types and option groups that several commands share.

An option that is not given is None, so that the request model supplies its default and validates its range. The
choices and the defaults that the help pages show repeat those of the models, because importing the models is slow.
`tests/cli/test_parsing.py` checks that they agree.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, Token

FileName = str
if not TYPE_CHECKING:
    # Cyclopts parses this as `str`, which keeps a URL or an example's name intact. `Path` enables file completion.
    FileName = str | Path


def parse_integer(text: str) -> int:
    """Return the value of a decimal integer. Cyclopts itself would round `1.5`, and read `none` as absent."""
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"expected an integer, got {text!r}.") from None


def parse_float(text: str) -> float:
    """Return the value of a decimal number. Cyclopts itself would read `none` as absent."""
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"expected a number, got {text!r}.") from None


def parse_assignments(texts: Iterable[str]) -> list[tuple[str, str]]:
    """Split each `name=value` at its first `=`, and strip both parts.

    Raises:
        ValueError: If a text has no `=` or no name.
    """
    assignments = []
    for text in texts:
        name, separator, value = text.partition("=")
        if not (separator and name.strip()):
            raise ValueError(f"expected name=value, got {text!r}.")
        assignments.append((name.strip(), value.strip()))
    return assignments


def _make_output_path_validator(suffix: str) -> Callable[[object, Path | None], None]:
    """Return a validator for a file that is overwritten. The suffix keeps a mission from being named by mistake."""

    def validate_path(_: object, path: Path | None) -> None:
        if path is not None and not (path.name.lower().endswith(suffix) and path.parent.is_dir()):
            raise ValueError(f"expected a name that ends in {suffix}, in a directory that exists, got {str(path)!r}.")

    return validate_path


def _convert_integer(_: object, tokens: Sequence[Token]) -> int:
    return parse_integer(tokens[-1].value)


def _convert_float(_: object, tokens: Sequence[Token]) -> float:
    return parse_float(tokens[-1].value)


def _convert_assignments(_: object, tokens: Sequence[Token]) -> tuple[str, ...]:
    """Return the texts unchanged, so that a malformed one is a usage error."""
    texts = tuple(token.value for token in tokens)
    parse_assignments(texts)
    return texts


Integer = Annotated[int, Parameter(converter=_convert_integer, metavar="N")]
OptionalInteger = Annotated[int | None, Parameter(converter=_convert_integer, metavar="N")]
Float = Annotated[float, Parameter(converter=_convert_float)]
OptionalFloat = Annotated[float | None, Parameter(converter=_convert_float)]
# A repeatable option whose values are `name=value`. `parse_assignments` splits them.
Assignments = Annotated[tuple[str, ...], Parameter(converter=_convert_assignments)]

MissionArgument = Annotated[
    FileName,
    Parameter(
        "MISSION",
        help=(
            "A mission file; an RDDL, .pomdp or POMDPX file; an influence diagram; or an example: "
            "coupons, depot, fleet, inventory, maintenance, rollout, seaport, storm."
        ),
    ),
]
JsonFlag = Annotated[bool, Parameter("--json", help="Print one JSON object.")]
ServerOption = Annotated[
    str | None, Parameter("--server", metavar="HOST:PORT", help="Send the request to a running service.")
]
PolicyFileOption = Annotated[
    FileName | None, Parameter("--policy-file", metavar="FILE", help="Start from this policy, which `solve` wrote.")
]
ReportOption = Annotated[
    Path | None,
    Parameter(
        "--report",
        metavar="FILE.html",
        validator=_make_output_path_validator(".html"),
        help="Also write an HTML report with charts.",
    ),
]
CsvOption = Annotated[
    Path | None,
    Parameter(
        "--csv",
        metavar="FILE.csv",
        validator=_make_output_path_validator(".csv"),
        help="Also write the plan as a table.",
    ),
]

# Decorates a dataclass, so that its fields are options of each command that has a parameter of that type.
option_group = Parameter(name="*")


@option_group
@dataclass(frozen=True, kw_only=True)
class MissionOverrides:
    """The options that change a mission as it is loaded."""

    instance_file: Annotated[
        FileName | None, Parameter("--instance", metavar="FILE.rddl", help="The instance of an RDDL domain.")
    ] = None
    initial_states: Annotated[
        Assignments, Parameter("--initial", metavar="EFFECT=STATE", help="Set an initial state. Repeatable.")
    ] = ()
    values: Annotated[
        Assignments,
        Parameter("--set", metavar="PATH=VALUE", help="Override a value, as in resources.crews=3. Repeatable."),
    ] = ()


@option_group
@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    """The options of every command that runs inference: its budget, its method and where it runs."""

    seconds: Annotated[
        OptionalFloat,
        Parameter("--seconds", metavar="S", show_default="1", help="The time limit for a plan or a decision."),
    ] = None
    evaluations: Annotated[
        OptionalInteger,
        Parameter("--evaluations", help="Limit the work instead of the time, for reproducible results."),
    ] = None
    seed: Annotated[OptionalInteger, Parameter("--seed", show_default="0", help="The random seed.")] = None
    method: Annotated[
        str | None,
        Parameter(
            "--method",
            choices=("auto", "exact", "sampled", "factored"),
            show_default="auto",
            help="The inference method.",
        ),
    ] = None
    cores: Annotated[
        OptionalInteger, Parameter("--cores", show_default="all", help="The maximum number of CPU cores.")
    ] = None
    server: ServerOption = None

    def get_settings_fields(self) -> dict[str, object]:
        """Return the options that are fields of `Settings`, by field name."""
        return {
            "seconds": self.seconds,
            "evaluations": self.evaluations,
            "seed": self.seed,
            "method": self.method,
            "cores": self.cores,
        }


@option_group
@dataclass(frozen=True, kw_only=True)
class SearchOptions(ComputeOptions):
    """The options of the commands that search for a plan."""

    search: Annotated[
        str | None,
        Parameter(
            "--search",
            choices=("auto", "exhaustive", "branch-and-bound", "local", "genetic"),
            show_default="auto",
            help="The search algorithm.",
        ),
    ] = None

    def get_settings_fields(self) -> dict[str, object]:
        """Return the options that are fields of `Settings`, by field name."""
        return super().get_settings_fields() | {"search": self.search}


@option_group
@dataclass(frozen=True, kw_only=True)
class DecisionOptions(SearchOptions):
    """The options of the commands that replan during a run."""

    change_penalty: Annotated[
        OptionalFloat,
        Parameter(
            "--change-penalty", metavar="V", show_default="0", help="The gain that each change of the plan must bring."
        ),
    ] = None

    def get_settings_fields(self) -> dict[str, object]:
        """Return the options that are fields of `Settings`, by field name."""
        return super().get_settings_fields() | {"change_penalty": self.change_penalty}
