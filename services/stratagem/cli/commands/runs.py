"""The commands on closed-loop runs and their logs: `run`, `replay`, `refit` and `watch`."""

# An option group is an immutable dataclass, so an instance is a safe default.
# ruff: noqa: B008

import json
import sys
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from stratagem.cli.options import (
    ComputeOptions,
    DecisionOptions,
    FileName,
    Integer,
    JsonFlag,
    MissionArgument,
    MissionOverrides,
    OptionalFloat,
    PolicyFileOption,
    ReportOption,
    option_group,
)
from stratagem.cli.output import print_result, write_file

if TYPE_CHECKING:
    from stratagem.agent import Decision, Line

_RunIdOption = Annotated[str | None, Parameter("--id", metavar="NAME")]


@option_group
@dataclass(frozen=True, kw_only=True)
class RunOptions(DecisionOptions):
    """The options of the commands that start a run."""

    policy: Annotated[
        str | None,
        Parameter(
            "--policy",
            choices=("replan", "open-loop-feedback"),
            show_default="replan",
            help="Decide with lookahead, or without.",
        ),
    ] = None
    policy_file: PolicyFileOption = None
    advisor: Annotated[
        str | None,
        Parameter("--advisor", metavar="NAME", help="The advisor of the roster. The default has the mission's name."),
    ] = None
    store: Annotated[
        FileName | None,
        Parameter("--store", metavar="FILE", help="Without --server: store the run and its advisor in this file."),
    ] = None

    def get_settings_fields(self) -> dict[str, object]:
        """Return the options that are fields of `Settings`, by field name."""
        return super().get_settings_fields() | {"policy": self.policy, "advisor": self.advisor}


def execute_run(
    mission_file: MissionArgument,
    /,
    *,
    run_id: Annotated[
        _RunIdOption, Parameter(help="With --server or --store: name the run, or join it if it exists.")
    ] = None,
    overrides: MissionOverrides = MissionOverrides(),
    options: RunOptions = RunOptions(),
    as_json: Annotated[JsonFlag, Parameter(help="No effect: the output is always JSON.")] = False,
    report_path: ReportOption = None,
) -> None:
    """Execute one run: read reports as JSON lines, and answer each with a decision."""
    from stratagem.agent import Refusal
    from stratagem.agent.formats.json_lines import parse_json_line
    from stratagem.agent.protocol import send_event
    from stratagem.agent.responses import catch_rejection
    from stratagem.cli.context import build_settings, load_source, locate_inference_errors, open_agent

    source = load_source(mission_file, overrides)
    settings = build_settings(options)
    with open_agent(options.server, options.store) as agent:
        with locate_inference_errors(source):
            run = agent.start_run(source.mission, settings, run_id, policy_file=options.policy_file)
        if (options.server or options.store) and not run_id:
            print(f"run {run.id}", file=sys.stderr)
        print(run.decision.model_dump_json(), flush=True)
        events: list[Line] = []
        decisions = [run.decision]

        def send_line(line: bytes) -> Decision:
            event = parse_json_line(line)
            decision = send_event(agent, run.id, event)
            if report_path:
                events.append(event)
                decisions.append(decision)
            return decision

        for line in filter(bytes.strip, sys.stdin.buffer):
            response = catch_rejection(partial(send_line, line))
            if isinstance(response, Refusal):
                print(json.dumps({"error": response.model_dump()}), flush=True)
            else:
                print(response.model_dump_json(), flush=True)
    if report_path:
        from stratagem.reports import run_report

        write_file(report_path, run_report(source.mission, events, decisions), may_overwrite=True)


