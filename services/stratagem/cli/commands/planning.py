"""The commands on open-loop plans: `plan`, `evaluate`, `explain` and `contingencies`."""

# An option group is an immutable dataclass, so an instance is a safe default.
# ruff: noqa: B008

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from stratagem.cli.commands.run_explanation import RunSelection, print_run_explanation
from stratagem.cli.options import (
    ComputeOptions,
    CsvOption,
    FileName,
    JsonFlag,
    MissionArgument,
    MissionOverrides,
    OptionalFloat,
    OptionalInteger,
    ReportOption,
    SearchOptions,
)
from stratagem.cli.output import format_csv, print_result, write_file
from stratagem.cli.progress import ProgressLine

if TYPE_CHECKING:
    from stratagem.agent import Agent, Mission, Plan, Settings

# A search whose budget is within both limits shows no progress.
_MAX_SILENT_SECONDS = 1.0
_MAX_SILENT_EVALUATIONS = 100_000
_INTERRUPTED_EVALUATION_SECONDS = 0.5  # The time limit for the final statistics of an interrupted search.


def find_plan(
    mission_file: MissionArgument,
    /,
    *,
    plan_count: Annotated[
        OptionalInteger, Parameter("--top", metavar="K", show_default="1", help="Return the K best distinct plans.")
    ] = None,
    start_files: Annotated[
        tuple[FileName, ...], Parameter("--start", metavar="PLAN.json", help="Warm-start the search. Repeatable.")
    ] = (),
    overrides: MissionOverrides = MissionOverrides(),
    options: SearchOptions = SearchOptions(),
    as_json: JsonFlag = False,
    report_path: ReportOption = None,
    csv_path: CsvOption = None,
) -> None:
    """Find the best plan."""
    from stratagem.cli.context import build_settings, load_source, locate_inference_errors, open_agent
    from stratagem.cli.rendering.plans import format_plan

    source = load_source(mission_file, overrides)
    mission = source.mission
    start_plans = [_load_plan_fields(file, mission) for file in start_files]
    settings = build_settings(options, top=plan_count, start=start_plans)
    is_short_in_time = (settings.seconds or 0) <= _MAX_SILENT_SECONDS
    is_short_in_evaluations = (settings.evaluations or 0) <= _MAX_SILENT_EVALUATIONS
    with open_agent(options.server) as agent, locate_inference_errors(source):
        incumbents: list[Plan] = []
        if is_short_in_time and is_short_in_evaluations and not report_path:
            plan = agent.plan(mission, settings)
        else:
            plan = _search_with_progress(agent, mission, settings, incumbents if report_path else None)
        print_result(plan, as_json, partial(format_plan, mission=mission))
        if csv_path:
            _write_plan_csv(csv_path, mission, plan)
        if report_path:
            _write_plan_report(report_path, agent, mission, build_settings(options, top=plan_count), plan, incumbents)


def evaluate_plan(
    mission_file: MissionArgument,
    plan_file: Annotated[FileName, Parameter("PLAN.json", help="The plan. Only its `steps` are read.")],
    /,
    *,
    required_level: Annotated[
        OptionalFloat, Parameter("--require", metavar="LEVEL", help="Test whether the value exceeds this level.")
    ] = None,
    confidence: Annotated[
        OptionalFloat, Parameter("--confidence", metavar="P", show_default="0.95", help="The confidence of that test.")
    ] = None,
    overrides: MissionOverrides = MissionOverrides(),
    options: ComputeOptions = ComputeOptions(),
    as_json: JsonFlag = False,
    report_path: ReportOption = None,
    csv_path: CsvOption = None,
) -> None:
    """Compute the value of a plan."""
    from stratagem.agent import InvalidInput, Requirement
    from stratagem.agent.formats.mission_io import load_plan_steps
    from stratagem.cli.context import build_settings, load_source, locate_inference_errors, open_agent
    from stratagem.cli.rendering.plans import format_plan

    source = load_source(mission_file, overrides)
    mission = source.mission
    steps = load_plan_steps(plan_file, mission)
    settings = build_settings(options)
    requirement = None
    if required_level is not None:
        requirement = Requirement.parse({"level": required_level, "confidence": confidence})
    elif confidence is not None:
        raise InvalidInput("--confidence applies only to the test of a level; add --require")
    with open_agent(options.server) as agent, locate_inference_errors(source, plan_file):
        plan = agent.evaluate(mission, steps, settings, requirement)
        print_result(plan, as_json, partial(format_plan, mission=mission))
        if csv_path:
            _write_plan_csv(csv_path, mission, plan)
        if report_path:
            _write_plan_report(report_path, agent, mission, settings, plan)


