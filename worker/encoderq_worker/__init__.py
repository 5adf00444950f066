"""The encoderq worker. Its public names are here; every module below is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import ModelError, StartupError

if TYPE_CHECKING:
    from encoderq_worker.app.serve import serve
    from encoderq_worker.models.spec import ModelSpec

__all__ = ["ModelError", "ModelSpec", "StartupError", "WorkerConfig", "serve"]
# These need the worker extra. The command line reads `WorkerConfig` without it.
_LAZY = {"serve": "app.serve", "ModelSpec": "models.spec"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
