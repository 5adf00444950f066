"""`serve`: runs a worker, with this process as its engine's."""

import gc
import logging
import os
import socket
from collections.abc import Sequence

from encoderq_worker.app.celery_node.node import run_node
from encoderq_worker.app.worker import Worker
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.process import tune_for_serving
from encoderq_worker.models.spec import ModelSpec


def serve(specs: Sequence[ModelSpec], config: WorkerConfig | None = None) -> int:
    """Serve models until told to stop, and give the exit status.

    Call it from the main thread, before starting any other or using CUDA: it may fork.

    Raises:
        StartupError: With the cause and the way out.
    """
    config = config or WorkerConfig()
    name = config.name or f"encoderq-{os.getpid()}"
    worker = Worker(specs, config, name if "@" in name else f"{name}@{socket.gethostname()}")
    gc.collect()
    tune_for_serving()
    status = run_node(worker)
    if worker.is_changing_models:  # Python's own exit would wait for a download or a build
        logging.shutdown()
        os._exit(status)
    return status
