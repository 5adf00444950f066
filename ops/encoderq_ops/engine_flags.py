"""The flags that set up a worker, made from `WorkerConfig`, and the objects that they become."""

from collections.abc import Callable
from dataclasses import MISSING, Field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click

from encoderq.keys import split_model
from encoderq_ops.flags import Command, flag, flags, ignored_variables, switch
from encoderq_worker import WorkerConfig

if TYPE_CHECKING:
    from encoderq_worker import ModelSpec


def setting_flags(*names: str) -> Callable[[Command], Command]:
    """A flag for each of these fields of `WorkerConfig`, or with no names for all of them."""
    settings = [each for each in fields(WorkerConfig) if each.metadata]
    return flags(*(_flag_of(each) for each in settings if each.name in names or not names))


def _flag_of(setting: Field[Any]) -> Callable[[Command], Command]:
    name, about, hint = setting.name.replace("_", "-"), setting.metadata, setting.type
    default = None if setting.default is MISSING else setting.default
    shown = f"  [default: {about['shown']}]" if "shown" in about else ""
    options = {"default": default, "help": about["help"] + shown, "metavar": about.get("metavar")}
    if hint is bool:
        return switch(name, **options) if default else flag(f"--{name}", is_flag=True, **options)
    least, most = about.get("least"), about.get("most")
    types: dict[object, click.ParamType[Any]] = {
        int: click.IntRange(least or 1, most),
        float: click.FloatRange(least or 0, most, min_open=least is None),
        Path: click.Path(file_okay=False, path_type=Path),
    }
    first = (get_args(hint) or [hint])[0]
    kind = click.Choice(get_args(hint)) if get_origin(hint) is Literal else types.get(first)
    return flag(f"--{name}", type=kind, **options)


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
    setting_flags("gpu_weights_percent"),
    max_model_len_flag,
    log_flags,
)


def configure(settings: dict[str, Any]) -> WorkerConfig:
    import structlog

    from encoderq_worker.core.log import configure_logging

    given = {name: value for name, value in settings.items() if value is not None}
    given.pop("max_model_len", None)
    configure_logging(given.pop("log_level"), given.pop("log_format"))
    for variable, value in ignored_variables().items():
        why = "a variable is ignored, since it holds the address of a Kubernetes service"
        structlog.get_logger().warning(why, variable=variable, value=value)
    return WorkerConfig(**given)


def load_spec(model: str, max_model_len: int | None = None) -> "ModelSpec":
    """Load a model that is given as `[NAME=]ID[@REVISION]`."""
    from encoderq_worker import ModelSpec

    name, source, revision = split_model(model)
    spec = ModelSpec.load(source, name, revision)
    if max_model_len and max_model_len < spec.max_tokens and not spec.takes_audio:
        return replace(spec, max_tokens=max_model_len)
    return spec
