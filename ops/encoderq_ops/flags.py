"""What the commands' flags have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click
from redis.connection import parse_url

from encoderq.connection import DEFAULT_URL

Command = TypeVar("Command", bound=Callable[..., Any])

POSITIVE = click.FloatRange(min=0, min_open=True)
COUNT = click.IntRange(min=1)


def flag(name: str, *aliases: str, **settings: Any) -> Callable[[Command], Command]:
    """An option that is also an environment variable: `--max-texts` is `ENCODERQ_MAX_TEXTS`."""
    variable = "ENCODERQ_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *aliases, envvar=variable, show_default=True, **settings)


def flags(*several: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for each in reversed(several):
            command = each(command)
        return command

    return apply


def _check_url(_context: click.Context, _parameter: click.Parameter, url: str) -> str:
    try:
        parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        # The library's own message could quote a password.
        raise click.BadParameter(
            "it must look like redis://[user:password@]host:port/db, rediss://... or "
            "unix:///path?db=N, with special characters percent-encoded"
        ) from None
    return url


redis_flag = flag("--redis", default=DEFAULT_URL, metavar="URL", callback=_check_url, help="Redis.")


@contextmanager
def worker_package() -> Iterator[None]:
    """Around the import and use of `encoderq_worker`: its refusals become one clear line."""
    try:
        from encoderq_worker import StartupError
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"this command needs {error.name}: install encoderq with its worker or gpu extra"
        ) from None
    try:
        yield
    except StartupError as error:
        raise click.ClickException(str(error)) from None
