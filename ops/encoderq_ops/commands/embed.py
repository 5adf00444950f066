"""`encoderq embed`."""

import time
from pathlib import Path
from typing import Any

import click

from encoderq.window import WINDOW
from encoderq_ops.bulk import command_line
from encoderq_ops.bulk.single.checkpoint import Checkpoint
from encoderq_ops.bulk.single.outputs import FORMATS, beside
from encoderq_ops.bulk.single.run import RunPlan, embed_file
from encoderq_ops.bulk.single.spool import FAILED
from encoderq_ops.flags import COUNT, flag, redis_flag, served_name_flag, tenant_flag
from encoderq_ops.reading.parquet import arrow
from encoderq_ops.reading.reader import Reader

_TASK_FIELDS = ("prompt", "prompt_name", "normalize", "dimensions", "dtype", "overflow")


def _check_id_column(_context: click.Context, _flag: click.Parameter, name: str | None) -> Any:
    if name == "":
        raise click.BadParameter("the name is empty")
    return name


@click.command("embed")
@click.argument(
    "file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
)
@flag(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .npy, .parquet or .jsonl file.",
)
@redis_flag
@served_name_flag
@tenant_flag
@command_line.reading_flags
@flag(
    "--id-column",
    once=True,
    metavar="NAME",
    callback=_check_id_column,
    help="A column to carry over to the output.",
)
@command_line.embedding_flags
@flag("--dtype", type=command_line.DTYPES, default="float32")
@flag(
    "--overflow",
    type=command_line.OVERFLOWS,
    default="truncate",
    help="For a text over the model's token limit.",
)
@command_line.batch_size_flag
@flag("--window", type=COUNT, default=WINDOW, help="The most requests that are open at once.")
@flag("--overwrite", is_flag=True, help="Replace the output if it exists.")
@flag("--restart", is_flag=True, help="Discard an unfinished run instead of resuming it.")
@command_line.quiet_flag
def command(*, file: Path, overwrite: bool, **given: Any) -> None:
    """Embed every row of FILE, in order. The same command resumes a run that was stopped.

    FILE is text with one to a line, CSV, TSV, JSON Lines or Parquet, gzipped or not, or - for
    standard input. The exit status is 3 if some rows failed; they are listed in OUT.failed.jsonl.
    """
    layout = command_line.take_layout(given)
    plan = RunPlan(fields={name: given.pop(name) for name in _TASK_FIELDS}, **given)
    _check_out(file, plan.out, overwrite)
    start = time.monotonic()
    with command_line.resumable(plan.out), Reader(file, layout) as reader:
        end, done_before = embed_file(reader, plan)
    for sentence in reader.notes.sentences():
        click.echo(f"{reader.name}: {sentence}", err=True)
    _sum_up(end, (end.rows - done_before) / (time.monotonic() - start), plan.out)


def _check_out(file: Path, out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in FORMATS:
        raise click.UsageError("the name after --out must end in .npy, .parquet or .jsonl")
    if not out.parent.is_dir():
        raise click.UsageError(f"there is no folder {out.parent} for --out")
    if out.exists() and file.exists() and out.samefile(file):
        raise click.UsageError("--out is the input file")
    if out.exists() and not overwrite:
        raise click.ClickException(f"{out} exists; to replace it, add --overwrite")
    if out.suffix.lower() == ".parquet":
        arrow()


def _sum_up(end: Checkpoint, rate: float, out: Path) -> None:
    click.echo(f"Wrote {end.rows:,} row(s) to {out}, at {rate:,.0f} rows/s.", err=True)
    if end.truncated:
        click.echo(
            f"{end.truncated:,} text(s) were cut at the token limit (see --overflow).", err=True
        )
    if end.failed:
        click.echo(f"{end.failed:,} row(s) failed: see {beside(out, FAILED)}", err=True)
        raise SystemExit(command_line.SOME_ROWS_FAILED)
