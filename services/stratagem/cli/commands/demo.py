"""The `demo` command: plans the seaport example through a real service, runs it, and evaluates replanning."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from stratagem.cli.options import Integer
from stratagem.cli.progress import ProgressLine

if TYPE_CHECKING:
    from stratagem.agent import Agent, Mission, Settings

_MIN_EPISODE_COUNT = 2  # A standard error needs two.
_MAX_SEARCHED_EPISODE_COUNT = 100  # In the search for an episode that shows replanning.
_ACTION_FAILURE_PROBABILITY = 0.25


def run_demo(
    *,
    episode_count: Annotated[
        Integer, Parameter("--episodes", show_default=True, help="The number of episodes in the final comparison.")
    ] = 300,
    seed: Annotated[Integer, Parameter("--seed", show_default=True, help="The seed of the scenarios.")] = 0,
) -> None:
    """Plan the seaport mission and execute it through the service."""
    from tempfile import TemporaryDirectory

    from stratagem.agent import InvalidInput, Settings
    from stratagem.cli.rendering.plans import format_plan_overview
    from stratagem.services import Client, Credentials
    from stratagem.services.server.config import ServerSettings
    from stratagem.services.server.lifecycle import run_server
    from stratagem.simulations import example

    settings = Settings.parse({"seed": seed})
    if episode_count < _MIN_EPISODE_COUNT:
        raise InvalidInput(f"must be at least {_MIN_EPISODE_COUNT}, got {episode_count}", ("episodes",))
    mission = example("seaport")
    with (
        TemporaryDirectory() as store_directory,
        run_server(ServerSettings(listen="127.0.0.1:0", store=Path(store_directory) / "runs.db")) as address,
        Client(address, Credentials()) as agent,
    ):
        print(f"The gRPC service is listening on {address}.\n")
        print("1. Plan: take the seaport without heavy losses. The enemy's strength is uncertain.\n")
        print(format_plan_overview(agent.plan(mission, settings), mission), flush=True)
        print(
            f"\n2. Execute. The simulator streams observations, and {_ACTION_FAILURE_PROBABILITY:.0%} of actions fail."
        )
        print("   This is the first scenario in which the plan has to change.\n")
        _print_episode(agent, mission, settings)
        print(f"3. Compare replanning with the fixed plan, in the same {episode_count:,} scenarios.\n", flush=True)
        _print_comparison(agent, mission, settings, episode_count)


def _print_episode(agent: Agent, mission: Mission, settings: Settings) -> None:
    """Run the first episode in which the plan changes, and print each decision."""
    from stratagem.cli.rendering.runs import format_decision
    from stratagem.simulations.controllers import ReplanningController
    from stratagem.simulations.episodes import create_episode_world, run_episode

    searched_indices = range(_MAX_SEARCHED_EPISODE_COUNT)
    episode_index = next((index for index in searched_indices if _changes_plan(agent, mission, settings, index)), 0)
    world = create_episode_world(mission, settings.seed, episode_index, _ACTION_FAILURE_PROBABILITY)
    with closing(ReplanningController(agent, mission, settings)) as controller:
        for report in run_episode(world, controller, mission):
            text = format_decision(report, controller.previous_decision, controller.decision, mission)
            print(text, end="\n\n", flush=True)
    print(f"The mission {'succeeded' if world.compute_payoff() else 'failed'}.\n")


def _changes_plan(agent: Agent, mission: Mission, settings: Settings, episode_index: int) -> bool:
    """Return whether the agent executes an action in this episode that its first plan does not have at that step."""
    from stratagem.simulations.controllers import ReplanningController
    from stratagem.simulations.episodes import create_episode_world, run_episode

    with closing(ReplanningController(agent, mission, settings)) as controller:
        planned_steps = controller.decision.plan.steps
        world = create_episode_world(mission, settings.seed, episode_index, _ACTION_FAILURE_PROBABILITY)
        reports = run_episode(world, controller, mission)
        return any((report.done or {}).items() - planned_steps[report.step - 1].items() for report in reports)


def _print_comparison(agent: Agent, mission: Mission, settings: Settings, episode_count: int) -> None:
    """Print the success probability of replanning and of the fixed plan, without and with action failures."""
    from stratagem.cli.rendering.tables import format_table
    from stratagem.simulations import simulate

    failure_probability_by_label = {
        "no action fails": 0.0,
        f"{_ACTION_FAILURE_PROBABILITY:.0%} of actions fail": _ACTION_FAILURE_PROBABILITY,
    }
    rows = [["success (± standard error)", "fixed plan", "replanning", "difference"]]
    for label, failure_probability in failure_probability_by_label.items():
        with ProgressLine() as progress:
            result = simulate(
                agent,
                mission,
                episode_count,
                settings=settings,
                against=["fixed"],
                lost_orders=failure_probability,
                on_episode=lambda episode_index, _: progress.show_episode(episode_index, episode_count),
            )
        (fixed,) = result.against
        estimates = [(fixed.mean, fixed.stderr), (result.mean, result.stderr), (fixed.lead, fixed.lead_stderr)]
        rows.append([label, *(f"{mean:.3f} ± {stderr:.3f}" for mean, stderr in estimates)])
    print(format_table(rows))
    print("\nThe seaport's plan uses each of its forces once, so replanning has a choice only when an action fails.")
