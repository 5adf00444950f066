"""The flags that set up a worker, made from `WorkerConfig`, and the objects that they become."""

from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click

from encoderq.keys import split_model
from encoderq_ops.flags import Command, flag, flag_of, flags, ignored_variables
from encoderq_worker import WorkerConfig

if TYPE_CHECKING:
    from encoderq_worker import ModelSpec


def setting_flags(*names: str) -> Callable[[Command], Command]:
    """A flag for each of these fields of `WorkerConfig`, or with no names for all of them."""
    settings = [each for each in fields(WorkerConfig) if each.metadata]
    return flags(*(flag_of(each) for each in settings if each.name in names or not names))


log_flags = flags(
    flag("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"),
    flag(
        "--log-format",
        type=click.Choice(["auto", "json", "console"]),
        default="auto",
        help="auto is console on a terminal, else json.",
    ),
)
max_model_len_flag = flag(
    "--max-model-len",
    type=click.IntRange(3),
    help="Cut texts to this many tokens, if that is less than a model's own limit.",
)
#: Those of every command that loads a model.
engine_flags = flags(
    setting_flags("gpu", "engine_cache", "max_num_tokens", "matmul", "precision"),
    setting_flags("gpu_weights_percent", "gpu_direct_storage"),
    max_model_len_flag,
    log_flags,
)


def configure(settings: dict[str, Any]) -> WorkerConfig:
    import structlog

    from encoderq_worker.core.log import configure_logging
    from encoderq_worker.models.files import remember_digests

    given = {name: value for name, value in settings.items() if value is not None}
    configure_logging(given.pop("log_level"), given.pop("log_format"))
    for variable, value in ignored_variables().items():
        why = "a variable is ignored, since it holds the address of a Kubernetes service"
        structlog.get_logger().warning(why, variable=variable, value=value)
    config = WorkerConfig(**given)
    remember_digests(config.engine_cache)
    return config


def load_spec(model: str, max_model_len: int | None = None) -> "ModelSpec":
    """Load a model that is given as `[NAME=]ID[@REVISION]`."""
    from encoderq_worker import ModelSpec

    name, source, revision = split_model(model)
    return ModelSpec.load(source, name, revision).adjusted(max_model_len=max_model_len)
