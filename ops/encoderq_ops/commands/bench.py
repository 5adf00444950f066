"""`encoderq bench`."""

import json
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from encoderq import Client, EncoderqError
from encoderq.connection import connect
from encoderq_ops.bench import report
from encoderq_ops.bench.load import Workers
from encoderq_ops.bench.measurements import MEASUREMENTS, Bench, Row, run_peer
from encoderq_ops.bench.producer import LoadPlan
from encoderq_ops.flags import COUNT, POSITIVE, flag, redis_flag, served_name_flag
from encoderq_ops.reading.reader import read_texts

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _split_peers(_c: Any, _p: Any, peers: tuple[str, ...]) -> dict[str, list[str]]:
    try:
        split = {name: shlex.split(line) for name, _, line in (p.partition("=") for p in peers)}
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if not all(split.values()):
        raise click.BadParameter("it must be NAME=COMMAND")
    return split


def _check_plot(_c: Any, _p: Any, path: Path | None) -> Path | None:
    if path and not find_spec("matplotlib"):
        raise click.BadParameter("it needs matplotlib: install encoderq with its plot extra")
    if path and not (path.suffix in (".png", ".svg", ".pdf") and path.parent.is_dir()):
        raise click.BadParameter("it must be a .png, .svg or .pdf in a folder that exists")
    return path


@click.command("bench")
@click.argument("file", type=_FILE)
@redis_flag
@served_name_flag
@flag("--column", default="text", help="The field of FILE that holds the text.")
@flag("--queries", type=_FILE, help="Texts for the one-text requests.  [default: FILE]")
@flag(
    "--measure",
    type=click.Choice(list(MEASUREMENTS)),
    multiple=True,
    help="Repeat it for several.  [default: all]",
)
@flag("--seconds", type=POSITIVE, default=5.0, help="For each measurement.")
@flag("--texts-per-request", type=COUNT, default=64, help="For throughput, and bulk work.")
@flag("--producers", type=COUNT, default=4, help="Processes that send requests.")
@flag("--window", type=COUNT, default=16, help="Bulk requests that each producer keeps open.")
@flag(
    "--rate",
    "rates",
    type=POSITIVE,
    multiple=True,
    default=[200.0],
    help="Arrivals a second. Repeat it for several; mixed takes the first.",
)
@flag("--engine", metavar="'ID [FLAGS]'", help="Also time the engine alone, by encoderq profile.")
@flag(
    "--peer",
    "peers",
    metavar="NAME=COMMAND",
    multiple=True,
    callback=_split_peers,
    help="Also run a program that prints its own figures as one JSON object.",
)
@flag("--plot", type=click.Path(path_type=Path), callback=_check_plot, help="Save a plot here.")
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    *,
    file: Path,
    redis: str,
    model: str | None,
    column: str,
    queries: Path | None,
    measure: tuple[str, ...],
    seconds: float,
    engine: str | None,
    peers: dict[str, list[str]],
    plot: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Measure running workers end to end, on the texts of FILE.

    \b
    throughput  large requests on the bulk lane, as fast as they are answered
    singles     one text a request, with many open at once
    idle        one text a request, one request at a time
    arrivals    one text a request, at random moments, whether or not others are open
    mixed       arrivals and throughput together
    """
    texts = read_texts(file, column)
    short = read_texts(queries, column) if queries else texts
    with Client(redis, model=model, reconnect_s=0) as client:
        model = client.embed(texts[:1], timeout=30).model
    with connect(redis) as connection:
        workers = Workers(connection, model)
        plan = LoadPlan(url=redis, model=model, texts=texts, seconds=seconds)
        bench = Bench(plan=plan, workers=workers, queries=short, **settings)
        rows = [
            _shown(row) for name in measure or MEASUREMENTS for row in MEASUREMENTS[name](bench)
        ]
        described = workers.describe()
    if engine:
        profile = [sys.executable, "-m", "encoderq_ops", "profile", *shlex.split(engine), str(file)]
        peers["engine alone"] = [*profile, "--column", column, "--seconds", str(seconds), "--json"]
    failures = []
    for name, peer in peers.items():
        try:
            rows.append(_shown(run_peer(name, peer)))
        except EncoderqError as error:
            failures.append(str(error))

    devices = ", ".join("{device} ({backend})".format_map(each) for each in described)
    title = f"{model} on {devices}"
    figures = {"model": model, "workers": described, "rows": rows}
    click.echo(json.dumps(figures, indent=2) if as_json else f"{title}\n\n{report.as_text(rows)}")
    if plot:
        report.save_plot(rows, title, plot)
    if failures:
        raise click.ClickException("; ".join(failures))


def _shown(row: Row) -> Row:
    """Print a row at once, so that a run that is cut short still leaves what it measured."""
    click.echo(report.as_line(row), err=True)
    return row
