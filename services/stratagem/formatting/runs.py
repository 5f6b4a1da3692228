"""Formatting of runs and simulations: the effect of each report or amendment, and the comparison of policies."""

from stratagem.agent import Amendment, Decision, Line, Mission, Report
from stratagem.agent.formats.json_lines import serialize_run_event
from stratagem.agent.model.nodes import BOOLEAN_STATES, find_state
from stratagem.agent.responses import RiskBudget
from stratagem.formatting.plans import format_predicate, get_step_actions, get_value_label
from stratagem.formatting.values import MAX_LISTED_ITEMS, Rows, format_assignment, format_number
from stratagem.simulations import Simulation

_MIN_VISIBLE_PARAMETER_CHANGE = 0.0005  # Half a unit in the third decimal.
_MAX_NAMED_FALSE_NODES = 4

_POLICY_SOURCE_TEXTS = {"saved": "from the policy file", "online": "planned online; the policy file does not cover it"}


def format_event_title(event: Line) -> str:
    """Return the heading of a report or an amendment, such as `Step 3 (what if)`."""
    title = "Amendment" if isinstance(event, Amendment) else f"Step {event.step}"
    return f"{title} (what if)" if event.what_if else title


def build_event_rows(event: Line, before: Decision, after: Decision, mission: Mission) -> Rows:
    """Return `[label, text]` rows for a run event and for what it changed.

    Args:
        event: The report or the amendment.
        before: The decision that preceded the event.
        after: The decision that the event produced.
        mission: The run's mission, which determines the label of the value.
    """
    if isinstance(event, Amendment):
        rows = [["amended", serialize_run_event(event)]]
    else:
        rows = _build_report_rows(event, before, after, mission)
    if after.step:
        plan_changes = _list_plan_changes(before, after)
        rows += _label_first_row("plan", plan_changes or ["unchanged"])
        if plan_changes or isinstance(event, Amendment) or not after.plan.optimal:
            rows.append(["reason", after.reason])
    rows += _build_status_rows(before, after)
    rows += build_outlook_rows(after)
    value_change = f"{format_number(before.plan.value.mean)} → {format_number(after.plan.value.mean)}"
    if after.lost_goals:
        value_change += " (of the remaining goals)"
    elif after.policy_source == "saved":
        value_change += " (of the fixed plan, not of the policy)"
    rows.append([get_value_label(mission), value_change])
    return rows


def build_outlook_rows(decision: Decision) -> Rows:
    """Return `[label, text]` rows for the risk budgets, the value with replanning, and an approximate belief."""
    # The tightest constraints come first.
    risk_budgets = sorted(decision.risk_budgets, key=lambda budget: (not budget.occurred, budget.slack))
    rows = _label_first_row("risk budget", [_format_risk_budget(budget) for budget in risk_budgets[:MAX_LISTED_ITEMS]])
    if len(risk_budgets) > MAX_LISTED_ITEMS:
        rows.append(["", f"… and {len(risk_budgets) - MAX_LISTED_ITEMS:,} more"])
    lookahead = decision.lookahead
    if lookahead and lookahead.value is not None:
        value_text = _format_mean_and_stderr(lookahead.value, lookahead.stderr or None)
        value_text += f" ({get_lookahead_value_label(lookahead.value_kind)})"
        if lookahead.gap:
            value_text += f", at most {format_number(lookahead.gap)} below the optimum"
        rows.append(["with replanning", value_text])
    if decision.policy_source:
        rows.append(["policy", _POLICY_SOURCE_TEXTS[decision.policy_source]])
    if decision.belief_method not in ("", "exact"):
        stderr_text = format_number(decision.belief_stderr)
        rows.append(["belief", f"approximate ({decision.belief_method}), with a standard error of up to {stderr_text}"])
    return rows


def get_lookahead_value_label(value_kind: str) -> str:
    """Return the label for the `value_kind` of a decision's lookahead."""
    return "forecast" if value_kind == "forecast" else "lower bound"


def build_simulation_summary_rows(simulation: Simulation) -> Rows:
    """Return `[label, text]` rows for the policy, the episode count, the mean payoff and the decision time."""
    mean_text = _format_mean_and_stderr(simulation.mean, simulation.stderr)
    if simulation.stderr is not None:
        mean_text += " (standard error)"
    reward_rows = [
        [f"  {name}", _format_mean_and_stderr(mean, simulation.rewards_stderr.get(name))]
        for name, mean in simulation.rewards.items()
    ]
    if simulation.mean_per_step is not None:
        bounds_text = " to ".join(map(format_number, simulation.truncation_bounds))
        reward_rows += [
            ["steps", f"{simulation.steps:,}; later steps would add {bounds_text}"],
            ["per step", _format_mean_and_stderr(simulation.mean_per_step, simulation.mean_per_step_stderr)],
        ]
    timing = simulation.decision_seconds
    return [
        ["policy", simulation.policy],
        ["episodes", f"{simulation.episodes:,}"],
        ["mean", mean_text],
        *reward_rows,
        ["decisions", f"{timing.median * 1000:,.1f} ms (median), {timing.max * 1000:,.1f} ms (maximum)"],
    ]


def build_policy_comparison_rows(simulation: Simulation) -> Rows:
    """Return a header, and a row for each baseline policy with its paired difference from the simulated policy."""
    rows = [["baseline (same scenarios)", "mean", f"advantage of {simulation.policy}", "95% confidence interval"]]
    for baseline in simulation.against:
        mean_text = _format_mean_and_stderr(baseline.mean, baseline.stderr)
        advantage_text = _format_mean_and_stderr(baseline.lead, baseline.lead_stderr)
        interval_text = " to ".join(map(format_number, baseline.lead_interval or ()))
        rows.append([baseline.policy, mean_text, advantage_text, interval_text])
    return rows


