"""Replies as Python objects."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq import wire
from encoderq.errors import Cancelled, RequestError, TimedOut


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedResult:
    """`vectors` has a row for each text, and `tokens` and `truncated` have an entry for each."""

    vectors: NDArray[Any]
    tokens: list[int]
    truncated: list[bool]
    model: str
    revision: str


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodeResult:
    """`hidden` has a row for each token, text after text. `lengths` says how many each text has."""

    hidden: NDArray[Any]
    lengths: list[int]
    truncated: list[bool]
    model: str
    revision: str

    def split(self) -> list[NDArray[Any]]:
        """One `[tokens, width]` view of `hidden` for each text."""
        return np.split(self.hidden, np.cumsum(self.lengths, dtype=int))[:-1]


def read_reply(task: str, reply: dict[str, Any]) -> Any:
    """The result of an `ok` reply. Any other reply raises."""
    if reply["status"] != "ok":
        error = reply["error"]
        if reply["status"] == "cancelled":
            raise Cancelled(error["message"])
        if reply["status"] == "timed_out":
            raise TimedOut(error["message"])
        raise RequestError(error["message"], error["code"], error.get("index"))

    result = reply["result"]
    source = {"model": reply["model"], "revision": reply["revision"]}
    match task:
        case "embed":
            vectors = wire.array(result["vectors"])
            return EmbedResult(
                vectors=vectors, tokens=result["tokens"], truncated=result["truncated"], **source
            )
        case "encode":
            hidden = wire.array(result["hidden"])
            return EncodeResult(
                hidden=hidden, lengths=result["lengths"], truncated=result["truncated"], **source
            )
    # A task that only a newer worker knows.
    return result
