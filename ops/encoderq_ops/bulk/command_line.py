"""The flags and the exit statuses that the bulk commands share."""

import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, get_args

import click

from encoderq import Cancelled
from encoderq._malloc import keep_freed_buffers
from encoderq.window import BATCH_SIZE
from encoderq_ops.flags import COUNT, flag, flags, switch
from encoderq_ops.reading.rows import Format, InputLayout

SOME_ROWS_FAILED = 3
_INTERRUPTED = 130
DTYPES = click.Choice(["float32", "float16", "int8", "ubinary"])
OVERFLOWS = click.Choice(["truncate", "error", "chunk"])


def _check_encoding(_context: click.Context, _flag: click.Parameter, name: str | None) -> Any:
    try:
        "a".encode(name or "ascii")
    except (LookupError, UnicodeError):
        raise click.BadParameter("try a name such as utf-8, cp1251 or shift_jis") from None
    return name


def _check_delimiter(_context: click.Context, _flag: click.Parameter, given: str | None) -> Any:
    delimiter = "\t" if given in ("tab", r"\t") else given
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n '):
        raise click.BadParameter("it must be one character other than a quote or a space, or `tab`")
    return delimiter


reading_flags = flags(
    flag(
        "--column",
        once=True,
        metavar="NAME",
        help="The column or field of the texts, such as body or meta.title.  [default: text]",
    ),
    flag(
        "--input-format", type=click.Choice(get_args(Format)), help="[default: by name and content]"
    ),
    flag("--encoding", metavar="NAME", callback=_check_encoding, help="[default: by content]"),
    flag(
        "--delimiter", metavar="CHARACTER", callback=_check_delimiter, help="[default: by content]"
    ),
    switch("header", default=True, help="With none, columns are named 1, 2, 3 and so on."),
    switch("quotes", default=None, help="Whether quotes enclose cells.  [default: by content]"),
    flag(
        "--keep-blank-rows", is_flag=True, help="As failed rows, so that no row changes its place."
    ),
)
embedding_flags = flags(
    flag("--prompt", once=True, metavar="TEXT", help="Put before each text."),
    flag("--prompt-name", once=True, metavar="NAME", help="One of the model's own prompts."),
    switch("normalize", default=None, help="To unit length.  [default: as the model does]"),
    flag("--dimensions", type=COUNT, help="Keep only the first so many."),
)
batch_size_flag = flag(
    "--batch-size", type=COUNT, default=BATCH_SIZE, help="The most rows in one request."
)
quiet_flag = flag("--quiet", is_flag=True, help="Show no progress.")


def take_layout(given: dict[str, Any], **more: Any) -> InputLayout:
    """Take the flags that say how to read a file out of `given`."""
    names = [field.name for field in fields(InputLayout) if field.name in given]
    return InputLayout(**{name: given.pop(name) for name in names} | more)


@contextmanager
def resumable(out: object) -> Iterator[None]:
    """Around a run: whatever stops it becomes a message and an exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    keep_freed_buffers()
    # Or the collector goes through all that was imported, for a tenth of a second at the exit.
    gc.freeze()
    try:
        yield
    except KeyboardInterrupt:
        click.echo("Stopped, and cancelled what was queued. The same command resumes.", err=True)
        raise SystemExit(_INTERRUPTED) from None
    except Cancelled:
        raise click.ClickException("the job was cancelled; the same command resumes it") from None
    except OSError as error:
        if isinstance(error, TimeoutError):
            raise
        raise click.ClickException(f"cannot write {out}: {error}") from None
