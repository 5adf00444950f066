"""The names that encoderq uses in Redis. docs/protocol.md says which of them are public."""

import re
from typing import Literal

Lane = Literal["live", "bulk"]
LANES: tuple[Lane, ...] = ("live", "bulk")

CANCELS = "encoderq:cancels"
DEAD = "encoderq:dead"
MODELS = "encoderq:models"
WORKERS = "encoderq:workers"
REPLIES = "encoderq:replies:"
GROUP = "encoderq"

_MODEL_NAME = re.compile(r"[A-Za-z0-9._-]{1,128}")


def check_model_name(name: str) -> str:
    if not _MODEL_NAME.fullmatch(name):
        hint = f" (did you mean {name.rpartition('/')[2]!r}?)" if "/" in name else ""
        raise ValueError(
            f"{name!r} cannot be a model's name, which is 1 to 128 letters, digits, '.', '_' "
            f"and '-'{hint}"
        )
    return name


def requests(model: str, lane: Lane) -> str:
    return f"encoderq:requests:{model}:{lane}"


def sent(request_id: str) -> str:
    return f"encoderq:sent:{request_id}"
