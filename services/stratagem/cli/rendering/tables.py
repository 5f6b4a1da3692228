"""Plain-text tables with left-aligned columns."""

from collections.abc import Iterable, Sequence

from stratagem.cli.output import escape_control_characters
from stratagem.formatting.values import MAX_LISTED_ITEMS

_COLUMN_GAP = "  "  # Also the indentation.


def format_table(rows: Iterable[Sequence[str]]) -> str:
    """Return `rows`, which have equal lengths, as indented lines with control characters escaped."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [_COLUMN_GAP + _COLUMN_GAP.join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows]
    return escape_control_characters("\n".join(lines))


def format_truncated_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table of `header` and the first `MAX_LISTED_ITEMS` rows, with the count of any further rows."""
    shown_rows = list(rows[:MAX_LISTED_ITEMS])
    omitted_count = len(rows) - len(shown_rows)
    if omitted_count:
        padding = [""] * (len(header) - 1)
        shown_rows.append([f"… {omitted_count:,} more with --json", *padding])
    return format_table([header, *shown_rows])
