"""The text form of a run's decisions, of a replay and of a simulation."""

from stratagem.agent import Decision, Line, Mission
from stratagem.cli.rendering.plans import format_steps
from stratagem.cli.rendering.tables import format_table
from stratagem.formatting.runs import (
    build_event_rows,
    build_outlook_rows,
    build_policy_comparison_rows,
    build_simulation_summary_rows,
    format_event_title,
)
from stratagem.formatting.values import format_assignment
from stratagem.simulations import Replay, Simulation

_MILLISECONDS_PER_SECOND = 1000


def format_decision(event: Line | None, previous_decision: Decision, decision: Decision, mission: Mission) -> str:
    """Return `event` with the changes from `previous_decision` to `decision`, or the first plan if `event` is None."""
    if event is None:
        text = f"First plan\n{format_steps(decision.plan)}"
        outlook_rows = build_outlook_rows(decision)
        if outlook_rows:
            text += f"\n\n{format_table(outlook_rows)}"
        return text
    title = f"{format_event_title(event)}, decided in {decision.seconds * _MILLISECONDS_PER_SECOND:,.1f} ms"
    return f"{title}\n{format_table(build_event_rows(event, previous_decision, decision, mission))}"


def format_replay_differences(result: Replay) -> str:
    """Return the steps at which the executed actions differ from the advised ones."""
    if not result.differences:
        return "Every step was executed as advised."
    rows = [
        [str(difference.step), format_assignment(difference.done), format_assignment(difference.advised)]
        for difference in result.differences
    ]
    steps = ", ".join(str(difference.step) for difference in result.differences)
    table = format_table([["step", "executed", "advised"], *rows])
    return f"The agent would have acted differently at step {steps}.\n{table}"


def format_simulation(result: Simulation) -> str:
    """Return the summary of a simulation, and its comparison with any baselines."""
    text = format_table(build_simulation_summary_rows(result))
    if result.against:
        text += f"\n\n{format_table(build_policy_comparison_rows(result))}"
    return text
