"""The work on one input, from its first batch to its output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from encoderq.window import Piece
from encoderq_ops.bulk.columns import Columns
from encoderq_ops.bulk.folder.inputs import Input
from encoderq_ops.bulk.folder.manifest import DRAFTS, failures_of
from encoderq_ops.bulk.folder.plan import Plan, Report
from encoderq_ops.bulk.folder.stores import Draft
from encoderq_ops.bulk.formats import WRITERS, Writer, provenance
from encoderq_ops.bulk.json_text import json_line
from encoderq_ops.bulk.sending import Pace
from encoderq_ops.reading.rows import UnreadableFile

#: Takes the pieces of a batch. These are called in order, in another thread than makes the batches.
Accept = Callable[[list[Piece]], None]
Batch = tuple[Accept, Sequence[Any]]


class InputJob(ABC):
    """Gives one input's batches, each with what takes its results."""

    def __init__(self, source: Input, plan: Plan, pace: Pace) -> None:
        self._source, self._plan, self._pace = source, plan, pace
        self.report = Report(source.name)
        #: The first result, whose precision is recorded. A fleet's workers may differ in that.
        self._first: Any = None
        self._drafts: dict[str, Draft] = {}
        self._writer: Writer | None = None

    def batches(self) -> Iterator[Batch]:
        """The last one is empty, and ends the job."""
        try:
            for batch in self._batches():
                if self.report.error:
                    break
                yield batch
            if self._source.has_changed():
                self._fail("it was changed during the run; run the command again")
        except UnreadableFile as error:
            self.report.error = str(error)
        except OSError as error:
            self._fail(str(error))
        yield self._end, []

    @abstractmethod
    def _batches(self) -> Iterator[Batch]: ...

    def _fail(self, cause: str) -> None:
        self.report.error = self.report.error or f"cannot read {self._source.location}: {cause}"

    def _write(self, columns: Columns) -> None:
        plan = self._plan
        if self._writer is None:
            self._writer = WRITERS[plan.format](self._draft(self._source.name).file)
            self._writer.about = provenance(plan.task, self._first or plan.sample, plan.options)
        try:
            self._writer.write(columns)
        except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
            # Only the type: the message could quote the row.
            self._fail(f"{plan.format} cannot hold the values of --keep ({type(error).__name__})")

    def _list_failure(self, failure: dict[str, Any]) -> None:
        self._draft(failures_of(self._source.name)).file.write(json_line(failure))
        self.report.failed += 1

    def _draft(self, name: str) -> Draft:
        if name not in self._drafts:
            self._drafts[name] = Draft(self._plan.out / name, self._plan.out / DRAFTS)
        return self._drafts[name]

    def _end(self, _pieces: list[Piece]) -> None:
        report = self.report
        if self._writer:
            with suppress(*[Exception] if report.error else []):
                self._writer.close()
        # The output comes last, since it marks the input as finished.
        for name in sorted(self._drafts, key=self._source.name.__eq__):
            (Draft.discard if report.error else Draft.publish)(self._drafts[name])
        if report.error:
            report.failed = report.truncated = 0
        report.fraction, report.has_ended = 1.0, True
