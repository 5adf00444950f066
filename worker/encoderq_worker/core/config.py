"""Every setting of a worker."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from encoderq.redis_url import default_url

MIB = 1 << 20


def default_engine_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "encoderq"


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """The flags of `encoderq worker`, under the same names. docs/operating.md explains each."""

    redis: str = field(default_factory=default_url, repr=False)
    name: str | None = None
    replace: bool = False

    backend: Literal["auto", "tensorrt", "cpu"] = "auto"
    gpu: str | None = None
    engine_cache: Path = field(default_factory=default_engine_cache)
    max_batch_size: int = 1024
    max_num_tokens: int | None = None
    matmul: Literal["auto", "tensorrt", "cublaslt"] = "auto"
    precision: Literal["fp16", "fp8"] = "fp16"
    gpu_weights_percent: float = 100.0
    decoder_slots: int | None = None

    max_request_bytes: int = 32 * MIB
    max_texts: int = 8192
    max_text_chars: int = 4_000_000
    max_audio_s: float = 1800.0
    max_reply_bytes: int = 256 * MIB

    result_ttl: float = 3600.0
    pause_bulk: bool = True
    lease_s: float = 7.0
    drain_s: float = 8.0
    engine_timeout_s: float = 120.0

    result_backend: str | None = field(default=None, repr=False)
    result_serializer: Literal["json", "msgpack"] = "json"
    result_expires: float = 86400.0
    default_queue: str = "celery"
    event_rate: float = 500.0

    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
