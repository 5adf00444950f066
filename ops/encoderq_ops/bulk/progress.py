"""Says how far a run is: in place on a terminal, and else in a line now and then."""

import sys
from collections import deque
from datetime import timedelta
from time import monotonic

import click

_TERMINAL_EVERY_S = 0.25
_LOG_EVERY_S = 10.0
# The rate is that since so many reports ago, so that it forgets a stall.
_REPORTS_KEPT = 40


class Progress:
    def __init__(self, rows: int, *, is_quiet: bool) -> None:
        self._is_quiet = is_quiet
        self._is_terminal = sys.stderr.isatty()
        self._marks = deque([(monotonic(), rows)], _REPORTS_KEPT)
        self._is_line_open = False

    def update(self, rows: int, failed: int, fraction: float | None) -> None:
        now = monotonic()
        if now - self._marks[-1][0] < (_TERMINAL_EVERY_S if self._is_terminal else _LOG_EVERY_S):
            return
        since, rows_then = self._marks[0]
        self._marks.append((now, rows))
        rate = (rows - rows_then) / (now - since)
        parts = [f"{rows:,} rows", f"{rate:,.0f} rows/s"]
        if fraction and rate:
            left = timedelta(seconds=round(rows * (1 / fraction - 1) / rate))
            parts += [f"{fraction:.0%}", f"{left} left"]
        self._show("   ".join([*parts, f"{failed:,} failed"] if failed else parts))

    def waiting(self, why: str) -> None:
        self._show(f"Waiting: {why}")

    def close(self) -> None:
        if self._is_line_open:
            click.echo("\r\x1b[K", err=True, nl=False)
        self._is_line_open = False

    def _show(self, line: str) -> None:
        if not self._is_quiet:
            self.close()
            click.echo(line, err=True, nl=not self._is_terminal)
            self._is_line_open = self._is_terminal
