"""`encoderq build`."""

from typing import Any

import click

from encoderq_ops.engine_flags import configure, engine_flags, load_spec
from encoderq_ops.flags import worker_package


@click.command("build")
@click.argument("model", metavar="ID")
@engine_flags
def command(model: str, **settings: Any) -> None:
    """Build, tune and check a model's engines, so that workers start fast.

    Run it on an idle GPU of the workers' kind, with their --max-num-tokens.
    """
    with worker_package():
        from encoderq_worker.backends.select import find_gpu, open_backend
        from encoderq_worker.models.tokenization.tokenizer import Tokenizer

        config = configure({**settings, "backend": "tensorrt"})
        gpu = find_gpu(config)
        spec = load_spec(model, settings["max_model_len"])
        backend = open_backend(spec, Tokenizer(spec), config, gpu)
    click.echo(f"The engines of {spec.name} for the {backend.device} are in {config.engine_cache}")
