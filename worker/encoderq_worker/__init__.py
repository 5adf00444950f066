"""The encoderq worker. Its public names are here; every module below is private."""

from encoderq_worker.app.serve import serve
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import ModelError, StartupError
from encoderq_worker.models.spec import ModelSpec

__all__ = ["ModelError", "ModelSpec", "StartupError", "WorkerConfig", "serve"]
