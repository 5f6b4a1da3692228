"""A rate-limited progress line on standard error."""

import sys
from time import monotonic
from typing import Self

_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 2.0
_ERASE_TO_END_OF_LINE = "\x1b[K"


class ProgressLine:
    """A context manager that shows progress. On a terminal it rewrites one line; elsewhere it appends lines."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._interval_seconds = _TERMINAL_INTERVAL_SECONDS if self._is_terminal else _LOG_INTERVAL_SECONDS
        self._next_update_time = monotonic() + self._interval_seconds / 2
        self._has_shown_text = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            print(f"\r{_ERASE_TO_END_OF_LINE}", end="", file=sys.stderr, flush=True)

    def show_text(self, text: str) -> None:
        """Show `text`, unless the previous update was too recent."""
        if monotonic() < self._next_update_time:
            return
        self._next_update_time = monotonic() + self._interval_seconds
        self._has_shown_text = True
        line_ending = f"{_ERASE_TO_END_OF_LINE}\r" if self._is_terminal else "\n"
        print(text, end=line_ending, file=sys.stderr, flush=True)

    def show_final_text(self, text: str) -> None:
        """Append `text` to a log that has progress lines, so that the last of them is not mistaken for the result."""
        if self._has_shown_text and not self._is_terminal:
            print(text, file=sys.stderr, flush=True)

    def show_episode(self, episode_index: int, episode_count: int) -> None:
        """Show that the episode with the 0-based `episode_index` has finished."""
        self.show_text(f"{episode_index + 1} of {episode_count} episodes")