def _label_first_row(label: str, texts: list[str]) -> Rows:
    """Return a row for each text, of which only the first has the label."""
    return [[label if index == 0 else "", text] for index, text in enumerate(texts)]


def _build_report_rows(report: Report, before: Decision, after: Decision, mission: Mission) -> Rows:
    """Return the rows for a report's actions and observations, and for the advice that it deviates from."""
    rows = []
    if report.doing:
        rows.append(["started", format_assignment(report.doing)])
    if report.done is not None:
        executed_actions = get_step_actions(after.plan, report.step)
        if executed_actions is None:  # The plan of an ongoing run has no completed steps.
            executed_actions = _drop_idle_actions(report.done, mission)
        rows.append(["executed", format_assignment(executed_actions)])
        if report.step == before.step and executed_actions != before.act:
            rows.append(["advised", format_assignment(before.act)])
    rows.append(["observed", _format_observations(report.observed)])
    if report.likelihoods:
        rows.append(["soft evidence", ", ".join(report.likelihoods)])
    return rows


def _drop_idle_actions(state_by_action: dict[str, str], mission: Mission) -> dict[str, str]:
    """Return reported actions without the idle ones, as a plan lists them."""

    def is_idle(name: str, state: str) -> bool:
        action = mission.actions.get(name)
        if action is None or name in mission.effects:  # An action that sets an effect has no idle state.
            return False
        return find_state(state, action.list_declared_states() or BOOLEAN_STATES) == 0

    return {name: state for name, state in state_by_action.items() if not is_idle(name, state)}


def _format_observations(observations: dict[str, str]) -> str:
    """Return the observed states, with only a count for the false nodes if there are many."""
    other_observations = {name: state for name, state in observations.items() if state != "false"}
    false_count = len(observations) - len(other_observations)
    if false_count <= _MAX_NAMED_FALSE_NODES:
        return format_assignment(observations)
    if other_observations:
        return f"{format_assignment(other_observations)}; {false_count} more, all false"
    return f"{false_count} nodes, all false"


def _list_plan_changes(before: Decision, after: Decision) -> list[str]:
    """Return the old and the new actions of the first steps at which the plan changed."""
    changed_steps = sorted({change.step for change in after.changes})
    descriptions = []
    for step in changed_steps[:MAX_LISTED_ITEMS]:
        # An amendment may have extended the horizon, and an ongoing run's window moves.
        old_actions = get_step_actions(before.plan, step) or {}
        new_actions = get_step_actions(after.plan, step) or {}
        descriptions.append(f"step {step}: {format_assignment(old_actions)} → {format_assignment(new_actions)}")
    if len(changed_steps) > MAX_LISTED_ITEMS:
        descriptions.append(f"… and {len(changed_steps) - MAX_LISTED_ITEMS:,} more steps")
    return descriptions


def _build_status_rows(before: Decision, after: Decision) -> Rows:
    """Return a row for each non-empty list in the run's state, such as its change alarms and its stock."""
    items_by_label = {
        "change alarm": [
            f"{format_assignment({alarm.node: alarm.state})} {alarm.seen} times since step {alarm.since}, "
            f"expected {alarm.expected:.1f}"
            for alarm in after.surprises
        ],
        "in progress": [
            f"{format_assignment({name: action.state})} until step {action.ends}"
            for name, action in after.under_way.items()
        ],
        "stock": [f"{name} {amount:g}" for name, amount in after.stock.items()],
        "parameters": _list_parameter_changes(before, after),
        "pruned": [name for name in after.pruned if name not in before.pruned and after.step],
        "lost goals": _list_newly_lost_goals(before, after),
        "violates": after.violated,
    }
    rows = []
    for label, items in items_by_label.items():
        if len(items) > MAX_LISTED_ITEMS:
            rows.append([label, ", ".join([*items[:MAX_LISTED_ITEMS], "…"])])
        elif items:
            rows.append([label, ", ".join(items)])
    return rows


def _list_parameter_changes(before: Decision, after: Decision) -> list[str]:
    """Return the old and the new posterior mean of each parameter that changed visibly."""
    descriptions = []
    for name, estimate in after.parameters.items():
        old_mean = before.parameters.get(name, estimate).mean
        if abs(estimate.mean - old_mean) >= _MIN_VISIBLE_PARAMETER_CHANGE:
            descriptions.append(f"{name} {old_mean:.3f} → {estimate.mean:.3f}")
    return descriptions


def _list_newly_lost_goals(before: Decision, after: Decision) -> list[str]:
    """Return the goals that became unreachable between the two decisions."""
    descriptions = []
    for goal in after.lost_goals:
        if goal not in before.lost_goals:
            qualifier = " (not proved)" if goal in after.unproved_lost_goals else ""
            descriptions.append(format_predicate(goal) + qualifier)
    return descriptions


def _format_risk_budget(budget: RiskBudget) -> str:
    """Return a chance constraint with its current probability and its allowed range."""
    text = f"{format_predicate(budget)}: p = {budget.p:.4g}, allowed {budget.min:.4g} to {budget.max:.4g}"
    if budget.occurred:
        text += "; the constrained outcome has occurred"
    if budget.slack < 0:
        text += f"; over budget by {-budget.slack:.3g}"
    return text


def _format_mean_and_stderr(mean: float, stderr: float | None) -> str:
    """Return `mean ± stderr`. Unlike `format_estimate`, it shows every error that is not None, in full."""
    if stderr is None:
        return format_number(mean)
    return f"{format_number(mean)} ± {format_number(stderr)}"
