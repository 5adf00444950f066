"""`encoderq worker`."""

import json
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from encoderq_ops.engine_flags import configure, engine_flags, load_spec
from encoderq_ops.flags import COUNT, POSITIVE, flag, redis_flag, switch, worker_package

if TYPE_CHECKING:
    from encoderq_worker import ModelSpec

_PROMPTS_FORM = (
    'it must be JSON such as {"query": "query: "}, or with several models {"MODEL": {"query": '
    '"query: "}}'
)


def _read_prompts(_context: click.Context, _flag: click.Parameter, given: tuple[str, ...]) -> Any:
    """By model, where None stands for the only one."""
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
    if None in by_model and len(specs) > 1:
        raise click.BadParameter(_PROMPTS_FORM, param_hint="--prompts")
    if unknown := by_model.keys() - {None, *(spec.name for spec in specs)}:
        names = ", ".join(spec.name for spec in specs)
        raise click.UsageError(f"--prompts names {unknown.pop()!r}, but the models are {names}")
    given = [by_model.get(None, {}) | by_model.get(spec.name, {}) for spec in specs]
    return [
        replace(spec, prompts={**spec.prompts, **prompts}) if prompts else spec
        for spec, prompts in zip(specs, given, strict=True)
    ]


class _Json(click.types.StringParamType):
    """A variable holds one value, spaces and all."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]


@click.command("worker")
@flag(
    "--model",
    "models",
    multiple=True,
    required=True,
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
@redis_flag
@flag(
    "--backend",
    type=click.Choice(["auto", "tensorrt", "cpu"]),
    help="auto takes the GPU if it can; tensorrt never falls back.  [default: auto]",
)
@engine_flags
@flag("--name", help="The Celery node's name.  [default: encoderq-PID@HOST]")
@flag("--replace", is_flag=True, help="Take a name over from workers that serve other weights.")
@flag("--max-batch-size", type=COUNT, help="Texts in a micro-batch.  [default: 1024]")
@flag("--decoder-slots", type=COUNT, help="Sequences generated at once.  [default: by memory]")
@flag("--max-audio-s", type=POSITIVE, help="Longest audio.  [default: 1800]")
@flag("--max-request-bytes", type=COUNT, help="Largest request.  [default: 32 MiB]")
@flag("--max-texts", type=COUNT, help="Texts in a request.  [default: 8192]")
@flag("--max-text-chars", type=COUNT, help="Longest text.  [default: 4000000]")
@flag(
    "--max-reply-bytes",
    # Redis takes no value over 512 MiB.
    type=click.IntRange(1, 480 << 20),
    help="Largest output, as FP32.  [default: 256 MiB]",
)
@flag("--result-ttl", type=POSITIVE, help="Seconds that a reply is kept.  [default: 3600]")
@switch("pause-bulk", default=True, help="Hold bulk replies back while Redis is over maxmemory.")
@flag("--lease-s", type=POSITIVE, help="Until a dead worker's work is taken over.  [default: 7]")
@flag("--drain-s", type=click.FloatRange(0), help="To finish held work on SIGTERM.  [default: 8]")
@flag(
    "--engine-timeout-s",
    type=click.FloatRange(1),
    help="Until a batch counts as hung.  [default: 120]",
)
@flag(
    "--result-backend",
    metavar="URL|N",
    help="The database of the same Redis for Celery's results.  [default: that of --redis]",
)
@flag("--result-serializer", type=click.Choice(["json", "msgpack"]), help="[default: json]")
@flag("--result-expires", type=POSITIVE, help="Seconds that a result is kept.  [default: 86400]")
@flag("--default-queue", help="For workflow steps that name no queue.  [default: celery]")
@flag(
    "--event-rate",
    type=click.FloatRange(0),
    help="Quick successes a second that Flower is told of.  [default: 500]",
)
@flag("--metrics-port", type=click.IntRange(1, 65535), help="Serve /metrics, /live and /ready.")
@flag("--metrics-host", help="The address to serve them on.  [default: 127.0.0.1]")
def command(models: tuple[str, ...], prompts: Any, **settings: Any) -> None:
    """Serve models from Redis. With --gpu all or a list, start one worker for each GPU."""
    with worker_package():
        from encoderq_worker import serve

        config = configure(settings)
        if config.gpu == "all" or "," in (config.gpu or ""):
            from encoderq_ops.supervisor import Supervisor, one_for_each_gpu

            sys.exit(Supervisor(one_for_each_gpu(config, sys.argv[1:])).run())
        sys.exit(serve(_with_prompts([load_spec(model) for model in models], prompts), config))
