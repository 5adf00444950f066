"""`encoderq run`."""

import os
import time
from collections.abc import Collection
from dataclasses import fields
from importlib.util import find_spec
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from encoderq.tasks import TASKS
from encoderq_ops.bulk import command_line
from encoderq_ops.flags import COUNT, flag, redis_flag, served_name_flag, tenant_flag
from encoderq_ops.reading.parquet import arrow
from encoderq_ops.reading.reader import FORMATS

if TYPE_CHECKING:
    from encoderq_ops.bulk.folder.run import Totals

_TABLES = ("parquet", "jsonl")
#: For each task, the formats that can hold its results.
_FORMATS = {
    "embed": (*_TABLES, "npy"),
    **dict.fromkeys(["embed_chunks", "embed_sparse", "embed_tokens"], _TABLES),
    **dict.fromkeys(["classify", "tag", "rerank"], _TABLES),
    "generate": (*_TABLES, "txt"),
    "transcribe": (*_TABLES, "txt", "srt", "vtt"),
}
_OPTIONS = {name for task in _FORMATS for name in TASKS[task].options}
_FOR_TEXT = {"column", "keep", "input_format", "encoding", "delimiter", "header", "quotes"}
_FOR_TEXT |= {"keep_blank_rows", "batch_size"}
_DOCUMENTS = (".txt", ".md", ".markdown", ".rst", ".text")
_MOST_PROCESSES = 8


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`--keep id title` means `--keep id --keep title`, if it comes after the inputs."""
        spread, is_listing = args[:2], False
        has_inputs = not any(word.startswith("-") for word in spread)
        for before, word in pairwise(args[1:]):
            is_word = not word.startswith("-")
            spread += ["--keep", word] if is_listing and is_word else [word]
            is_listing = has_inputs and is_word and (is_listing or before == "--keep")
            is_listing |= has_inputs and word.startswith("--keep=")
        return super().parse_args(ctx, spread)


def _default_processes() -> int:
    return min(max((os.cpu_count() or 1) // 2, 2), _MOST_PROCESSES)


@click.command("run", cls=_Command)
@click.argument("task", type=click.Choice(list(_FORMATS)), metavar="TASK")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@flag("--out", required=True, once=True, metavar="FOLDER", help="Here, or in an object store.")
@flag("--format", type=click.Choice([*_TABLES, "npy", "srt", "vtt", "txt"]), default="parquet")
@redis_flag
@served_name_flag
@tenant_flag
@flag("--keep", multiple=True, metavar="COLUMN...", help="Columns to carry over to the output.")
@command_line.reading_flags
@command_line.embedding_flags
@flag("--dtype", type=command_line.DTYPES, help="[default: float32]")
@flag(
    "--overflow",
    type=command_line.OVERFLOWS,
    help="For a text over the model's token limit.  [default: truncate]",
)
@flag("--max-tokens", type=COUNT, help="Of a chunk.  [default: the model's limit]")
@flag("--overlap", type=click.IntRange(0), help="Tokens that a chunk shares with the next.")
@flag("--top-k", type=COUNT, help="Keep only the best so many labels or terms.")
@flag("--scores", type=click.Choice(["model", "raw", "unit"]), help="For classify and rerank.")
@flag("--query-column", once=True, metavar="NAME", help="For rerank.  [default: query]")
@flag("--query", once=True, metavar="TEXT", help="For rerank: one query for all rows.")
@flag("--max-new-tokens", type=COUNT, help="For generate.")
@flag("--language", once=True, metavar="CODE", help="Of the speech.  [default: by content]")
@flag("--timestamps", is_flag=True, default=None, help="Add segments. srt and vtt imply it.")
@flag("--translate", is_flag=True, default=None, help="Write speech of any language in English.")
@command_line.batch_size_flag
@flag("--window", type=COUNT, help="The most open requests of each process.  [default: 16]")
@flag("--processes", type=COUNT, default=_default_processes(), help="Each takes its own inputs.")
@flag("--overwrite", is_flag=True, help="Replace files that were not made from these inputs.")
@flag("--restart", is_flag=True, help="Delete the outputs of earlier runs instead of resuming.")
@command_line.quiet_flag
def command(*, task: str, inputs: tuple[str, ...], **given: Any) -> None:
    """Run TASK over every INPUT, with an output for each in FOLDER. The same command resumes.

    TASK is embed, embed_chunks, embed_sparse, embed_tokens, classify, tag, rerank, generate or
    transcribe. An INPUT is a file, a folder or a pattern, here or at a URL such as s3://bucket/key.
    The exit status is 1 if an input could not be read, and else 3 if some rows failed.
    """
    # Only now, so that the other commands need not load fsspec.
    from encoderq_ops.bulk.folder.inputs import InputFinder, refuse_collisions
    from encoderq_ops.bulk.folder.manifest import Manifest
    from encoderq_ops.bulk.folder.plan import Plan
    from encoderq_ops.bulk.folder.run import Choices, run_all
    from encoderq_ops.bulk.folder.stores import Location

    start = time.monotonic()
    for name in ("out", "query"):
        if given[name] is not None and not given[name].strip():
            raise click.UsageError(f"--{name} is empty")
    _drop_what_does_not_apply(task, given)
    _check_format(task, given)
    choices = Choices(**{field.name: given.pop(field.name) for field in fields(Choices)})
    options = {name: given.pop(name) for name in sorted(_OPTIONS & given.keys())}
    options = {name: value for name, value in options.items() if value is not None}
    keep, query_column = tuple(dict.fromkeys(given.pop("keep"))), given.pop("query_column")
    if query_column and "query" in options:
        raise click.UsageError("give --query or --query-column, not both")
    if task == "rerank" and "query" not in options:
        query_column = query_column or "query"
    layout = command_line.take_layout(
        given,
        keep=tuple(dict.fromkeys([*keep, query_column] if query_column else keep)),
        keeps_space=task in ("embed_chunks", "tag"),
        may_be_empty=True,
    )
    out = Location.parse(given.pop("out"))
    plan = Plan(
        task=task,
        options=options,
        out=out,
        layout=layout,
        keep=keep,
        query_column=query_column,
        job=f"{task}-{os.urandom(6).hex()}",
        **given,
    )
    with command_line.resumable(out):
        finder = InputFinder(_suffixes(task, layout.input_format), out, f".{plan.format}")
        found = finder.find(inputs, {(out / name).real for name in Manifest.load(out).inputs})
        if left_out := (+finder.left_out).most_common(5):
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in left_out)
            click.echo(f"Left out: {kinds}. A pattern can take those too.", err=True)
        for error in finder.errors:
            click.echo(f"Error: {error}", err=True)
        if not found:
            raise click.ClickException(f"found no input for {task}, apart from any earlier outputs")
        refuse_collisions(found, out)
        totals = run_all(found, plan, choices)
    totals.unreadable += len(finder.errors)
    _sum_up(totals, "s of audio" if task == "transcribe" else "row(s)", str(out), start)


def _drop_what_does_not_apply(task: str, given: dict[str, Any]) -> None:
    """Another task's flag is a mistake, but its variable may be meant for that task."""
    foreign = (_OPTIONS & given.keys()) - set(TASKS[task].options)
    foreign |= {"top_k"} if task == "rerank" else {"query_column"}
    context = click.get_current_context()
    for name in sorted(foreign | (_FOR_TEXT if task == "transcribe" else set())):
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} does not apply to {task}")
    given.update(dict.fromkeys(foreign), **{"keep": ()} if task == "transcribe" else {})


