"""`encoderq embed`."""

import gc
import signal
import time
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import click

from encoderq import Cancelled
from encoderq._malloc import keep_freed_buffers
from encoderq.window import BATCH_SIZE, WINDOW
from encoderq_ops.bulk.checkpoint import Checkpoint
from encoderq_ops.bulk.outputs import beside
from encoderq_ops.bulk.run import RunPlan, embed_file
from encoderq_ops.bulk.spool import FAILED
from encoderq_ops.bulk.writers import WRITERS
from encoderq_ops.flags import COUNT, flag, redis_flag, served_name_flag, switch
from encoderq_ops.reading.parquet import arrow
from encoderq_ops.reading.reader import Reader
from encoderq_ops.reading.rows import Format, InputLayout

_SOME_ROWS_FAILED = 3
_INTERRUPTED = 130
_TASK_FIELDS = ("prompt", "prompt_name", "normalize", "dimensions", "dtype", "overflow")


def _check_encoding(_context: click.Context, _flag: click.Parameter, name: str | None) -> Any:
    try:
        "a".encode(name or "ascii")
    except (LookupError, UnicodeError):
        raise click.BadParameter("try a name such as utf-8, cp1251 or shift_jis") from None
    return name


def _check_id_column(_context: click.Context, _flag: click.Parameter, name: str | None) -> Any:
    if name == "":
        raise click.BadParameter("the name is empty")
    return name


def _check_delimiter(_context: click.Context, _flag: click.Parameter, given: str | None) -> Any:
    delimiter = "\t" if given in ("tab", r"\t") else given
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n '):
        raise click.BadParameter("it must be one character other than a quote or a space, or `tab`")
    return delimiter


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
@flag(
    "--column", once=True, metavar="NAME", help="The column or field of the texts.  [default: text]"
)
@flag(
    "--id-column",
    once=True,
    metavar="NAME",
    callback=_check_id_column,
    help="A column to carry over to the output.",
)
@flag("--input-format", type=click.Choice(get_args(Format)), help="[default: by name and content]")
@flag("--encoding", metavar="NAME", callback=_check_encoding, help="[default: by content]")
@flag("--delimiter", metavar="CHARACTER", callback=_check_delimiter, help="[default: by content]")
@switch("header", default=True, help="With none, columns are named 1, 2, 3 and so on.")
@switch("quotes", default=None, help="Whether quotes enclose cells.  [default: by content]")
@flag("--keep-blank-rows", is_flag=True, help="As failed rows, so that no row changes its place.")
@flag("--prompt", once=True, metavar="TEXT", help="Put before each text.")
@flag("--prompt-name", once=True, metavar="NAME", help="One of the model's own prompts.")
@switch("normalize", default=None, help="To unit length.  [default: as the model does]")
@flag("--dimensions", type=COUNT, help="Keep only the first so many.")
@flag("--dtype", type=click.Choice(["float32", "float16", "int8", "ubinary"]), default="float32")
@flag(
    "--overflow",
    type=click.Choice(["truncate", "error", "chunk"]),
    default="truncate",
    help="For a text over the model's token limit.",
)
@flag("--batch-size", type=COUNT, default=BATCH_SIZE, help="The most rows in one request.")
@flag("--window", type=COUNT, default=WINDOW, help="The most requests that are open at once.")
@flag("--overwrite", is_flag=True, help="Replace the output if it exists.")
@flag("--restart", is_flag=True, help="Discard an unfinished run instead of resuming it.")
@flag("--quiet", is_flag=True, help="Show no progress.")
def command(*, file: Path, overwrite: bool, **given: Any) -> None:
    """Embed every row of FILE, in order. The same command resumes a run that was stopped.

    FILE is text with one to a line, CSV, TSV, JSON Lines or Parquet, gzipped or not, or - for
    standard input. The exit status is 3 if some rows failed; they are listed in OUT.failed.jsonl.
    """
    layout = InputLayout(**{field.name: given.pop(field.name) for field in fields(InputLayout)})
    plan = RunPlan(fields={name: given.pop(name) for name in _TASK_FIELDS}, **given)
    _check_out(file, plan.out, overwrite)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    keep_freed_buffers()
    # Or the collector goes through all that was imported, for a tenth of a second at the exit.
    gc.freeze()
    start = time.monotonic()
    try:
        with Reader(file, layout) as reader:
            end, done_before = embed_file(reader, plan)
    except KeyboardInterrupt:
        click.echo("Stopped, and cancelled what was queued. The same command resumes.", err=True)
        raise SystemExit(_INTERRUPTED) from None
    except Cancelled:
        raise click.ClickException("the job was cancelled; the same command resumes it") from None
    except OSError as error:
        if isinstance(error, TimeoutError):
            raise
        raise click.ClickException(f"cannot write {plan.out}: {error}") from None
    for sentence in reader.notes.sentences():
        click.echo(f"{reader.name}: {sentence}", err=True)
    _sum_up(end, (end.rows - done_before) / (time.monotonic() - start), plan.out)


def _check_out(file: Path, out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in WRITERS:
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
        raise SystemExit(_SOME_ROWS_FAILED)
