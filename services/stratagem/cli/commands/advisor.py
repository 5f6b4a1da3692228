"""The `advisor` commands: training and using a model file, and managing a named advisor that learns from feedback."""

# An option group is an immutable dataclass, so an instance is a safe default.
# ruff: noqa: B008

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from stratagem.cli.commands.advisor_options import AdvisorLocation, PairingOptions, TrainingOptions
from stratagem.cli.options import FileName, Integer, JsonFlag, ReportOption
from stratagem.cli.output import escape_control_characters, print_result, write_file

if TYPE_CHECKING:
    from stratagem.agent.advisor import Quotas
    from stratagem.agent.advisor.messages import Summary

_NameArgument = Annotated[str, Parameter("NAME", help="The name of the advisor.")]
_ModelArgument = Annotated[
    FileName, Parameter("MODEL", help="A model file from `train`, a rules file, or the name of an advisor.")
]
_CasesArgument = Annotated[FileName | None, Parameter("CASES.csv", help="The columns case, candidate and features.")]
_DecisionsArgument = Annotated[
    FileName, Parameter("DECISIONS.csv", help="The columns case, person, candidate, chosen and features.")
]
_SubjectSideOption = Annotated[
    str | None,
    Parameter(
        "--for-each", choices=("person", "job"), show_default="person", help="The side that gets one ranking each."
    ),
]


def train_model(
    decisions_file: _DecisionsArgument,
    /,
    *,
    output_file: Annotated[FileName, Parameter("--out", metavar="MODEL", help="The JSON file to write.")],
    training: TrainingOptions = TrainingOptions(),
    as_json: JsonFlag = False,
    report_path: ReportOption = None,
) -> None:
    """Train a model on past decisions."""
    from stratagem.agent.advisor import load_table, train
    from stratagem.cli.rendering.advisors import format_training_summary

    rules = training.build_rules()
    _reject_foreign_output(Path(output_file))
    decisions = load_table(decisions_file)
    with _attribute_errors_to(decisions_file):
        scorer = train(decisions, rules)
    write_file(output_file, scorer.model_dump_json() + "\n", may_overwrite=True)
    print_result(scorer.summary, as_json, format_training_summary)
    if report_path:
        _write_model_report(report_path, Path(output_file).stem, scorer.summary)


def rank_candidates(
    model: _ModelArgument,
    cases_file: _CasesArgument = None,
    /,
    *,
    pairing: PairingOptions = PairingOptions(),
    subject_side: _SubjectSideOption = None,
    explains_scores: Annotated[
        bool, Parameter("--explain", help="Add each feature's contribution, and the excluded candidates.")
    ] = False,
    location: AdvisorLocation = AdvisorLocation(),
    as_json: JsonFlag = False,
) -> None:
    """Rank the candidates of each case, as CSV."""
    from stratagem.agent.advisor import rank
    from stratagem.cli.rendering.rankings import print_rankings

    scorer = location.load_model_file(model)
    offers = pairing.load_offers(cases_file, subject_side)
    if scorer:
        with _attribute_errors_to(cases_file):
            print_rankings(rank(scorer, offers), as_json, explains_scores, includes_ids=False)
    else:
        with _mention_missing_file(model), location.open_advisors(model) as advisors, _attribute_errors_to(cases_file):
            print_rankings(advisors.rank(model, offers), as_json, explains_scores, includes_ids=True)


def assign_candidates(
    model: _ModelArgument,
    cases_file: _CasesArgument = None,
    /,
    *,
    pairing: PairingOptions = PairingOptions(),
    capacities: Annotated[
        tuple[str, ...],
        Parameter("--capacity", metavar="[JOB=]N", show_default="1", help="The capacity of one job, or of all."),
    ] = (),
    objective: Annotated[
        str | None,
        Parameter("--by", choices=("probability", "score"), show_default="probability", help="The quantity to sum."),
    ] = None,
    location: AdvisorLocation = AdvisorLocation(),
    as_json: JsonFlag = False,
) -> None:
    """Assign candidates to all cases, for the maximum total."""
    from stratagem.agent.advisor import assign
    from stratagem.cli.rendering.rankings import format_placements

    scorer = location.load_model_file(model)
    offers = pairing.load_offers(cases_file)
    quotas = _build_quotas(capacities, objective)
    if scorer:
        with _attribute_errors_to(cases_file):
            assignment = assign(scorer, offers, quotas)
    else:
        with _mention_missing_file(model), location.open_advisors(model) as advisors, _attribute_errors_to(cases_file):
            assignment = advisors.assign(model, offers, quotas)
    print_result(assignment, as_json, format_placements)


def create_advisor(
    name: _NameArgument,
    /,
    *,
    training: TrainingOptions = TrainingOptions(),
    replaces_rules: Annotated[bool, Parameter("--replace", help="Replace the rules of an existing advisor.")] = False,
    location: AdvisorLocation = AdvisorLocation(),
    as_json: JsonFlag = False,
) -> None:
    """Create an advisor that learns from feedback."""
    from stratagem.cli.rendering.advisors import format_overview

    rules = training.build_rules()
    with location.open_advisors(name, may_create_store=True) as advisors:
        overview = advisors.create(name, rules, replaces_rules)
    print_result(overview, as_json, format_overview)


def import_decisions(
    name: _NameArgument,
    decisions_file: _DecisionsArgument,
    /,
    *,
    location: AdvisorLocation = AdvisorLocation(),
    as_json: JsonFlag = False,
) -> None:
    """Add past decisions to an advisor."""
    from stratagem.agent.advisor import load_table
    from stratagem.cli.rendering.advisors import format_receipt

    decisions = load_table(decisions_file)
    with location.open_advisors(name) as advisors:
        with _attribute_errors_to(decisions_file):
            receipt = advisors.import_decisions(name, decisions)
        print_result(receipt, as_json, format_receipt)


