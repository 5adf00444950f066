"""The names that encoderq uses in Redis. docs/protocol.md says which of them are public."""

import os
import re
from pathlib import Path
from typing import Literal

Lane = Literal["live", "bulk"]
LANES: tuple[Lane, ...] = ("live", "bulk")

CANCELS = "encoderq:cancels"
DEAD = "encoderq:dead"
MODELS = "encoderq:models"
WORKERS = "encoderq:workers"
WEIGHTS = "encoderq:weights"
DESIRED = "encoderq:desired"
REPLIES = "encoderq:replies:"
TENANT_WEIGHTS = "encoderq:tenant-weights"
TENANT_LIMITS = "encoderq:tenant-limits"
USAGE = "encoderq:usage"
GROUP = "encoderq"
DEFAULT_TENANT = "default"

NAME_RULE = "1 to 128 letters, digits, '.', '_' and '-'"
_NAME = re.compile(r"[A-Za-z0-9._-]{1,128}")


def check_model_name(name: str) -> str:
    return _check_name(name, "model")


def check_tenant_name(name: str) -> str:
    return _check_name(name, "tenant")


def _check_name(name: str, whose: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"{name!r} cannot be a {whose}'s name, which is {NAME_RULE}")
    return name


def split_model(given: str) -> tuple[str | None, str, str | None]:
    """The parts of `[NAME=]ID[@REVISION]`. A folder's own path may hold either sign."""
    name = revision = None
    if "=" in given and not _is_folder(given):
        name, _, given = given.partition("=")
    if "@" in given and not _is_folder(given):
        given, _, revision = given.rpartition("@")
    return name, given, revision


def served_name(given: str) -> str:
    """A model's name, from itself or from whatever a worker's `--model` takes."""
    if _NAME.fullmatch(given):
        return given
    name, source, _ = split_model(given)
    return check_model_name(name or Path(os.path.normpath(source)).name or given)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (unlike Path's, it raises for no name)


def requests(model: str, lane: Lane, tenant: str = DEFAULT_TENANT) -> str:
    stream = f"encoderq:requests:{model}:{lane}"
    return stream if tenant == DEFAULT_TENANT else f"{stream}:{tenant}"


def suffix_of(stream: str) -> str:
    """The tenant's name that a stream's key ends in. Empty for the default tenant's two streams."""
    return "".join(stream.split(":")[4:])


def tenants(model: str) -> str:
    """The set to which producers add a tenant after each request. Workers empty it."""
    return f"encoderq:tenants:{model}"


def active_tenants(model: str, lane: Lane) -> str:
    """Where workers move those of `tenants` that have requests in this lane."""
    return f"encoderq:active:{model}:{lane}"


def idle_tenants(model: str, lane: Lane) -> str:
    """Those whose streams have emptied, and are to be deleted."""
    return f"encoderq:idle:{model}:{lane}"


def celery_queue(model: str) -> str:
    return f"encoderq.{model}"


def celery_lists(model: str, lane: Lane) -> list[str]:
    """The lists in which kombu keeps a queue's priorities, the most urgent first."""
    steps = ("", "\x06\x163") if lane == "live" else ("\x06\x166", "\x06\x169")
    return [celery_queue(model) + step for step in steps]


def envelopes(model: str, lane: Lane) -> str:
    """The stream that Celery's messages are moved to when a worker has capacity for them."""
    return f"encoderq:envelopes:{model}:{lane}"


def streams(model: str, lane: Lane) -> list[str]:
    """The default tenant's streams in a lane, one for each protocol."""
    return [requests(model, lane), envelopes(model, lane)]


def sent(request_id: str) -> str:
    return f"encoderq:sent:{request_id}"
