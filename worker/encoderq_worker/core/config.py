"""Every setting of a worker, with its default, its limits and its help text."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from encoderq.redis_url import default_url

T = TypeVar("T")
MIB = 1 << 20


def default_engine_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "encoderq"


def _setting(default: T, about: str, **more: Any) -> T:
    """Declare a setting, from which the command line makes a flag.

    `more` may have `shown`, the default in words; `metavar`; and a number's `least` and `most`.
    Without `least`, a number must be positive.
    """
    return field(default=default, metadata={"help": about, **more})


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """The flags of `encoderq worker`, under the same names."""

    # URLs are not shown, since they may hold a password.
    redis: str = field(default_factory=default_url, repr=False)
    name: str | None = _setting(None, "The Celery node's name.", shown="encoderq-PID@HOST")
    replace: bool = _setting(False, "Take a name over from workers that serve other weights.")
    allow_model: tuple[str, ...] = _setting(
        (),
        "What `encoderq models add` may load: a glob on ids, or on folders' resolved paths.",
        shown="nothing",
        metavar="PATTERN",
    )
    #: For the models that are added later. Those given to `serve` have their own `max_tokens`.
    max_model_len: int | None = None

    backend: Literal["auto", "tensorrt", "cpu"] = _setting(
        "auto", "auto takes the GPU if it can; tensorrt never falls back."
    )
    gpu: str | None = _setting(
        None, "The GPU or MIG slice to use.", shown="the first", metavar="N|UUID"
    )
    engine_cache: Path = field(
        default_factory=default_engine_cache,
        metadata={"help": "Where engines are kept.", "shown": "~/.cache/encoderq"},
    )
    max_batch_size: int = _setting(1024, "Texts in a batch.")
    max_num_tokens: int | None = _setting(None, "Tokens in a batch.", shown="by model and device")
    matmul: Literal["auto", "tensorrt", "cublaslt"] = _setting(
        "auto",
        "The library for a GPU's matrix multiplications. auto times them and keeps the fastest.",
    )
    precision: Literal["auto", "fp16", "bf16", "fp8", "int8"] = _setting(
        "auto",
        "auto is what is safe. fp8, on a GPU, and int8, on the CPU, are faster and less exact.",
    )
    share_prefixes: bool = _setting(
        True, "Have a causal reranker or classifier compute a request's common prefix once."
    )
    gpu_weights_percent: float = _setting(
        100.0, "Weights kept on the GPU. The rest stream from host memory.", least=0, most=100
    )
    tensor_parallel_size: int = _setting(1, "GPUs that share each encoder's layers.", most=64)
    gpu_direct_storage: bool = _setting(
        False, "Read weights straight into the GPU, where possible."
    )
    frontends: int | None = _setting(
        None,
        "Processes that claim, tokenise and reply. With 0, the engine's process does.",
        shown="by cores on a GPU, else 0",
        least=0,
        most=64,
    )
    decoder_slots: int | None = _setting(None, "Sequences generated at once.", shown="by memory")

    max_request_bytes: int = _setting(32 * MIB, "Largest request.")
    max_texts: int = _setting(8192, "Texts in a request.")
    max_text_chars: int = _setting(4_000_000, "Longest text.")
    max_audio_s: float = _setting(1800.0, "Longest audio.")
    # Redis takes no value over 512 MiB.
    max_reply_bytes: int = _setting(256 * MIB, "Largest output, as FP32.", most=480 * MIB)

    result_ttl: float = _setting(3600.0, "Seconds that a reply is kept.")
    pause_bulk: bool = _setting(True, "Hold bulk replies back while Redis is over maxmemory.")
    lease_s: float = _setting(7.0, "Until the work of a worker that hangs is taken over.")
    drain_s: float = _setting(8.0, "To finish held work on SIGTERM.", least=0)
    engine_timeout_s: float = _setting(120.0, "Until a batch counts as hung.", least=1)

    result_backend: str | None = field(
        default=None,
        repr=False,
        metadata={
            "help": "The database of the same Redis for Celery's results.",
            "shown": "that of --redis",
            "metavar": "URL|N",
        },
    )
    result_serializer: Literal["json", "msgpack"] = _setting("json", "Of Celery's results.")
    result_expires: float = _setting(86400.0, "Seconds that a Celery result is kept.")
    default_queue: str = _setting("celery", "For workflow steps that name no queue.")
    event_rate: float = _setting(500.0, "Quick successes a second that Flower is told of.", least=0)

    metrics_port: int | None = _setting(None, "Serve /metrics, /live and /ready.", most=65535)
    metrics_host: str = _setting("127.0.0.1", "The address to serve them on.")
