"""The `encoderq` command."""

import pkgutil
from importlib import import_module
from typing import Any

import click
import redis

from encoderq import EncoderqError
from encoderq_ops import commands


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except redis.RedisError as error:
            raise click.ClickException(f"cannot use Redis (see --redis): {error}") from None
        except (EncoderqError, TimeoutError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="encoderq")
def main() -> None:
    """An inference worker for text encoders, fed by a Redis queue.

    Every flag is also a variable: --max-texts is ENCODERQ_MAX_TEXTS.
    """


for module in pkgutil.iter_modules(commands.__path__):
    main.add_command(import_module(f"{commands.__name__}.{module.name}").command)
