"""`encoderq worker`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from encoderq_ops.flags import COUNT, POSITIVE, flag, flags, redis_flag, worker_package

if TYPE_CHECKING:
    from encoderq_worker import ModelSpec, WorkerConfig

# A flag that is left out has the default of WorkerConfig, which this module must not need in order
# to print its help.
engine_flags = flags(
    flag("--gpu", metavar="N|UUID", help="The GPU to use.  [default: the first]"),
    flag(
        "--engine-cache",
        type=click.Path(file_okay=False, path_type=Path),
        help="Where engines are kept.  [default: ~/.cache/encoderq]",
    ),
    flag(
        "--max-num-tokens",
        type=COUNT,
        help="Tokens in a micro-batch.  [default: 16384 on a GPU; by measurement on the CPU]",
    ),
    flag("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"),
    flag(
        "--log-format",
        type=click.Choice(["auto", "json", "console"]),
        default="auto",
        help="auto is console on a terminal, else json.",
    ),
)


@click.command("worker")
@flag(
    "--model",
    "models",
    multiple=True,
    required=True,
    metavar="[NAME=]ID[@REVISION]",
    help="A Hugging Face id or a folder. Repeat it to serve several.",
)
@redis_flag
@flag(
    "--backend",
    type=click.Choice(["auto", "tensorrt", "cpu"]),
    help="auto takes the GPU if it can; tensorrt never falls back.  [default: auto]",
)
@engine_flags
@flag("--name", help="The Celery node's name.  [default: encoderq-PID@HOST]")
@flag("--max-batch-size", type=COUNT, help="Texts in a micro-batch.  [default: 1024]")
@flag("--max-request-bytes", type=COUNT, help="Largest request.  [default: 32 MiB]")
@flag("--max-texts", type=COUNT, help="Texts in a request.  [default: 8192]")
@flag("--max-text-chars", type=COUNT, help="Longest text.  [default: 4000000]")
@flag("--max-reply-bytes", type=COUNT, help="Largest output, as FP32.  [default: 256 MiB]")
@flag("--result-ttl", type=POSITIVE, help="Seconds that a reply is kept.  [default: 3600]")
@flag("--lease-s", type=POSITIVE, help="Until a dead worker's work is taken over.  [default: 7]")
@flag("--drain-s", type=click.FloatRange(0), help="To finish held work on SIGTERM.  [default: 8]")
@flag(
    "--engine-timeout-s",
    type=click.FloatRange(1),
    help="Until a batch counts as hung.  [default: 120]",
)
def command(models: tuple[str, ...], **settings: Any) -> None:
    """Serve models from Redis."""
    with worker_package():
        from encoderq_worker import serve

        config = configure(settings)
        sys.exit(serve([load_spec(model) for model in models], config))


def configure(settings: dict[str, Any]) -> "WorkerConfig":
    from encoderq_worker import WorkerConfig
    from encoderq_worker.log import configure_logging

    given = {name: value for name, value in settings.items() if value is not None}
    configure_logging(given.pop("log_level"), given.pop("log_format"))
    return WorkerConfig(**given)


def load_spec(model: str) -> "ModelSpec":
    """From `[NAME=]ID[@REVISION]`. A folder's own path may hold either sign."""
    from encoderq_worker import ModelSpec

    name = revision = None
    if "=" in model and not Path(model).is_dir():
        name, _, model = model.partition("=")
    if "@" in model and not Path(model).is_dir():
        model, _, revision = model.rpartition("@")
    return ModelSpec.load(model, name, revision)