def explain_plan(
    mission_file: MissionArgument | None = None,
    plan_file: Annotated[FileName | None, Parameter("PLAN.json", help="The plan. The default is the best one.")] = None,
    /,
    *,
    baseline_file: Annotated[
        FileName | None, Parameter("--against", metavar="PLAN.json", help="Compare it with this plan.")
    ] = None,
    topics: Annotated[
        tuple[str, ...],
        Parameter(
            "--only",
            metavar="TOPIC",
            choices=("actions", "parameters", "observations", "failures", "front"),
            help="Compute only this analysis. Repeatable.",
        ),
    ] = (),
    run: RunSelection = RunSelection(),
    overrides: MissionOverrides = MissionOverrides(),
    options: SearchOptions = SearchOptions(),
    as_json: JsonFlag = False,
    report_path: ReportOption = None,
) -> None:
    """Explain a plan (contributions, sensitivity, information, failure modes), or the current advice of a run."""
    if mission_file is None or run != RunSelection():
        has_plan_options = mission_file or baseline_file or topics or report_path or overrides != MissionOverrides()
        print_run_explanation(run, options, as_json=as_json, has_plan_options=bool(has_plan_options))
        return
    from stratagem.agent import Inquiry
    from stratagem.cli.context import build_settings, load_source, locate_inference_errors, open_agent
    from stratagem.cli.rendering.plans import format_explanation

    source = load_source(mission_file, overrides)
    mission = source.mission
    inquiry = Inquiry.parse(
        {
            "plan": _load_plan_fields(plan_file, mission) if plan_file else None,
            "against": _load_plan_fields(baseline_file, mission) if baseline_file else None,
            "topics": list(topics),
        }
    )
    with open_agent(options.server) as agent, locate_inference_errors(source, plan_file):
        explanation = agent.explain(mission, inquiry, build_settings(options))
    print_result(explanation, as_json, partial(format_explanation, mission=mission))
    if report_path:
        from stratagem.reports import plan_report

        write_file(report_path, plan_report(mission, explanation), may_overwrite=True)


def list_contingencies(
    mission_file: MissionArgument,
    /,
    *,
    events: Annotated[
        tuple[str, ...], Parameter("--event", metavar="NAME", help="Cover only this event. Repeatable.")
    ] = (),
    row_count: Annotated[
        OptionalInteger, Parameter("--rows", show_default="8", help="The number of combinations.")
    ] = None,
    overrides: MissionOverrides = MissionOverrides(),
    options: SearchOptions = SearchOptions(),
    as_json: JsonFlag = False,
) -> None:
    """Find the best plan for each likely combination of events."""
    from stratagem.agent import Scope
    from stratagem.cli.context import build_settings, load_source, locate_inference_errors, open_agent
    from stratagem.cli.rendering.plans import format_contingencies

    source = load_source(mission_file, overrides)
    scope = Scope.parse({"events": list(events), "rows": row_count})
    with open_agent(options.server) as agent, locate_inference_errors(source):
        table = agent.contingencies(source.mission, build_settings(options), scope)
    print_result(table, as_json, partial(format_contingencies, mission=source.mission))


def _load_plan_fields(file: str, mission: Mission) -> dict[str, object]:
    """Load a plan file as the fields of a `PlanSteps`."""
    from stratagem.agent.formats.mission_io import load_plan_steps

    return {"steps": load_plan_steps(file, mission)}


def _search_with_progress(agent: Agent, mission: Mission, settings: Settings, incumbents: list[Plan] | None) -> Plan:
    """Stream the search, and append each improved plan to any `incumbents`. Ctrl-C returns the best plan so far."""
    plan = None
    start_time = monotonic()
    try:
        with ProgressLine() as progress:
            for plan in agent.stream_plans(mission, settings):
                if incumbents is not None:
                    incumbents.append(plan)
                progress.show_text(f"{plan.seconds:.0f} s: best so far {plan.value.mean:.4g}; Ctrl-C accepts it")
    except KeyboardInterrupt:
        if plan is None:
            raise
        print("Stopped early; this is the best plan so far.", file=sys.stderr)
        search_statistics = {"evaluations": plan.evaluations, "seconds": monotonic() - start_time}
        evaluation_settings = settings.model_copy(update={"seconds": _INTERRUPTED_EVALUATION_SECONDS})
        return agent.evaluate(mission, plan.steps, evaluation_settings).model_copy(update=search_statistics)
    assert plan is not None
    return plan


def _write_plan_csv(path: Path, mission: Mission, plan: Plan) -> None:
    """Write one row for each execution interval of an action, in order of its first step."""
    from stratagem.agent.model.lowering.plan_window import compile_for_plan

    actions = compile_for_plan(mission, len(plan.steps)).actions
    rows = sorted(
        (interval.start, actions.names[index], actions.specs[index].format_choice(interval.choice), interval.end)
        for index, interval in actions.iterate_intervals(actions.parse_plan(plan.steps, ()))
    )
    write_file(path, format_csv([("step", "action", "state", "last_step"), *rows]), may_overwrite=True)


def _write_plan_report(
    path: Path, agent: Agent, mission: Mission, settings: Settings, plan: Plan, incumbents: Sequence[Plan] = ()
) -> None:
    """Explain `plan`, and write the report with the statistics that were printed for it."""
    from stratagem.agent import Inquiry
    from stratagem.reports import plan_report

    explanation = agent.explain(mission, Inquiry.parse({"plan": {"steps": plan.steps}}), settings)
    report = plan_report(mission, explanation.model_copy(update={"plan": plan}), incumbents)
    write_file(path, report, may_overwrite=True)
