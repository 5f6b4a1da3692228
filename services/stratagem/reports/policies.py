"""The HTML report of a solution: its value and bound, its decision list, and the progress of the optimization."""

from collections.abc import Sequence

from stratagem.agent import Mission, Solution, SolveProgress
from stratagem.agent.model.lowering.compiler import compile_mission
from stratagem.formatting.plans import get_value_label
from stratagem.formatting.policies import build_rule_rows, build_solution_rows, format_rule_semantics, format_rule_value
from stratagem.reports.charts import BLUE, ORANGE, Trace, build_axis, build_figure
from stratagem.reports.network_graph import build_network_section
from stratagem.reports.page import Section, render_page


def policy_report(mission: Mission, solution: Solution, progress: Sequence[SolveProgress] = ()) -> str:
    """Render the report of a solution.

    Args:
        mission: The mission that was solved.
        solution: The result of `Agent.solve`.
        progress: What its `on_progress` received.

    Returns:
        The text of a self-contained HTML page.
    """
    sections = [
        _build_rule_section(solution),
        _build_progress_section(solution, progress, get_value_label(mission)),
        build_network_section(compile_mission(mission)),
    ]
    return render_page(f"Policy for {mission.name}", build_solution_rows(solution), sections)


def _build_rule_section(solution: Solution) -> Section | None:
    """Tabulate the decision list, if there is one."""
    rules = solution.rules
    if rules is None:
        return None
    note = f"{format_rule_semantics(rules)} {format_rule_value(rules)}"
    return Section("Rules", note, rows=[["priority", "rule"], *build_rule_rows(rules)], is_wide=True)


def _build_progress_section(solution: Solution, progress: Sequence[SolveProgress], value_label: str) -> Section:
    """Chart each method's estimates, the upper bound and the final value over time."""
    traces: list[Trace] = []
    for method in dict.fromkeys(update.method for update in progress if update.value is not None):
        points = [(update.seconds, update.value) for update in progress if update.method == method]
        traces.append(_build_line(method, points))
    bounds = [(update.seconds, update.upper_bound) for update in progress]
    bounds.append((solution.seconds, solution.upper_bound))
    if any(bound is not None for _, bound in bounds):
        traces.append(_build_line("upper bound", bounds) | {"line": {"color": ORANGE, "dash": "dash"}})
    final_point = _build_line("saved policy", [(solution.seconds, solution.value.mean)])
    traces.append(final_point | {"error_y": {"array": [solution.value.stderr]}, "marker": {"color": BLUE, "size": 11}})
    figure = build_figure(traces, build_axis("seconds", rangemode="tozero"), build_axis(value_label), showlegend=True)
    note = "Rough estimates during the optimization, and the value of the saved policy with its standard error."
    return Section("Progress", note, figure, is_wide=True)


def _build_line(name: str, points: Sequence[tuple[float, float | None]]) -> Trace:
    """Return a line through the pairs (seconds, value) that have a value."""
    return {
        "name": name,
        "x": [seconds for seconds, value in points if value is not None],
        "y": [value for _, value in points if value is not None],
        "mode": "lines+markers",
    }