def _check_format(task: str, given: dict[str, Any]) -> None:
    if (kind := given["format"]) not in _FORMATS[task]:
        raise click.UsageError(f"the --format of {task} is one of {', '.join(_FORMATS[task])}")
    if given["keep"] and kind not in _TABLES:
        raise click.UsageError("--keep needs the --format parquet or jsonl")
    if kind in ("srt", "vtt"):
        given["timestamps"] = True
    if kind == "parquet":
        arrow()
    if task == "transcribe" and not find_spec("av"):
        raise click.ClickException("recordings need PyAV: install encoderq's audio extra")


def _suffixes(task: str, input_format: str | None) -> Collection[str] | None:
    """Those of the files to take from a folder, or None for all."""
    from encoderq_ops.bulk.folder.recordings import SUFFIXES

    if task == "transcribe":
        return SUFFIXES
    if input_format == "document":
        return _DOCUMENTS
    return None if input_format else (*FORMATS, ".txt")


def _sum_up(totals: "Totals", unit: str, out: str, start: float) -> None:
    def say(line: str) -> None:
        click.echo(line, err=True)

    for kind, note in totals.notes.items():
        more = totals.times_noted[kind] - 1
        say(f"{note}; likewise in {more:,} more input(s)" if more else note)
    seconds = time.monotonic() - start
    skipped = f" {totals.skipped:,} had been finished before." if totals.skipped else ""
    done = f"{totals.done:,.0f} {unit} in {seconds:,.1f} s"
    say(f"Wrote {totals.written:,} output(s) to {out}: {done}.{skipped}")
    if totals.others:
        say(f"It also holds {totals.others:,} output(s) of inputs that are not in this run.")
    if totals.truncated:
        say(f"{totals.truncated:,} text(s) were cut at the token limit (see --overflow).")
    if failed := totals.failed + totals.failed_before:
        say(f"{failed:,} row(s) failed: see {out}/_failed")
    if totals.unreadable:
        raise click.ClickException(
            f"{totals.unreadable:,} input(s), named above, have no output; the same command tries "
            "them again"
        )
    if failed:
        raise SystemExit(command_line.SOME_ROWS_FAILED)
