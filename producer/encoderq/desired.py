"""What `encoderq models` has asked of the workers, as Redis keeps it.

The hash `encoderq:desired` has a msgpack map for each name that was added or removed. Each worker
answers in its heartbeat, under `desired`, with an `Answer` for each name.
"""

from typing import Any, Literal, NamedTuple

import msgpack

from encoderq import keys
from encoderq.connection import lua

_AMEND = lua("encoderq", "amend")


class DesiredModel(NamedTuple):
    #: New for each command, so that workers try again, and so that their answers can be told apart.
    id: str
    #: A Hugging Face id or an absolute path. None means that the name is to be served no more.
    source: str | None = None
    revision: str | None = None
    #: Whether it may take the name from other weights.
    replace: bool = False
    prompts: dict[str, str] | None = None
    max_model_len: int | None = None
    #: Whether a worker that starts skips its own `--model` of this name. An add does once it has
    #: been loaded, so that one which fails changes nothing.
    overrides_flags: bool = False

    def packed(self) -> bytes:
        return bytes(msgpack.packb(self._asdict()))


class Answer(NamedTuple):
    id: str
    state: Literal["loading", "serving", "removed", "refused", "failed"]
    why: str = ""


def read(redis: Any) -> dict[str, DesiredModel]:
    """What cannot be read is left out, and so are fields that a later release has added."""
    found = {}
    for name, packed in redis.hgetall(keys.DESIRED).items():
        try:
            fields = {k: v for k, v in msgpack.unpackb(packed).items() if k in DesiredModel._fields}
            found[keys.check_model_name(name.decode())] = DesiredModel(**fields)
        except (ValueError, TypeError, AttributeError):
            continue
    return found


def amend(redis: Any, name: str, old: DesiredModel, new: DesiredModel | None) -> None:
    """Change or delete a name's entry, if it is still `old`."""
    redis.eval(_AMEND, 1, keys.DESIRED, name, old.packed(), new.packed() if new else "")


def answer_of(beat: dict[str, Any], name: str, desired: DesiredModel) -> Answer | None:
    """A worker's answer, if it has given one."""
    if "desired" not in beat:
        return Answer(desired.id, "refused", "its release of encoderq is too old")
    given = (beat["desired"] or {}).get(name)
    return Answer(*given[:3]) if given and given[0] == desired.id else None
