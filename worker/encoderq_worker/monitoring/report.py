"""One model's statistics as plain data, for heartbeats, `celery inspect stats` and metrics."""

from collections import Counter
from contextlib import suppress
from typing import Any

import pynvml

from encoderq_worker.monitoring.stats import Stats
from encoderq_worker.pipeline import Pipeline
from encoderq_worker.request import Request, Stage


def report(
    pipeline: Pipeline, stats: Stats, held: list[Request], gpu_uuid: str | None
) -> dict[str, Any]:
    """Its counts run from the worker's start."""
    name, backend, iterations = pipeline.spec.name, pipeline.backend, pipeline.executor.iterations
    held = [request for request in held if request.model == name]
    stages = Counter([request.stage for request in held])
    outcomes = dict.fromkeys(("ok", "cancelled", "timed_out", "error"), 0)
    for ending, count in stats.endings().items():
        outcomes[ending.status] += count if ending.model == name else 0
    made = {
        "backend": backend.name,
        "device": backend.device,
        "revision": pipeline.spec.revision,
        "precision": backend.precision,
        "memory_bytes": backend.memory_bytes(),
        "max_num_tokens": backend.max_num_tokens,
        "held": {stage.value: stages[stage] for stage in Stage},
        "paused": sum(request.is_paused for request in held),
        "outcomes": outcomes,
        "batches": iterations.count,
        "texts": iterations.texts,
        "tokens": iterations.tokens,
        "busy_s": iterations.busy_s,
        "stage_s": {
            lane: {"requests": sum(times.counts), **times.stage_s}
            for (model, lane), times in stats.times().items()
            if model == name
        },
    }
    if gpu_uuid and backend.name != "cpu":
        with suppress(pynvml.NVMLError):
            rates = pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid))
            made["gpu_idle_share"] = 1 - rates.gpu / 100
    return made
