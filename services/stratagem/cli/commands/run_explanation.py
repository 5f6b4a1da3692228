"""The form of `explain` that takes a stored run in place of a mission."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from stratagem.cli.options import ComputeOptions, FileName, option_group
from stratagem.cli.output import print_result


@option_group
@dataclass(frozen=True, kw_only=True)
class RunSelection:
    """The options that identify a stored run."""

    run_id: Annotated[
        str | None,
        Parameter("--id", metavar="NAME", help="With --server or --store: list the values of this run's next actions."),
    ] = None
    store: Annotated[
        FileName | None, Parameter("--store", metavar="FILE", help="Without --server: the file that holds the run.")
    ] = None


def print_run_explanation(run: RunSelection, options: ComputeOptions, *, as_json: bool, has_plan_options: bool) -> None:
    """Print the value of each candidate action of `run`.

    Raises:
        InvalidInput: No run is identified, or the command also has arguments that apply only to a plan.
    """
    from stratagem.agent import InvalidInput
    from stratagem.cli.context import build_settings, open_agent
    from stratagem.cli.rendering.run_explanations import format_run_explanation

    if not (run.run_id and (options.server or run.store)):
        raise InvalidInput("give MISSION to explain a plan, or --id with --server or --store to explain a run")
    if has_plan_options:
        message = "a run has its own mission; with --id, remove MISSION, --against, --only, --report and any overrides"
        raise InvalidInput(message)
    if run.store and not (options.server or "://" in run.store or Path(run.store).is_file()):
        raise InvalidInput("no such file; give the --store of `stratagem run`", source=run.store)
    with open_agent(options.server, run.store) as agent:
        explanation = agent.explain_run(run.run_id, build_settings(options))
    print_result(explanation, as_json, format_run_explanation)
