"""`serve`: runs a worker in this process."""

import gc
import os
import socket
import sys
from collections.abc import Sequence

import tokenizers

from encoderq._malloc import keep_freed_buffers
from encoderq_worker.app.celery_node.node import run_node
from encoderq_worker.app.worker import Worker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.models.spec import ModelSpec

# A stage that returns from Redis or CUDA waits up to this long for the GIL. The default is 5 ms.
_SWITCH_INTERVAL_S = 0.0005
# Several requests are tokenised at once, and waking every core for each costs more than it gains.
_THREADS_A_TOKENISING = 4
_ALLOCATIONS_A_COLLECTION = 50_000


def serve(specs: Sequence[ModelSpec], config: WorkerConfig | None = None) -> int:
    """Serve models until told to stop, and give the exit status. Call it from the main thread.

    Raises:
        StartupError: With the cause and the way out.
    """
    config = config or WorkerConfig()
    name = config.name or f"encoderq-{os.getpid()}"
    worker = Worker(specs, config, name if "@" in name else f"{name}@{socket.gethostname()}")
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    keep_freed_buffers()
    tokenizers.set_max_threads(min(tokenizers.get_max_threads(), _THREADS_A_TOKENISING))
    # Requests hold no cycles, and a collection that walked all of start-up's objects would stall
    # every stage.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    return run_node(worker)
