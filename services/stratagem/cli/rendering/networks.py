"""The text form of a network's marginals, and of the notes on a learned network."""

from shlex import quote
from typing import TYPE_CHECKING

from stratagem.agent import Answer
from stratagem.cli.output import escape_control_characters
from stratagem.cli.rendering.tables import format_table
from stratagem.formatting.values import format_count, format_list, format_number

if TYPE_CHECKING:
    from stratagem.agent.learning.messages import LearningNotes


def format_marginals(answer: Answer) -> str:
    """Return a table with one row for each state of each queried node."""
    rows = [["node", "state", "p"]]
    for node, probabilities in answer.marginals.items():
        error_suffix = f" ± {answer.stderr[node]:.1g}" if node in answer.stderr else ""
        for state_index, (state, probability) in enumerate(probabilities.items()):
            rows.append([node if state_index == 0 else "", state, format_number(probability) + error_suffix])
    text = format_table(rows)
    if answer.stderr:
        text += "\n\nA value with ± is a Monte Carlo estimate with its standard error."
    return text


def format_learning_notes(notes: LearningNotes, output_file: str) -> str:
    """Return the size of the learned network, and one line for each decision that the learner made about the data."""
    network_size = f"{format_count(notes.nodes, 'nodes')} and {format_count(len(notes.arcs), 'arcs')}"
    data_size = f"{format_count(notes.rows, 'rows')} with {format_count(notes.empty_cells, 'missing values')}"
    lines = [f"Wrote {output_file}: {network_size}, from {data_size}."]
    for name, bin_edges in notes.cuts.items():
        lines.append(f"{name} is discretized at {', '.join(f'{edge:g}' for edge in bin_edges)}.")
    lines += [f"{name} is omitted, because {reason}." for name, reason in notes.left_out.items()]
    lines += [f"{name} has no values, so it is learned as a latent node." for name in notes.latent]
    lines += _describe_labels(notes)
    if notes.reversible:
        arcs = format_list(["->".join(arc) for arc in notes.reversible])
        lines.append(f"The data does not identify the direction of these arcs: {arcs}.")
        lines.append("The effect of an intervention depends on it. Fix the directions with --require.")
    return escape_control_characters("\n".join(lines))


def _describe_labels(notes: LearningNotes) -> list[str]:
    """Return a line for each decision about a column's labels, with the option that reverses it."""
    lines = []
    for column in notes.merged_labels | notes.missing_markers:
        conversions = [f"{label!r} as {state!r}" for label, state in notes.merged_labels.get(column, {}).items()]
        for marker, count in notes.missing_markers.get(column, {}).items():
            conversions.append(f"{marker!r} as missing ({format_count(count, 'cells')})")
        lines.append(
            f"{column}: read {', '.join(conversions)}. To keep each spelling, use --exact-labels {quote(column)}."
        )
    for column, labels in notes.kept_labels.items():
        lines.append(
            f"{column}: kept {', '.join(map(repr, labels))} as written. "
            f"To ignore case and read markers as missing, use --normalize-labels {quote(column)}."
        )
    return lines
