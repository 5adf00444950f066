"""`encoderq verify`."""

import sys
from pathlib import Path
from typing import Any

import click

from encoderq_ops.engine_flags import configure, engine_flags, load_spec, setting_flags
from encoderq_ops.flags import flag, worker_package
from encoderq_ops.reading.reader import read_texts


@click.command("verify")
@click.argument("model", metavar="ID")
@setting_flags("backend")
@flag(
    "--reference-python",
    metavar="PATH",
    help="A Python that has sentence-transformers, to compare with that too.",
)
@flag(
    "--texts",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your own texts, one to a line, in place of the built-in ones.",
)
@engine_flags
def command(model: str, reference_python: str | None, texts: Path | None, **settings: Any) -> None:
    """Check a model's answers on this machine, for every task that it can do.

    The chosen back end, running full batches, is compared with the CPU path running one text at a
    time. The worst text of each measure is shown. The exit status is 1 on any mismatch.
    """
    own_texts = read_texts(texts) if texts else None
    if own_texts == []:
        raise click.ClickException(f"{texts} holds no texts")
    with worker_package():
        from encoderq_ops.verify.compare import comparisons, line

        config, passes = configure(settings), True
        spec = load_spec(model, settings["max_model_len"])
        for title, findings in comparisons(spec, config, own_texts, reference_python):
            click.echo("\n".join([f"{title}:", *map(line, findings)]))
            passes &= all(finding.passes for finding in findings)
    if not reference_python:
        click.echo("Not compared with the reference library: --reference-python names one.")
    click.echo("Everything matches." if passes else "There is a mismatch.")
    sys.exit(0 if passes else 1)
