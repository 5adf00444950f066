"""`encoderq gateway`."""

import ipaddress
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from encoderq import keys
from encoderq_gateway.auth import ApiKeys
from encoderq_gateway.config import GatewayConfig
from encoderq_ops.flags import flag, flag_of, flags, redis_flag


def _check_keys(_context: Any, _parameter: Any, path: Path | None) -> Path | None:
    if path and not path.is_file():
        raise click.BadParameter("it must be a regular file, since each process reads it")
    try:
        ApiKeys(path)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return path


def _names(_context: Any, _parameter: Any, given: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(map(keys.served_name, given))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@click.command("gateway")
@flag("--host", default="127.0.0.1", envvar="ENCODERQ_HTTP_HOST", help="The address to listen on.")
@flag("--port", type=click.IntRange(1, 65535), default=8080, envvar="ENCODERQ_HTTP_PORT")
@flag(
    "--api-keys",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_check_keys,
    help="A file with a line TENANT KEY for each bearer key.",
)
@flag("--allow-anonymous", is_flag=True, help="Listen beyond this machine with no --api-keys.")
@flag(
    "--default-model",
    "default_models",
    multiple=True,
    metavar="NAME",
    callback=_names,
    help="For requests that name none. Repeat it for several tasks.",
)
@redis_flag
@flags(*(flag_of(setting) for setting in fields(GatewayConfig) if setting.metadata))
def command(allow_anonymous: bool, **settings: Any) -> None:
    """Serve the HTTP APIs of OpenAI, Cohere, text-embeddings-inference and encoderq.

    The variables of --host and --port are ENCODERQ_HTTP_HOST and ENCODERQ_HTTP_PORT.
    """
    config = GatewayConfig(**settings)
    if not (config.api_keys or allow_anonymous or _is_loopback(config.host)):
        raise click.UsageError(
            "with this --host, anyone who can reach the port could use the workers; give "
            "--api-keys FILE, or else --allow-anonymous"
        )
    try:
        from encoderq_gateway.app import serve
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"this command needs {error.name}: install encoderq with its gateway extra"
        ) from None
    serve(config)
