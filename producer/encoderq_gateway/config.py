"""The gateway's settings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

#: No request may be allotted more than a day.
MOST_ALLOTTED_MS = 24 * 3600 * 1000


def _setting(default: Any, help: str, **more: Any) -> Any:  # noqa: A002
    """A field that is also a flag, as those of `WorkerConfig` are."""
    return field(default=default, metadata={"help": help, **more})


@dataclass(frozen=True, kw_only=True)
class GatewayConfig:
    """What `encoderq gateway` takes. docs/gateway.md explains each setting."""

    redis: str
    host: str
    port: int
    api_keys: Path | None
    default_models: tuple[str, ...]
    processes: int = _setting(1, "Processes that share the port.")
    allotted_ms: int = _setting(
        60_000, "The time that a request has, unless it asks for another.", most=MOST_ALLOTTED_MS
    )
    overflow: Literal["truncate", "error"] = _setting(
        "truncate", "For a text over the model's limit, unless the request says."
    )
    max_queued: int = _setting(100_000, "Requests in a lane, from which new ones get 429.")
    max_request_bytes: int = _setting(32 << 20, "The largest body.")
    reconnect_s: float | None = _setting(
        None, "How long Redis may be away before 503.", least=0, shown="2, or 15 with Sentinel"
    )
    drain_s: float = _setting(30.0, "How long open requests have after SIGTERM.", least=0)
