"""The text form of the values of a run's candidate actions."""

from stratagem.agent import RunExplanation
from stratagem.agent.explanation.run_messages import CandidateAction
from stratagem.cli.rendering.tables import format_table
from stratagem.formatting.values import format_assignment, format_estimate, format_number


def format_run_explanation(explanation: RunExplanation) -> str:
    """Return a table of the candidates, with the method and the limits of the list."""
    if explanation.step is None:
        return "The run has ended, so it has no actions to compare."
    header = ["action", "expected value", "gain over the advised", ""]
    lines = [
        f"Step {explanation.step}, method: {explanation.method}",
        format_table([header, *map(_build_candidate_row, explanation.candidates)]),
    ]
    if explanation.value_kind == "lower_bound":
        lines.append("Each value is that of the best policy found, so the run may do better.")
    if not explanation.is_complete:
        lines.append("Not all joint actions are listed: they are too many, or need a higher `--seconds`.")
    return "\n".join(lines)


def _build_candidate_row(candidate: CandidateAction) -> list[str]:
    value = format_estimate(candidate.value, candidate.stderr)
    if candidate.upper_bound is not None and candidate.upper_bound > candidate.value:
        value += f" to {format_number(candidate.upper_bound)}"
    gain = "advised" if candidate.is_advised else format_estimate(candidate.gain, candidate.gain_stderr)
    violations = f"violates {', '.join(candidate.violated)}" if candidate.violated else ""
    return [format_assignment(candidate.act), value, gain, violations]
