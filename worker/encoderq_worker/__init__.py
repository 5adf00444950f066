"""The encoderq worker. Its public names are here; every module below is private."""

from encoderq_worker.config import WorkerConfig
from encoderq_worker.errors import ModelError, StartupError
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.serving import serve

__all__ = ["ModelError", "ModelSpec", "StartupError", "WorkerConfig", "serve"]
