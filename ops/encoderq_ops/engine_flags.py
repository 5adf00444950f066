"""The flags of every command that loads a model, and the worker's objects that they become."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from encoderq.keys import split_model
from encoderq_ops.flags import COUNT, flag, flags, ignored_variables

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
        help="Tokens in a micro-batch.  [default: on a GPU 16384, or 32768 for a narrow model; on "
        "the CPU by measurement]",
    ),
    flag(
        "--matmul",
        type=click.Choice(["auto", "tensorrt", "cublaslt"]),
        help="What does the matrix products on a GPU.  [default: auto, which is TensorRT unless "
        "FP8 needs cuBLASLt]",
    ),
    flag(
        "--precision",
        type=click.Choice(["fp16", "fp8"]),
        help="Of the matrix products on a GPU. fp8 is faster and less exact.  [default: fp16]",
    ),
    flag(
        "--gpu-weights-percent",
        type=click.FloatRange(0, 100),
        metavar="0..100",
        help="Weights kept on the GPU. The rest stream from host memory.  [default: 100]",
    ),
    flag("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"),
    flag(
        "--log-format",
        type=click.Choice(["auto", "json", "console"]),
        default="auto",
        help="auto is console on a terminal, else json.",
    ),
)


def configure(settings: dict[str, Any]) -> "WorkerConfig":
    import structlog

    from encoderq_worker import WorkerConfig
    from encoderq_worker.core.log import configure_logging

    given = {name: value for name, value in settings.items() if value is not None}
    configure_logging(given.pop("log_level"), given.pop("log_format"))
    for variable, value in ignored_variables().items():
        why = "a variable is ignored, since it holds the address of a Kubernetes service"
        structlog.get_logger().warning(why, variable=variable, value=value)
    return WorkerConfig(**given)


def load_spec(model: str) -> "ModelSpec":
    """From `[NAME=]ID[@REVISION]`."""
    from encoderq_worker import ModelSpec

    name, source, revision = split_model(model)
    return ModelSpec.load(source, name, revision)
