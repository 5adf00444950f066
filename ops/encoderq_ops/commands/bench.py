"""`encoderq bench`."""

import json
from dataclasses import replace
from pathlib import Path

import click

from encoderq import Client
from encoderq_ops.bench import load
from encoderq_ops.bench.producer import Plan
from encoderq_ops.flags import COUNT, POSITIVE, flag, redis_flag
from encoderq_ops.texts import read_texts


@click.command("bench")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@redis_flag
@flag("--model", metavar="NAME", help="A served name.  [default: the only one]")
@flag("--column", default="text", help="The field to read from JSON Lines.")
@flag("--seconds", type=POSITIVE, default=5.0, help="For each measurement.")
@flag("--texts-per-request", type=COUNT, default=64)
@flag("--producers", type=COUNT, default=2, help="Processes that send requests.")
@flag("--window", type=COUNT, default=8, help="Requests that each producer keeps open.")
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    *,
    file: Path,
    redis: str,
    model: str | None,
    column: str,
    seconds: float,
    texts_per_request: int,
    producers: int,
    window: int,
    as_json: bool,
) -> None:
    """Measure running workers end to end, on FILE: one text to a line, or JSON Lines."""
    texts = read_texts(file, column)
    with Client(redis, model=model, reconnect_s=0) as client:
        model = client.embed(texts[:1], timeout=30).model
    one = Plan(url=redis, model=model, texts=texts, seconds=seconds)
    many = replace(one, texts_per_request=texts_per_request, window=window)
    results = {"throughput": load.run((many, producers))[0], "idle": load.run((one, 1))[0]}
    if as_json:
        click.echo(json.dumps(results, indent=2))
        return
    for name, figures in results.items():
        click.echo(
            f"{name:12}{figures['texts_per_s']:>11,.0f} texts/s{figures['tokens_per_s']:>13,.0f} "
            f"tokens/s   p50 {figures['p50_ms']:.2f} ms   p99 {figures['p99_ms']:.2f} ms"
        )
