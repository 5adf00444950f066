"""One run of `encoderq embed`, from the start or from a checkpoint."""

import os
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from encoderq.connection import connect
from encoderq.items import BATCH_CHARS, Items
from encoderq.retries import retry_outages
from encoderq.transport import finish
from encoderq.window import Piece, Window
from encoderq_ops.bulk.formats import provenance
from encoderq_ops.bulk.progress import JobWatch, Progress
from encoderq_ops.bulk.sending import (
    LEAST_CHARS,
    PATIENCE_S,
    Pace,
    answered,
    in_background,
    patient_dispatcher,
    try_one,
)
from encoderq_ops.bulk.single import batches
from encoderq_ops.bulk.single.batches import Batch
from encoderq_ops.bulk.single.checkpoint import Checkpoint
from encoderq_ops.bulk.single.outputs import Output
from encoderq_ops.bulk.single.spool import Spool
from encoderq_ops.reading.reader import Reader
from encoderq_ops.reading.rows import UnreadableFile

_TEXTS = Items("embed")


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The settings of a run. `fields` are those of the `embed` task."""

    redis: str
    tenant: str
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
    sample = try_one(plan.redis, plan.tenant, plan.model, _TEXTS, plan.fields)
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
    dispatcher, pace = patient_dispatcher(plan.redis, plan.tenant, sample.model), Pace()

    with Spool(plan.out, fresh, sample.vectors, plan.restart) as spool:
        start = spool.state
        if spool.earlier_job:
            finish(dispatcher.cancel_job(spool.earlier_job))
        # Only now: a resumed run keeps the label that it has just cancelled.
        watch = retry_outages(lambda: JobWatch(connect(plan.redis), start.job), PATIENCE_S)
        if not plan.quiet:
            resuming = f", resuming after {start.rows:,} rows" if start.rows else ""
            click.echo(f"Embedding with {sample.model} as job {start.job}{resuming}.", err=True)
        batches.skip_done(rows, start, plan.batch_size, has_ids)
        with (
            Output(plan.out, spool, provenance("embed", sample, plan.fields)) as output,
            closing(Progress(start.rows, is_quiet=plan.quiet)) as progress,
        ):
            fields = {**plan.fields, "job": start.job}
            window = Window(
                dispatcher,
                _TEXTS,
                plan.window,
                fields,
                on_wait=progress.waiting,
                revision=sample.revision,
            )
            most_chars = partial(pace.size, LEAST_CHARS, BATCH_CHARS)
            to_do = batches.cut(rows, plan.batch_size, has_ids, start.digest, most_chars)
            placed = (((x, reader.fraction_at(x.lines[-1])), x.texts) for x in to_do)

            def keep(batch: Batch, pieces: list[Piece], fraction: float | None) -> None:
                spool.append(batch, pieces)
                pace.note(sum(map(len, batch.texts)))
                progress.update(spool.state.rows, spool.state.failed, fraction)

            try:
                with closing(window), in_background() as background:
                    for (batch, fraction), pieces in answered(window, placed):
                        watch.check()
                        background(partial(keep, batch, pieces, fraction))
                        output.check()
                reader.check_unchanged()
            except UnreadableFile:
                spool.allow_mending()
                raise
            output.publish()
    return spool.state, start.rows
