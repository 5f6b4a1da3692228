"""The rows that describe a solution and its decision list, for the terminal and for reports."""

from stratagem.agent import Solution, SolveProgress
from stratagem.agent.policy.rules.messages import DecisionList
from stratagem.formatting.values import Rows, format_count, format_estimate, format_list, format_number

_OPEN_LOOP_METHOD = "open-loop"
_EMPTY_LIST_TEXT = (
    "The search found no rule that improves on leaving every optional action idle. If the policy's value is higher, "
    "more time may find one."
)


def build_solution_rows(solution: Solution) -> Rows:
    """Return `[label, text]` for the value, its bounds, the method and the time."""
    value = solution.value
    value_text = format_estimate(value.mean, value.stderr)
    if solution.episodes:
        value_text += f", from {format_count(solution.episodes, 'new episodes')}"
    rows = [["value", value_text]]
    if solution.steps and solution.truncation_bounds:
        low, high = map(format_number, solution.truncation_bounds)
        rows.append([f"after step {solution.steps:,}", f"from {low} to {high}, which the value omits"])
    if solution.upper_bound is not None:
        is_optimal = not value.stderr and format_number(solution.upper_bound) == format_number(value.mean)
        rows.append(["upper bound", format_number(solution.upper_bound) + " (the policy is optimal)" * is_optimal])
    method = solution.method
    if method == _OPEN_LOOP_METHOD:
        method += ": no closed-loop method applies, so the policy is the best fixed plan found"
    rows.append(["method", method])
    if solution.method == _OPEN_LOOP_METHOD and solution.upper_bound is None:
        rows.append(["runs", "replan from this plan after each report, and may earn more than its value"])
    if solution.violated:
        rows.append(["violated", format_list(solution.violated)])
    return [*rows, ["time", f"{solution.seconds:,.1f} s"]]


def build_rule_rows(decision_list: DecisionList) -> Rows:
    """Return `[number, text]` for each rule."""
    return [[f"{number}.", rule.text] for number, rule in enumerate(decision_list.rules, 1)]


def format_rule_value(decision_list: DecisionList) -> str:
    """Return a sentence with the value of the rules."""
    estimate = format_estimate(decision_list.value.mean, decision_list.value.stderr)
    sample_text = format_count(decision_list.episodes, "new episodes")
    if decision_list.steps:
        sample_text += f" of {format_count(decision_list.steps, 'steps')}"
    return f"Value of {'these' if decision_list.rules else 'no'} rules: {estimate}, from {sample_text}."


def format_rule_semantics(decision_list: DecisionList) -> str:
    """Return how the rules combine or, if there are none, what that means."""
    return decision_list.otherwise if decision_list.rules else _EMPTY_LIST_TEXT


def format_solve_progress(progress: SolveProgress) -> str:
    """Return one line with the time, the method and what is known of the value."""
    text = f"{progress.seconds:.0f} s: {progress.method}"
    if progress.value is not None:
        text += f", best so far {progress.value:.5g}"
    if progress.upper_bound is not None:
        text += f", upper bound {progress.upper_bound:.5g}"
    return text
