"""`encoderq profile`."""

import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from encoderq_ops.engine_flags import configure, engine_flags, load_spec, setting_flags
from encoderq_ops.flags import POSITIVE, flag, worker_package
from encoderq_ops.reading.reader import read_texts


@click.command("profile")
@click.argument("model", metavar="ID")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@flag("--column", default="text", help="The field of FILE that holds the text.")
@flag("--seconds", type=POSITIVE, default=3.0, help="How long the rate is measured.")
@flag("--head", is_flag=True, help="Include the head of tag or embed_sparse in the rate.")
@flag("--json", "as_json", is_flag=True, help="Print one JSON object.")
@setting_flags("backend")
@engine_flags
def command(
    model: str, file: Path, column: str, seconds: float, head: bool, as_json: bool, **settings: Any
) -> None:
    """Time a model's engine alone on the texts of FILE, and show where the time goes.

    It needs no Redis and no worker. Other work on the same GPU spoils the figures.
    """
    texts = read_texts(file, column)
    with worker_package():
        from encoderq_worker.backends import measure
        from encoderq_worker.backends.select import find_gpu, open_backend
        from encoderq_worker.models.tokenization.tokenizer import Tokenizer

        config = configure(settings)
        gpu = find_gpu(config)
        spec = load_spec(model, settings["max_model_len"])
        if head and not {"tag", "embed_sparse"} & set(spec.tasks):
            raise click.ClickException(f"--head needs tag or embed_sparse; {spec.name} has neither")
        tokenizer, start = Tokenizer(spec), time.monotonic()
        backend = open_backend(spec, tokenizer, config, gpu)
        open_s = time.monotonic() - start
        tokens, _ = tokenizer.encode(texts)
        rate = measure.tokens_per_s(backend, tokens, seconds, head)
        figures = {
            "model": spec.name,
            "device": backend.device,
            "backend": backend.name,
            "precision": backend.precision,
            "open_s": open_s,
            "tokens_per_s": rate,
            "texts_per_s": rate / statistics.fmean(map(len, tokens)),
            "memory_bytes": backend.memory_bytes(),
            "batch_tokens": len(measure.full_batches(backend, tokens)[0].ids),
            "ops": measure.profile(backend, tokens),
        }
    click.echo(json.dumps(figures) if as_json else "\n".join(_lines(figures)))


def _lines(figures: dict[str, Any]) -> Iterator[str]:
    yield "{model} on {device} ({backend}, {precision})".format_map(figures)
    yield "Engine alone: {tokens_per_s:,.0f} tokens/s, {texts_per_s:,.0f} texts/s".format_map(
        figures
    )
    yield f"Memory in use: {figures['memory_bytes'] / 1e9:.2f} GB"
    if not figures["ops"]:
        yield "The time of each step is measured only on a GPU."
        return
    yield f"\nOne batch of {figures['batch_tokens']:,} tokens, in microseconds:"
    yield f"{'steps':>6}{'each':>9}{'in all':>9}{'share':>7}"
    for op in figures["ops"]:
        steps, total = len(op["each_us"]), op["total_us"]
        yield f"{steps:6}{total / steps:9.1f}{total:9.0f}{op['share']:7.1%}  {op['name']}"
        if op["library"]:
            tried = ", ".join(f"{name} {us:.1f}" for name, us in sorted(op["libraries_us"].items()))
            yield f"{'':35}by {op['library']}" + (f" (when tuned: {tried})" if tried else "")
        for part, us in op["parts_us"].items():
            yield f"{us:15.1f}{'':20}{part}"
