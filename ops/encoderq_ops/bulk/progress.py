"""Watches a run: shows how far it is, and notices a cancel of its job."""

import shutil
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Any

import click

from encoderq import Cancelled, keys
from encoderq.retries import OUTAGES

_TERMINAL_EVERY_S = 0.25
# In a log, the first lines come sooner: each wait is twice the last, up to the longest.
_FIRST_LOG_S, _LONGEST_LOG_S = 2.0, 10.0
# The rate is that since so many reports ago, so that it forgets a stall.
_REPORTS_KEPT = 40
_BAR_CHARS = 20


class Progress:
    def __init__(self, done: float, *, is_quiet: bool, unit: str = "rows") -> None:
        self._is_quiet, self._unit = is_quiet, unit
        self._is_terminal = sys.stderr.isatty()
        self._every_s = _TERMINAL_EVERY_S if self._is_terminal else _FIRST_LOG_S
        self._marks = deque([(monotonic(), done)], _REPORTS_KEPT)
        self._is_line_open = False

    def update(self, done: float, failed: int, fraction: float | None) -> None:
        now = monotonic()
        if now - self._marks[-1][0] < self._every_s:
            return
        if not self._is_terminal:
            self._every_s = min(2 * self._every_s, _LONGEST_LOG_S)
        since, done_then = self._marks[0]
        self._marks.append((now, done))
        rate = (done - done_then) / (now - since)
        parts = [f"{done:,.0f} {self._unit}", f"{rate:,.0f} {self._unit}/s"]
        if fraction and rate:
            left = timedelta(seconds=round(max(done * (1 / fraction - 1) / rate, 0)))
            parts += [f"{fraction:.0%}", f"{left} left"]
            if self._is_terminal:
                parts.insert(0, f"[{'#' * int(fraction * _BAR_CHARS):-<{_BAR_CHARS}}]")
        self._show("   ".join([*parts, f"{failed:,} failed"] if failed else parts))

    def say(self, line: str, *, even_if_quiet: bool = False) -> None:
        """Show a line that stays."""
        if even_if_quiet or not self._is_quiet:
            self.close()
            click.echo(line, err=True)

    def waiting(self, why: str) -> None:
        self._show(f"Waiting: {why}")

    def close(self) -> None:
        if self._is_line_open:
            click.echo("\r\x1b[K", err=True, nl=False)
        self._is_line_open = False

    def _show(self, line: str) -> None:
        if not self._is_quiet:
            self.close()
            if self._is_terminal:  # a line that wrapped could not be wiped
                line = line[: shutil.get_terminal_size().columns - 1]
            click.echo(line, err=True, nl=not self._is_terminal)
            self._is_line_open = self._is_terminal


_EVERY_S = 0.25
_AT_ONCE = 10_000


class JobWatch:
    """Notices a job's cancel, which its requests would not if none was open at that moment."""

    def __init__(self, redis: Any, job: str) -> None:
        self._redis = redis
        self._job = job.encode()
        newest = redis.xrevrange(keys.CANCELS, count=1)
        self._last = newest[0][0] if newest else b"0-0"
        self._looked_at = 0.0

    def check(self) -> None:
        """Raises `Cancelled`."""
        if time.monotonic() - self._looked_at < _EVERY_S:
            return
        with suppress(*OUTAGES):
            while read := self._redis.xread({keys.CANCELS: self._last}, _AT_ONCE):
                if any(fields.get(b"job") == self._job for _, fields in read[0][1]):
                    raise Cancelled("the job was cancelled")
                self._last = read[0][1][-1][0]
        self._looked_at = time.monotonic()