def replay_log(
    mission_file: MissionArgument,
    log_file: Annotated[FileName, Parameter("LOG", help="JSON lines, as `run` reads them.")],
    /,
    *,
    steps_per_second: Annotated[
        OptionalFloat, Parameter("--speed", metavar="STEPS", help="Steps per second. The default is unlimited.")
    ] = None,
    run_id: Annotated[
        _RunIdOption, Parameter(help="With --server: name and keep the run, so it can be watched.")
    ] = None,
    overrides: MissionOverrides = MissionOverrides(),
    options: RunOptions = RunOptions(),
    as_json: JsonFlag = False,
    report_path: ReportOption = None,
) -> None:
    """Replay a log, and show where the agent would have acted differently."""
    from stratagem.agent.execution.event_logs import validate_events
    from stratagem.agent.formats.json_lines import load_run_log
    from stratagem.cli.context import build_settings, load_source, open_agent
    from stratagem.cli.rendering.runs import format_decision, format_replay_differences
    from stratagem.simulations import replay

    source = load_source(mission_file, overrides)
    mission = source.mission
    settings = build_settings(options)
    log = load_run_log(log_file)
    validate_events(source.model, log)

    def print_decision(event: Line | None, previous_decision: Decision, decision: Decision) -> None:
        print(format_decision(event, previous_decision, decision, mission), end="\n\n", flush=True)

    on_decision = None if as_json else print_decision
    with open_agent(options.server, options.store) as agent:
        result = replay(
            agent,
            mission,
            log,
            settings,
            speed=steps_per_second,
            run_id=run_id,
            on_decision=on_decision,
            policy_file=options.policy_file,
        )
    print_result(result, as_json, format_replay_differences)
    if report_path:
        from stratagem.reports import run_report

        events = [event for _, event in log]
        write_file(report_path, run_report(mission, events, result.decisions), may_overwrite=True)


def refit_mission(
    mission_file: MissionArgument,
    /,
    *log_files: Annotated[FileName, Parameter("LOG", help="The logs of past runs, the oldest first.")],
    run_id: Annotated[_RunIdOption, Parameter(help="With --server: start from the posterior of this run.")] = None,
    output_file: Annotated[
        FileName | None, Parameter("--out", metavar="FILE", help="A new file. The default is standard output.")
    ] = None,
    overrides: MissionOverrides = MissionOverrides(),
    options: ComputeOptions = ComputeOptions(),
    as_json: JsonFlag = False,
) -> None:
    """Write a mission whose priors are the posteriors after past runs."""
    from stratagem.agent import InvalidInput, StratagemError
    from stratagem.agent.formats.json_lines import load_run_log
    from stratagem.agent.formats.mission_io import serialize_mission
    from stratagem.cli.context import build_settings, load_source, open_agent

    mission = load_source(mission_file, overrides).mission
    logs = [load_run_log(file) for file in log_files]
    if not (logs or run_id) or (run_id and not options.server):
        raise InvalidInput("give at least one log, or a run with both --server and --id")
    with open_agent(options.server) as agent:
        if run_id:
            agent.get_run(run_id)  # The run must exist, so that the next call cannot create it.
            agent.start_run(mission, None, run_id)  # Joining the run fails if it belongs to another mission.
            mission = agent.export_mission(run_id)
        try:
            mission = agent.refit(mission, [[event for _, event in log] for log in logs], build_settings(options))
        except StratagemError as error:
            match error.field_path:
                case "logs", int(log_index), int(event_index), *field_path:
                    file_and_line, _ = logs[log_index][event_index]
                    raise type(error)(error.message, tuple(field_path), file_and_line) from None
            raise
    text = serialize_mission(mission, as_json or (output_file or "").endswith(".json"))
    if output_file:
        write_file(output_file, text, may_overwrite=False)
    else:
        print(text, end="")


def watch_run(
    *,
    server: Annotated[str, Parameter("--server", metavar="HOST:PORT", help="The address of the service.")],
    run_id: Annotated[str, Parameter("--id", metavar="NAME", help="The id of the run.")],
    last_sequence_number: Annotated[
        Integer, Parameter("--after", show_default=True, help="The last sequence number already received.")
    ] = 0,
) -> None:
    """Stream the updates of a run from a service, as JSON lines."""
    from stratagem.cli.context import open_agent

    with open_agent(server) as agent:
        for update in agent.watch_run(run_id, last_sequence_number):
            print(update.model_dump_json(), flush=True)
