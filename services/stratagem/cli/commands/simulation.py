"""The `simulate` command: Monte Carlo evaluation of a policy, and paired comparison with baselines."""

# An option group is an immutable dataclass, so an instance is a safe default.
# ruff: noqa: B008

from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from stratagem.cli.options import (
    DecisionOptions,
    FileName,
    Float,
    Integer,
    JsonFlag,
    MissionArgument,
    MissionOverrides,
    PolicyFileOption,
    ReportOption,
)
from stratagem.cli.output import print_result, reject_input_as_output, write_file
from stratagem.cli.progress import ProgressLine

if TYPE_CHECKING:
    from collections.abc import Sequence

    from stratagem.agent import Agent, Decision, Mission, Report, Settings
    from stratagem.simulations.episodes import Episode

_PolicyChoice = Literal["replan", "open-loop-feedback", "fixed", "idle"]


def simulate_mission(
    mission_file: MissionArgument,
    /,
    *,
    episode_count: Annotated[Integer, Parameter("--episodes", show_default=True, help="The number of episodes.")] = 100,
    step_count: Annotated[
        Integer | None, Parameter("--steps", metavar="N", help="The length of an episode of an ongoing mission.")
    ] = None,
    policy: Annotated[_PolicyChoice, Parameter("--policy", show_default=True, help="The policy.")] = "replan",
    policy_file: PolicyFileOption = None,
    baselines: Annotated[
        tuple[_PolicyChoice, ...],
        Parameter("--against", metavar="POLICY", help="Compare with it in the same scenarios. Repeatable."),
    ] = (),
    true_mission_file: Annotated[
        FileName | None, Parameter("--world", metavar="MISSION", help="The true model, if it is not the agent's.")
    ] = None,
    action_failure_probability: Annotated[
        Float,
        Parameter(
            "--lost-orders", metavar="P", show_default=True, help="The probability that an action is not executed."
        ),
    ] = 0.0,
    cluster: Annotated[
        str | None, Parameter("--cluster", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
    ] = None,
    log_file: Annotated[
        FileName | None, Parameter("--log", metavar="FILE", help="Write the reports of the first episode here.")
    ] = None,
    overrides: MissionOverrides = MissionOverrides(),
    options: DecisionOptions = DecisionOptions(),
    as_json: JsonFlag = False,
    report_path: ReportOption = None,
) -> None:
    """Estimate the value of a policy by Monte Carlo simulation."""
    from stratagem.agent.formats.json_lines import serialize_run_event
    from stratagem.agent.warmup import load_kernels
    from stratagem.cli.context import build_settings, load_source, locate_inference_errors, open_agent
    from stratagem.cli.rendering.runs import format_simulation
    from stratagem.simulations import simulate

    source = load_source(mission_file, overrides)
    mission = source.mission
    settings = build_settings(options)
    true_mission = load_source(true_mission_file, overrides).mission if true_mission_file else None
    if log_file:
        reject_input_as_output(log_file, [mission_file, true_mission_file, policy_file])
    load_kernels()  # The simulator runs in this process even if the agent is remote.
    first_episode: Episode | None = None
    payoffs: list[float] = []
    with open_agent(options.server) as agent, ProgressLine() as progress, locate_inference_errors(source):

        def record_episode(episode_index: int, episode: Episode) -> None:
            nonlocal first_episode
            payoffs.append(episode.payoff)
            if episode_index == 0:
                first_episode = episode
                if log_file:
                    lines = [serialize_run_event(report) + "\n" for report in episode.reports]
                    write_file(log_file, "".join(lines), may_overwrite=True)
            progress.show_episode(episode_index, episode_count)

        result = simulate(
            agent,
            mission,
            episode_count,
            policy,
            settings,
            against=baselines,
            world=true_mission,
            lost_orders=action_failure_probability,
            on_episode=record_episode,
            cluster=cluster,
            steps=step_count,
            policy_file=policy_file,
        )
        assert first_episode is not None
        if report_path:
            reports, decisions = _get_reported_run(first_episode, agent, mission, settings)
    print_result(result, as_json, format_simulation)
    if report_path:
        from stratagem.reports import run_report

        write_file(report_path, run_report(mission, reports, decisions, result, payoffs), may_overwrite=True)


def _get_reported_run(
    episode: Episode, agent: Agent, mission: Mission, settings: Settings
) -> tuple[Sequence[Report], Sequence[Decision]]:
    """Return the reports and decisions of `episode`. An open-loop episode has no decisions, so it is replayed."""
    from stratagem.simulations import replay

    if episode.decisions:
        return episode.reports, episode.decisions
    reports = [report.model_copy(update={"override": True, "correct": True}) for report in episode.reports]
    return reports, replay(agent, mission, [("", report) for report in reports], settings).decisions