def submit_feedback(
    name: _NameArgument,
    ranking_id: Annotated[str, Parameter("RANKING_ID", help="The id that `rank` printed.")],
    /,
    *chosen: Annotated[str, Parameter("CANDIDATE", help="The chosen candidates.")],
    chose_none: Annotated[bool, Parameter("--none", help="No candidate was chosen.")] = False,
    is_correction: Annotated[bool, Parameter("--correct", help="Replace earlier feedback on this ranking.")] = False,
    detailer: Annotated[str | None, Parameter("--detailer", metavar="NAME", help="Who chose.")] = None,
    cases_file: Annotated[
        FileName | None,
        Parameter("--cases", metavar="CASES.csv", help="The features of a chosen candidate that was not ranked."),
    ] = None,
    pairing: PairingOptions = PairingOptions(),
    subject_side: _SubjectSideOption = None,
    location: AdvisorLocation = AdvisorLocation(),
    as_json: JsonFlag = False,
) -> None:
    """Record what the detailer chose from a ranking."""
    from stratagem.agent import InvalidInput
    from stratagem.agent.advisor import Feedback
    from stratagem.cli.rendering.advisors import format_receipt

    if bool(chosen) == chose_none:
        raise InvalidInput("give either the chosen candidates or --none")
    has_unlisted_features = cases_file or pairing.people_file or pairing.jobs_file
    feedback = Feedback.parse(
        {
            "ranking_id": ranking_id,
            "chosen": list(chosen),
            "unlisted": pairing.load_offers(cases_file, subject_side) if has_unlisted_features else None,
            "detailer": detailer,
            "correct": is_correction,
        }
    )
    with location.open_advisors(name) as advisors:
        print_result(advisors.submit_feedback(name, feedback), as_json, format_receipt)


def retrain_model(
    name: _NameArgument, /, *, location: AdvisorLocation = AdvisorLocation(), as_json: JsonFlag = False
) -> None:
    """Train a new version, and promote it if it is better."""
    from stratagem.cli.rendering.advisors import format_new_version

    with location.open_advisors(name) as advisors:
        version = advisors.retrain(name)
    print_result(version, as_json, format_new_version)


def list_versions(
    name: _NameArgument,
    /,
    *,
    location: AdvisorLocation = AdvisorLocation(),
    as_json: JsonFlag = False,
    report_path: ReportOption = None,
) -> None:
    """List the model versions of an advisor, with their metrics and any drift."""
    from stratagem.cli.rendering.advisors import format_overview

    with location.open_advisors(name) as advisors:
        overview = advisors.list_models(name)
    print_result(overview, as_json, format_overview)
    if report_path:
        _write_model_report(report_path, overview.name, overview.versions[overview.serving].summary)


def restore_version(
    name: _NameArgument,
    version: Annotated[Integer, Parameter("VERSION", help="The number of the version.")],
    /,
    *,
    location: AdvisorLocation = AdvisorLocation(),
    as_json: JsonFlag = False,
) -> None:
    """Serve an earlier version."""
    from stratagem.cli.rendering.advisors import format_overview

    with location.open_advisors(name) as advisors:
        overview = advisors.restore_model(name, version)
    print_result(overview, as_json, format_overview)


def delete_advisor(
    name: _NameArgument,
    /,
    *,
    location: AdvisorLocation = AdvisorLocation(),
    as_json: Annotated[JsonFlag, Parameter(help="No effect: there is no output.")] = False,
) -> None:
    """Delete an advisor with its decisions and models."""
    with location.open_advisors(name) as advisors:
        advisors.delete(name)
    print(escape_control_characters(f"Deleted {name}."), file=sys.stderr)


@contextmanager
def _attribute_errors_to(file: str | None) -> Iterator[None]:
    """Prefix the name of `file`, if there is one, to the errors that are detected in its table after it was read."""
    from stratagem.agent import InvalidInput, TooFewDecisions

    try:
        yield
    except (InvalidInput, TooFewDecisions) as error:
        if not file:
            raise
        raise type(error)(str(error), source=file) from None


@contextmanager
def _mention_missing_file(model: str) -> Iterator[None]:
    """Add to the error for an unknown advisor that `model`, which may denote either, is not a file."""
    from stratagem.agent import NotFound

    try:
        yield
    except NotFound as error:
        if Path(model).exists():
            raise
        raise NotFound(f"no file {model!r}, and {error.message}", error.field_path) from None


def _reject_foreign_output(path: Path) -> None:
    """Refuse to overwrite a file that is neither empty nor a model."""
    from stratagem.agent import InvalidInput, StratagemError
    from stratagem.agent.advisor import Scorer

    if not (path.is_file() and path.stat().st_size):
        return
    try:
        Scorer.parse_text(path.read_bytes())
    except StratagemError:
        message = "is not a model file, and would be overwritten; name another file"
        raise InvalidInput(message, source=str(path)) from None


def _build_quotas(capacities: tuple[str, ...], objective: str | None) -> Quotas:
    """Validate the values of `--capacity` and `--by`. The first capacity without a name is the default."""
    from stratagem.agent.advisor import Quotas

    capacity_by_name = {}
    default_capacities = []
    for text in capacities:
        name, separator, capacity = text.rpartition("=")
        if separator:
            capacity_by_name[name] = capacity
        else:
            default_capacities.append(capacity)
    default_capacity = default_capacities[0] if default_capacities else None
    return Quotas.parse({"capacity": capacity_by_name, "default_capacity": default_capacity, "by": objective})


def _write_model_report(path: Path, name: str, summary: Summary) -> None:
    from stratagem.reports import advisor_report

    write_file(path, advisor_report(name, summary), may_overwrite=True)
