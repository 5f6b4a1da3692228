"""The option groups of the `advisor` commands, each with the method that turns it into a request or a connection."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter, Token, validators

from stratagem.cli.options import (
    FileName,
    OptionalFloat,
    OptionalInteger,
    ServerOption,
    option_group,
    parse_float,
    parse_integer,
)

if TYPE_CHECKING:
    from stratagem.agent.advisor import Advisors, Offers, Rules, Scorer

MULTI_VALUE_FLAGS = ("--hidden", "--shares")  # The options that take several values after one flag.

_DEFAULT_STORE_FILE = "stratagem.db"
_LOCATION_GROUP = Group("Location", validator=validators.mutually_exclusive)


def _declare_list[Item](parse_item: Callable[[str], Item]) -> Parameter:
    """Return the configuration of a multi-value option. If its flag is repeated, the last list applies."""

    def convert_tokens(_: object, tokens: Sequence[Token]) -> tuple[Item, ...]:
        last_list_start = max(position for position, token in enumerate(tokens) if token.index == 0)
        return tuple(parse_item(token.value) for token in tokens[last_list_start:])

    return Parameter(consume_multiple=1, converter=convert_tokens)


@option_group
@dataclass(frozen=True, kw_only=True)
class AdvisorLocation:
    """Where the named advisors are: in a store that this process opens, or behind a service."""

    store: Annotated[
        FileName | None,
        Parameter(
            "--store",
            metavar="FILE",
            group=_LOCATION_GROUP,
            show_default=_DEFAULT_STORE_FILE,
            help="The store of the advisors.",
        ),
    ] = None
    server: Annotated[ServerOption, Parameter(group=_LOCATION_GROUP)] = None

    def load_model_file(self, name: str) -> Scorer | None:
        """Return the model in the file `name`, or None if `name` is to be read as the name of an advisor."""
        from stratagem.agent.advisor import load_scorer

        if self.server or self.store or not Path(name).is_file():
            return None
        return load_scorer(name)

    @contextmanager
    def open_advisors(self, name: str, may_create_store: bool = False) -> Iterator[Advisors]:
        """Yield the advisors. With a store, wait at the end for any retraining of `name`, and print its outcome.

        Raises:
            InvalidInput: If the store file does not exist and `may_create_store` is false.
        """
        if self.server:
            from stratagem.services import Client

            with Client(self.server) as client:
                yield client.advisors
            return

        from stratagem.agent.advisor import LocalAdvisors
        from stratagem.cli.rendering.advisors import format_background_outcome
        from stratagem.services.stores import open_store

        store_location = self.store or _DEFAULT_STORE_FILE
        if not may_create_store:
            _require_store(store_location, name)
        with closing(open_store(store_location)) as store, closing(LocalAdvisors(store)) as advisors:
            yield advisors
            if advisors.is_training:
                sys.stdout.flush()
                print("Retraining…", file=sys.stderr)
                advisors.wait()
                print(format_background_outcome(advisors.list_models(name)), file=sys.stderr)


def _require_store(store_location: str, name: str) -> None:
    """Reject a store file that does not exist, because opening it would create it. `name` is the advisor's."""
    from stratagem.agent import InvalidInput
    from stratagem.services.stores import is_url

    if is_url(store_location) or Path(store_location).exists():
        return
    if Path(name).is_file():
        message = (
            "is a file, and this command needs a stored advisor; use `stratagem advisor create NAME`, then `import`"
        )
    else:
        message = (
            f"is not a file, and there is no store {store_location}; check the path, or use `stratagem advisor create`"
        )
    raise InvalidInput(message, source=name)


@option_group
@dataclass(frozen=True, kw_only=True)
class PairingOptions:
    """The files of people and jobs, which replace a file of cases."""

    people_file: Annotated[
        FileName | None,
        Parameter("--people", metavar="PEOPLE.csv", help="Instead of cases: the people, with a column `person`."),
    ] = None
    jobs_file: Annotated[
        FileName | None, Parameter("--jobs", metavar="JOBS.csv", help="With --people: the jobs, with a column `job`.")
    ] = None

    def load_offers(self, cases_file: str | None, subject_side: str | None = None) -> Offers:
        """Load either `cases_file` or the people and jobs. `subject_side` is the value of `--for-each`.

        Raises:
            InvalidInput: If neither or both forms are given, or a file is invalid.
        """
        from stratagem.agent import InvalidInput
        from stratagem.agent.advisor import Offers, load_table

        needs_pairs = cases_file is None
        if bool(self.people_file) != needs_pairs or bool(self.jobs_file) != needs_pairs:
            raise InvalidInput("give either a file of cases, or both --people and --jobs")
        file_by_field = {"cases": cases_file, "people": self.people_file, "jobs": self.jobs_file}
        tables = {field_name: load_table(file) for field_name, file in file_by_field.items() if file}
        return Offers.parse({**tables, "for_each": subject_side})


@option_group
@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """A rules file, and the options that override its training keys."""

    rules_file: Annotated[
        FileName | None, Parameter("--rules", metavar="RULES.yaml", help="The constraints and the training options.")
    ] = None
    model: Annotated[
        str | None,
        Parameter(
            "--model",
            choices=("auto", "logistic", "mlp", "logit", "trees", "blend"),
            show_default="auto",
            help="The kind of model.",
        ),
    ] = None
    excluded_features: Annotated[
        tuple[str, ...], Parameter("--exclude", metavar="FEATURE", help="Omit this feature. Repeatable.")
    ] = ()
    seed: Annotated[OptionalInteger, Parameter("--seed", show_default="0", help="The random seed.")] = None
    hidden_sizes: Annotated[
        tuple[int, ...],
        _declare_list(parse_integer),
        Parameter("--hidden", metavar="N", show_default="2 4 8 12 20", help="mlp: the hidden layer sizes to try."),
    ] = ()
    training_fractions: Annotated[
        tuple[float, ...],
        _declare_list(parse_float),
        Parameter("--shares", metavar="P", show_default="0.5 0.7 0.9", help="mlp: the training fractions to try."),
    ] = ()
    restart_count: Annotated[
        OptionalInteger, Parameter("--restarts", show_default="2", help="mlp: the restarts for each grid point.")
    ] = None
    selection_criterion: Annotated[
        str | None,
        Parameter(
            "--select-by",
            choices=("aic", "mdl", "j", "mse", "r"),
            show_default="aic",
            help="mlp: the selection criterion.",
        ),
    ] = None
    complexity_penalty: Annotated[
        OptionalFloat, Parameter("--penalty", metavar="L", show_default="0.1", help="mlp: the penalty factor in J.")
    ] = None

    def build_rules(self) -> Rules:
        """Return the rules of the file, or the default rules, with the given options applied.

        Raises:
            InvalidInput: If the file or an option is invalid.
        """
        from stratagem.agent.advisor import Rules, load_rules

        rules = load_rules(self.rules_file) if self.rules_file else Rules()
        training_fields = {
            "model": self.model,
            "seed": self.seed,
            "hidden": list(self.hidden_sizes) or None,
            "shares": list(self.training_fractions) or None,
            "restarts": self.restart_count,
            "select_by": self.selection_criterion,
            "penalty": self.complexity_penalty,
        }
        given_fields = {name: value for name, value in training_fields.items() if value is not None}
        fields = rules.model_dump(exclude_defaults=True)
        fields["training"] = fields.get("training", {}) | given_fields
        fields["exclude"] = [*rules.exclude, *self.excluded_features]
        return Rules.parse(fields)
