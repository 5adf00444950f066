"""One run of `encoderq embed`, from the start or from a checkpoint."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from encoderq import Client, EmbedResult, EncoderqError
from encoderq.connection import RedisTarget, connect
from encoderq.dispatcher import RequestDispatcher
from encoderq.retries import retry_outages
from encoderq.transport import finish
from encoderq.transport.blocking import BlockingTransport
from encoderq.window import BatchResult, Window
from encoderq_ops.bulk import batches
from encoderq_ops.bulk.batches import Batch
from encoderq_ops.bulk.checkpoint import Checkpoint
from encoderq_ops.bulk.outputs import Output
from encoderq_ops.bulk.progress import JobWatch, Progress
from encoderq_ops.bulk.spool import Spool
from encoderq_ops.reading.reader import Reader
from encoderq_ops.reading.rows import UnreadableFile

_FIRST_REPLY_S = 120.0
_MAX_QUEUED = 100_000
# Nobody is watching, so a run outwaits much. If it does give up, it can be resumed.
_PATIENCE_S = 600.0


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The settings of a run. `fields` are those of the `embed` task."""

    redis: str
    model: str | None
    out: Path
    fields: dict[str, Any]
    batch_size: int
    window: int
    restart: bool
    quiet: bool


def embed_file(reader: Reader, plan: RunPlan) -> tuple[Checkpoint, int]:
    """Gives the state at the end, and how many of its rows were done before this run."""
    layout, has_ids = reader.layout, reader.layout.id_column is not None
    rows = iter(reader)
    rows = chain([next(rows)], rows)  # a file that cannot be read at all leaves nothing behind
    for guess in reader.notes.take_guesses():  # a wrong one should not cost a night
        click.echo(f"{reader.name}: {guess}", err=True)
    sample = _try_one(plan)
    settings = {
        "model": sample.model,
        "revision": sample.revision,
        "column": layout.column,
        "id_column": layout.id_column,
        "keep_blank_rows": layout.keep_blank_rows,
        **plan.fields,
    }
    job = f"embed-{os.urandom(6).hex()}"
    fresh = Checkpoint(job=job, settings=settings, input_bytes=reader.source.size)
    dispatcher = RequestDispatcher(
        BlockingTransport(plan.redis), sample.model, _MAX_QUEUED, _PATIENCE_S, _PATIENCE_S
    )

    with Spool(plan.out, fresh, sample.vectors[0], plan.restart) as spool:
        start = spool.state
        if spool.earlier_job:
            finish(dispatcher.cancel_job(spool.earlier_job))
        # Only now: a resumed run keeps the label that it has just cancelled.
        watch = retry_outages(lambda: JobWatch(connect(plan.redis), start.job), _PATIENCE_S)
        if not plan.quiet:
            resuming = f", resuming after {start.rows:,} rows" if start.rows else ""
            click.echo(f"Embedding with {sample.model} as job {start.job}{resuming}.", err=True)
        batches.skip_done(rows, start, plan.batch_size, has_ids)
        with (
            Output(plan.out, spool) as output,
            closing(Progress(start.rows, is_quiet=plan.quiet)) as progress,
        ):
            fields = {**plan.fields, "job": start.job}
            window = Window(
                dispatcher, plan.window, fields, on_wait=progress.waiting, revision=sample.revision
            )
            to_do = batches.cut(rows, plan.batch_size, has_ids, start.digest)

            def keep(batch: Batch, pieces: list[BatchResult], fraction: float | None) -> None:
                spool.append(batch, pieces)
                progress.update(spool.state.rows, spool.state.failed, fraction)

            try:
                with closing(window), _one_behind() as behind:
                    for batch, fraction in _oldest(to_do, window, reader):
                        watch.check()
                        behind(partial(keep, batch, finish(window.take()), fraction))
                        output.check()
                reader.check_unchanged()
            except UnreadableFile:
                spool.allow_mending()
                raise
            output.publish()
    return spool.state, start.rows


@contextmanager
def _one_behind() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Runs calls in turn in another thread: a batch is written while the next is fetched."""
    running: list[Future[None]] = []

    def wait() -> None:
        while running:
            running.pop().result()

    def start(call: Callable[[], None]) -> None:
        wait()
        running.append(thread.submit(call))

    with ThreadPoolExecutor(1) as thread:
        yield start
        wait()


def _oldest(
    to_do: Iterator[Batch], window: Window, reader: Reader
) -> Iterator[tuple[Batch, float | None]]:
    """Keeps the window full, and gives the batch to take next, with its place in the input."""
    sent: deque[tuple[Batch, float | None]] = deque()
    for batch in to_do:
        finish(window.put(batch.texts))
        sent.append((batch, reader.fraction_at(batch.lines[-1])))
        if window.is_full:
            yield sent.popleft()
    yield from sent


def _try_one(plan: RunPlan) -> EmbedResult:
    """Embed one text, which checks the flags and shows the revision and the vectors' shape."""
    with Client(plan.redis, reconnect_s=RedisTarget(plan.redis).patience_s) as client:
        served = client.models()
        if not served:
            raise EncoderqError("no worker is alive; start one with `encoderq worker --model ID`")
        model = plan.model or (served[0] if len(served) == 1 else None)
        if model not in served:
            cause = f"no live worker serves {model!r}" if model else "several models are served"
            raise EncoderqError(f"{cause}; choose among {', '.join(served)} with --model")
        return client.embed(["a"], model=model, timeout=_FIRST_REPLY_S, **plan.fields)
