"""The `solve` command: offline optimization of a closed-loop policy."""

# An option group is an immutable dataclass, so an instance is a safe default.
# ruff: noqa: B008

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event, current_thread, main_thread
from time import monotonic
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from stratagem.cli.options import (
    ComputeOptions,
    FileName,
    JsonFlag,
    MissionArgument,
    MissionOverrides,
    OptionalFloat,
    OptionalInteger,
    ReportOption,
    option_group,
)
from stratagem.cli.output import (
    print_result,
    reject_input_as_output,
    validate_output_file,
    write_file,
    write_file_with_fallback,
)
from stratagem.cli.progress import ProgressLine

if TYPE_CHECKING:
    from stratagem.agent import Agent, Settings, Solution, SolveProgress

_MAX_START_UP_FRACTION = 0.3  # The most of the time limit that the command's own start-up takes from the solver.


@option_group
@dataclass(frozen=True, kw_only=True)
class SolveOptions(ComputeOptions):
    """The options of `solve`, whose time limit is for the whole job."""

    seconds: Annotated[
        OptionalFloat, Parameter("--seconds", metavar="S", show_default="10", help="The time limit for the whole job.")
    ] = None


def solve_policy(
    mission_file: MissionArgument,
    /,
    *,
    output_file: Annotated[
        FileName | None, Parameter("--out", metavar="FILE", help="Write the policy here, gzipped if it ends in .gz.")
    ] = None,
    max_rule_count: Annotated[
        OptionalInteger, Parameter("--rules", help="Also give a decision list of at most N rules, with its own value.")
    ] = None,
    policy_file: Annotated[
        FileName | None, Parameter("--policy-file", metavar="FILE", help="Continue from this policy, to improve it.")
    ] = None,
    overrides: MissionOverrides = MissionOverrides(),
    options: SolveOptions = SolveOptions(),
    as_json: JsonFlag = False,
    report_path: ReportOption = None,
) -> None:
    """Optimize a closed-loop policy offline, and save it for `run`, `simulate` and `replay`."""
    start_time = monotonic()
    from stratagem.agent.formats.input_files import compress_for_file
    from stratagem.cli.context import build_settings, load_source, locate_inference_errors, open_agent
    from stratagem.cli.rendering.policies import format_solution
    from stratagem.formatting.policies import format_solve_progress

    source = load_source(mission_file, overrides)
    settings = build_settings(options)
    _validate_outputs(output_file, report_path, [mission_file, overrides.instance_file])
    updates: list[SolveProgress] = []
    with (
        open_agent(options.server) as agent,
        locate_inference_errors(source),
        _stop_on_interrupt(agent) as solve,
        ProgressLine() as progress_line,
    ):

        def show_progress(progress: SolveProgress) -> None:
            updates.append(progress)
            progress_line.show_text(format_solve_progress(progress))

        settings = _subtract_start_up(settings, monotonic() - start_time)
        solution = solve(
            source.mission, settings, rules=max_rule_count, policy_file=policy_file, on_progress=show_progress
        )
        progress_line.show_final_text(f"{solution.seconds:.0f} s: finished")
    try:
        if output_file:
            write_file_with_fallback(output_file, compress_for_file(solution.policy_file, output_file))
    finally:  # The policy file does not hold the rules.
        print_result(solution, as_json, format_solution)
    if report_path:
        from stratagem.reports import policy_report

        write_file(report_path, policy_report(source.mission, solution, updates), may_overwrite=True)


def _validate_outputs(output_file: str | None, report_path: Path | None, input_files: list[str | None]) -> None:
    """Raise `InvalidInput` if the policy or the report could not be written, or would overwrite a file in use."""
    from stratagem.agent import InvalidInput

    if output_file:
        reject_input_as_output(output_file, input_files)
        validate_output_file(output_file)
    if report_path:
        if output_file and report_path.resolve() == Path(output_file).resolve():
            raise InvalidInput("is both `--out` and `--report`; name two files", source=output_file)
        validate_output_file(report_path)


def _subtract_start_up(settings: Settings, start_up_seconds: float) -> Settings:
    """Return `settings` with a time limit that leaves out the time for the imports and for reading the mission."""
    if settings.seconds is None:
        return settings
    seconds = settings.seconds - min(start_up_seconds, _MAX_START_UP_FRACTION * settings.seconds)
    return settings.model_copy(update={"seconds": seconds})


@contextmanager
def _stop_on_interrupt(agent: Agent) -> Iterator[Callable[..., Solution]]:
    """Yield `agent.solve`. For a local agent, the first Ctrl-C makes it return its best policy so far."""
    from stratagem.agent import LocalAgent

    if not isinstance(agent, LocalAgent) or current_thread() is not main_thread():  # Only it receives signals.
        yield agent.solve
        return
    stop_event = Event()

    def request_stop(*_: object) -> None:
        signal.signal(signal.SIGINT, previous_handler)
        stop_event.set()

    previous_handler = signal.signal(signal.SIGINT, request_stop)
    try:
        yield partial(agent.solve, cancel=stop_event)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if stop_event.is_set():
        print("Stopped early; this is the best policy so far.", file=sys.stderr)
