"""What a Celery message asks for, besides the task's own fields."""

import hashlib
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from encoderq_worker.core.errors import invalid

_WORKFLOW_PARTS = {"callbacks": list, "errbacks": list, "chain": list, "chord": dict}
_LAST_MS = 253_402_300_799_000


@dataclass(slots=True)
class Envelope:
    group: str | None = None
    group_index: int | None = None
    root_id: str | None = None
    parent_id: str | None = None
    ignore_result: bool = False
    eta_ms: int = 0
    expires_ms: float = math.inf
    #: The seconds allowed by `time_limit` or `allotted_ms`.
    limit_s: float = math.inf
    #: `callbacks`, `errbacks`, `chain` and `chord`, if there is any.
    workflow: dict[str, Any] | None = None
    is_continued: bool = False

    def read_place(self, headers: dict[str, Any]) -> None:
        """Where the task stands among others. It never fails, since failures need it too."""
        get = headers.get
        self.ignore_result = get("ignore_result") is True
        self.root_id = _id(get("root_id"))
        self.parent_id = _id(get("parent_id"))
        if group := get("group"):
            self.group = _id(group)
            self.group_index = index if type(index := get("group_index")) is int else None

    def read_times(self, headers: dict[str, Any]) -> None:
        if (eta := headers.get("eta")) is not None:
            self.eta_ms = _moment_ms(eta, "eta")
        if (expires := headers.get("expires")) is not None:
            self.expires_ms = _moment_ms(expires, "expires")
        limits = headers.get("timelimit")
        if limits is None or limits == [None, None]:
            return
        if not isinstance(limits, list) or not all(map(_is_limit, limits)):
            raise invalid("time_limit and soft_time_limit must be numbers of seconds")
        self.limit_s = min(filter(None, limits), default=math.inf)

    def read_workflow(self, embed: object) -> None:
        if embed is not None and not isinstance(embed, dict):
            raise invalid("the body's third item must be a map")
        if not embed or not any(embed.values()):
            return
        parts = {name: embed[name] for name in _WORKFLOW_PARTS if embed.get(name)}
        for name, part in parts.items():
            if not isinstance(part, _WORKFLOW_PARTS[name]) or not all(
                map(_is_signature, part if isinstance(part, list) else [part])
            ):
                raise invalid(f"the message's {name} must hold Celery signatures")
        self.workflow = parts or None


def stamp_labels(header: object, values: object) -> list[str]:
    """The values of the cancels for a stamp. They are digests, so any stamp makes a short one."""
    return [
        hashlib.sha256(ascii((header, str(value))).encode()).hexdigest()[:32]
        for value in (values if isinstance(values, list) else [values])
        if isinstance(value, str | int | float)
    ]


def _id(value: object) -> str | None:
    return value if type(value) is str and len(value) <= 256 and value.isprintable() else None


def _is_limit(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 <= value < 1e30)


def _is_signature(value: object) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("task"), str)
        and isinstance(value.get("options", {}), dict)
    )


def _moment_ms(value: object, name: str) -> int:
    try:
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(value)  # type: ignore[arg-type]
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError, OverflowError):
        raise invalid(f"{name} must be a time in ISO 8601") from None
    return min(max(math.ceil(seconds * 1000), 1), _LAST_MS)
