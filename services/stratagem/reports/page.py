"""Rendering of a report's sections into the Jinja template `page.html`, which escapes all text and embeds Plotly."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from stratagem.reports.charts import Figure


@dataclass(frozen=True)
class Section:
    """One panel of the page's two-column grid.

    Attributes:
        title: The heading.
        note: Sentences shown below the heading.
        figure: A chart, if the section has one.
        rows: A table's header, followed by its data rows. A table without data rows is not shown.
        is_wide: Whether the section spans both columns.
    """

    title: str
    note: str = ""
    figure: Figure | None = None
    rows: Sequence[Sequence[str]] = ()
    is_wide: bool = False


@dataclass(frozen=True)
class TimelineFrame:
    """The sections that are shown at one position of a run's timeline slider."""

    title: str
    sections: list[Section]


def render_page(
    title: str,
    summary_rows: Sequence[Sequence[str]],
    sections: Iterable[Section | None],
    frames: Sequence[TimelineFrame] = (),
) -> str:
    """Return the HTML text of a report.

    Args:
        title: The page's title and main heading.
        summary_rows: `[label, text]` pairs that are shown below the heading.
        sections: The panels in display order. None is skipped.
        frames: The frames of the timeline, which is omitted if there are none.
    """
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        title=title,
        summary_rows=summary_rows,
        sections=_widen_unpaired_section([section for section in sections if section]),
        frames=frames,
        plotly_script=Markup(get_plotlyjs()),
    )


def _widen_unpaired_section(sections: list[Section]) -> list[Section]:
    """Make the last narrow section wide if their count is odd, so that the grid has no empty cell."""
    narrow_indices = [index for index, section in enumerate(sections) if not section.is_wide]
    balanced = list(sections)
    if len(narrow_indices) % 2:
        last_index = narrow_indices[-1]
        balanced[last_index] = replace(sections[last_index], is_wide=True)
    return balanced
