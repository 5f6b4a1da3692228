"""Formatting of single values: numbers, estimates, counts, lists and state assignments."""

from collections.abc import Mapping, Sequence

type Rows = list[list[str]]  # The cells of a text table, as [row][column].

MAX_LISTED_ITEMS = 12

_MIN_GROUPED_MAGNITUDE = 1000  # From here on, a number has thousands separators and one decimal.
_MIN_FIXED_POINT_MAGNITUDE = 0.001  # Below this, a number is in scientific notation.
_DISPLAY_RESOLUTION = 5e-5  # Half a unit in the fourth decimal.


def format_count(count: int, plural_noun: str) -> str:
    """Return a count with its noun, such as `1 node` or `1,200 nodes`. The plural must end in `s`."""
    noun = plural_noun.removesuffix("s") if count == 1 else plural_noun
    return f"{count:,} {noun}"


def format_list(items: Sequence[str], max_items: int = MAX_LISTED_ITEMS) -> str:
    """Join the first `max_items` items with commas, and append the count of the omitted ones."""
    text = ", ".join(items[:max_items])
    if len(items) > max_items:
        text += f", and {len(items) - max_items:,} more"
    return text


def format_number(value: float) -> str:
    """Return `value` with four decimals, with one if it is large, or in scientific notation if it is small."""
    if abs(value) >= _MIN_GROUPED_MAGNITUDE:
        return f"{value:,.1f}"
    if value == 0 or abs(value) >= _MIN_FIXED_POINT_MAGNITUDE:
        return f"{value:.4f}"
    return f"{value:.2e}"


def is_stderr_visible(mean: float, stderr: float | None) -> bool:
    """Return whether the standard error is large enough to affect the digits that `format_number(mean)` shows."""
    if not stderr:
        return False
    is_fixed_point = abs(mean) >= _MIN_FIXED_POINT_MAGNITUDE
    scale = max(abs(mean), 1) if is_fixed_point else abs(mean)
    return stderr >= _DISPLAY_RESOLUTION * scale


def format_estimate(mean: float, stderr: float | None) -> str:
    """Return `mean ± stderr`, with one significant digit of the error. A negligible error is omitted."""
    if not is_stderr_visible(mean, stderr):
        return format_number(mean)
    rounded_stderr = float(f"{stderr:.1g}")
    return f"{format_number(mean)} ± {rounded_stderr:,g}"


def format_assignment(state_by_name: Mapping[str, str]) -> str:
    """Return the states of some nodes or actions, sorted by name, such as `dig, no rain, speed=fast`."""
    terms = [_format_state(name, state) for name, state in sorted(state_by_name.items())]
    return ", ".join(terms) or "nothing"


def _format_state(name: str, state: str) -> str:
    """Return `name=state`, or a shorter form for a Boolean state."""
    if state == "true":
        return name
    if state == "false":
        return f"no {name}"
    return f"{name}={state}"
