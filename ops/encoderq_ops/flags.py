"""What the commands' flags have in common."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, Field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from click.core import ParameterSource

from encoderq import keys
from encoderq.connection import RedisTarget
from encoderq.redis_url import DEFAULT_URL, BadUrl
from encoderq_worker import StartupError

Command = TypeVar("Command", bound=Callable[..., Any])

POSITIVE = click.FloatRange(min=0, min_open=True)
COUNT = click.IntRange(min=1)
_IGNORED = "encoderq.ignored_variables"
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.+:\d+")


class _Flag(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """Read the variable, unless Kubernetes has set it to a service's URL."""
        value = super().resolve_envvar_value(ctx)
        if value and str(self.envvar).endswith("_PORT") and _SERVICE_LINK.fullmatch(value):
            ctx.meta.setdefault(_IGNORED, {})[self.envvar] = value
            return None
        return value


class _SingleFlag(_Flag):
    """Refuses to be given two values, of which click would keep the last."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:  # noqa: ARG002
        parser.add_option(obj=self, opts=self.opts, dest=self.name, action="append")

    def consume_value(self, ctx: click.Context, opts: Any) -> Any:
        if isinstance(given := opts.get(self.name), list):
            if len(set(given)) > 1:
                raise click.BadParameter(f"it takes one value, and has {len(given)}", ctx, self)
            opts = {**opts, self.name: given[0]}
        return super().consume_value(ctx, opts)


def flag(
    name: str, *aliases: str, once: bool = False, **settings: Any
) -> Callable[[Command], Command]:
    """An option that is also an environment variable: `--max-texts` is `ENCODERQ_MAX_TEXTS`.

    `once` is for one that users may take for repeatable. Of any other, the last value counts.
    """
    settings.setdefault("envvar", "ENCODERQ_" + name.removeprefix("--").replace("-", "_").upper())
    kind = _SingleFlag if once else _Flag
    return click.option(name, *aliases, cls=kind, show_default=True, **settings)


def switch(name: str, **settings: Any) -> Callable[[Command], Command]:
    """A pair of flags, `--NAME` and `--no-NAME`."""
    return flag(f"--{name}", f" /--no-{name}", **settings)


def flag_of(setting: Field[Any]) -> Callable[[Command], Command]:
    """The flag of a dataclass's field, from its type, default and metadata."""
    name, about, hint = setting.name.replace("_", "-"), setting.metadata, setting.type
    default = None if setting.default is MISSING else setting.default
    shown = f"  [default: {about['shown']}]" if "shown" in about else ""
    options = {"default": default, "help": about["help"] + shown, "metavar": about.get("metavar")}
    if hint is bool:
        return switch(name, **options) if default else flag(f"--{name}", is_flag=True, **options)
    if get_origin(hint) is tuple:
        return flag(f"--{name}", multiple=True, **options)
    least, most = about.get("least"), about.get("most")
    types: dict[object, click.ParamType[Any]] = {
        int: click.IntRange(1 if least is None else least, most),
        float: click.FloatRange(least or 0, most, min_open=least is None),
        Path: click.Path(file_okay=False, path_type=Path),
    }
    first = (get_args(hint) or [hint])[0]
    kind = click.Choice(get_args(hint)) if get_origin(hint) is Literal else types.get(first)
    return flag(f"--{name}", type=kind, **options)


def ignored_variables() -> dict[str, str]:
    """The running command's variables that Kubernetes has set, with their values."""
    context = click.get_current_context(silent=True)
    return context.meta.get(_IGNORED, {}) if context else {}


def flags(*several: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for each in reversed(several):
            command = each(command)
        return command

    return apply


def _check_url(_context: click.Context, _parameter: click.Parameter, url: str) -> str:
    try:
        RedisTarget(url)
    except BadUrl as error:
        raise click.BadParameter(str(error)) from None
    return url


redis_flag = flag("--redis", default=DEFAULT_URL, metavar="URL", callback=_check_url, help="Redis.")


def served_name(context: click.Context, parameter: click.Parameter, given: str | None) -> Any:
    """Check a served name, or take it from a worker's `[NAME=]ID[@REVISION]` in ENCODERQ_MODEL."""
    if given is None:
        return None
    if context.get_parameter_source(parameter.name or "") is ParameterSource.ENVIRONMENT:
        if len(models := given.split()) > 1:
            raise click.UsageError(
                f"{parameter.envvar} names {len(models)} models; choose one with --model"
            )
        given = given.strip()
    try:
        return keys.served_name(given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def tenant_name(_context: click.Context, _parameter: click.Parameter, given: str) -> str:
    try:
        return keys.check_tenant_name(given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


tenant_flag = flag(
    "--tenant",
    metavar="NAME",
    default=keys.DEFAULT_TENANT,
    once=True,
    callback=tenant_name,
    help="Whose queue and share of the workers to use.",
)
served_name_flag = flag(
    "--model",
    metavar="NAME",
    once=True,
    callback=served_name,
    help="A served name.  [default: the only one]",
)


@contextmanager
def worker_package() -> Iterator[None]:
    """Around the import and use of `encoderq_worker`: its refusals become one clear line."""
    try:
        import_module("encoderq_worker.app.serve")
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"this command needs {error.name}: install encoderq with its worker or gpu extra"
        ) from None
    try:
        yield
    except StartupError as error:
        raise click.ClickException(str(error)) from None
