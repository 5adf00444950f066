"""`encoderq worker`."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

from encoderq_ops.engine_flags import (
    configure,
    load_spec,
    log_flags,
    max_model_len_flag,
    setting_flags,
)
from encoderq_ops.flags import flag, redis_flag, worker_package

if TYPE_CHECKING:
    from encoderq_worker import ModelSpec

_PROMPTS_FORM = (
    'it must be JSON such as {"query": "query: "}, or with several models {"MODEL": {"query": '
    '"query: "}}'
)


def _read_prompts(_context: click.Context, _flag: click.Parameter, given: tuple[str, ...]) -> Any:
    """Parse --prompts into prompts by model, where None stands for the only one."""
    by_model: dict[str | None, dict[str, str]] = {}
    try:
        for key, value in (item for text in given for item in json.loads(text).items()):
            model, prompts = (None, {key: value}) if isinstance(value, str) else (key, value)
            by_model.setdefault(model, {}).update(prompts.items())
    except (ValueError, AttributeError):
        raise click.BadParameter(_PROMPTS_FORM) from None
    return by_model


def _with_prompts(
    specs: list["ModelSpec"], by_model: dict[str | None, dict[str, str]]
) -> list["ModelSpec"]:
    if None in by_model and len(specs) != 1:
        raise click.BadParameter(_PROMPTS_FORM, param_hint="--prompts")
    if unknown := by_model.keys() - {None, *(spec.name for spec in specs)}:
        names = ", ".join(spec.name for spec in specs)
        raise click.UsageError(f"--prompts names {unknown.pop()!r}, but the models are {names}")
    given = [by_model.get(None, {}) | by_model.get(spec.name, {}) for spec in specs]
    return [spec.adjusted(prompts=prompts) for spec, prompts in zip(specs, given, strict=True)]


class _Json(click.types.StringParamType):
    """A flag of JSON, whose variable holds one value, spaces and all."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]


@click.command("worker")
@flag(
    "--model",
    "models",
    multiple=True,
    metavar="[NAME=]ID[@REVISION]",
    help="A Hugging Face id or a folder. Repeat it to serve several.",
)
@flag(
    "--prompts",
    multiple=True,
    type=_Json(),
    metavar="JSON",
    callback=_read_prompts,
    help='Prompts by name, over the model\'s own: {"query": "query: "}, or {"MODEL": {...}}.',
)
@max_model_len_flag
@redis_flag
@setting_flags()
@log_flags
def command(models: tuple[str, ...], prompts: Any, **settings: Any) -> None:
    """Serve models from Redis. With --gpu all or a list, start a worker for each GPU or group."""
    if not models and not settings["allow_model"]:
        raise click.UsageError(
            "Missing option '--model'. Or give --allow-model, to add models later"
        )
    with worker_package():
        from encoderq_worker import serve

        config = configure(settings)
        if config.gpu == "all" or (config.gpu or "").count(",") >= config.tensor_parallel_size:
            from encoderq_ops.supervisor import Supervisor, one_for_each_gpu

            sys.exit(Supervisor(one_for_each_gpu(config, sys.argv[1:])).run())
        specs = [load_spec(model, settings["max_model_len"]) for model in models]
        sys.exit(serve(_with_prompts(specs, prompts), config))
