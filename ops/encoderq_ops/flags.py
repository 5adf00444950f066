"""What the commands' flags have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, TypeVar
from urllib.parse import urlsplit

import click
from redis import RedisError

from encoderq.connection import DEFAULT_URL, connect
from encoderq.keys import check_model_name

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
        if not url.startswith("unix:"):
            # redis-py would take any other path for database 0.
            int(urlsplit(url).path.strip("/") or 0)
        connect(url).connection_pool.make_connection()
    except (ValueError, TypeError, RedisError):
        # The library's own message could quote a password.
        raise click.BadParameter(
            "it must look like redis://[user:password@]host:port/db, rediss://... or "
            "unix:///path?db=N, with special characters percent-encoded"
        ) from None
    return url


redis_flag = flag("--redis", default=DEFAULT_URL, metavar="URL", callback=_check_url, help="Redis.")


def served_name(_context: click.Context, _parameter: click.Parameter, given: str | None) -> Any:
    """It also takes a worker's `[NAME=]ID[@REVISION]`, since both read ENCODERQ_MODEL."""
    if given is None:
        return None
    name = given.partition("=")[0] if "=" in given else PurePath(given).name.partition("@")[0]
    try:
        return check_model_name(name)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


served_name_flag = flag(
    "--model", metavar="NAME", callback=served_name, help="A served name.  [default: the only one]"
)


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
