"""TensorRT, or TensorRT for RTX. Their differences end here."""

from typing import Any

import structlog

from encoderq_worker.backends.cuda.gemm.base import GemmError
from encoderq_worker.backends.cuda.gemm.tensorrt.package import import_tensorrt

trt: Any = import_tensorrt()
IS_RTX = trt.__name__ == "tensorrt_rtx"
VERSION = f"{trt.__name__} {trt.__version__}"


class _Logger(trt.ILogger):  # type: ignore[misc]
    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
            structlog.get_logger().error("TensorRT reported an error", message=message)


LOGGER = _Logger()


class Profiler(trt.IProfiler):  # type: ignore[misc]
    """Keeps the latest time of each layer."""

    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.microseconds: dict[str, float] = {}

    def report_layer_time(self, layer_name: str, ms: float) -> None:
        self.microseconds[layer_name] = 1000 * ms


def aim(config: Any, target: str) -> None:
    """TensorRT for RTX builds for a named GPU, which need not be here. TensorRT has no choice."""
    if IS_RTX:
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, target), 0)


class Loader:
    """Makes execution contexts for one engine. They get their scratch memory from the caller.

    TensorRT for RTX compiles an engine's kernels at this point, which takes longer than the build.
    `compiled` is what an earlier `Loader` of the same plan gave from `save_compiled`.
    """

    def __init__(self, plan: bytes, compiled: bytes) -> None:
        self._runtime = trt.Runtime(LOGGER)
        self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise GemmError("TensorRT could not read the engine")
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if IS_RTX:
            strategy, self._config = self._config, self.engine.create_runtime_config()
            self._config.set_execution_context_allocation_strategy(strategy)
            self._cache = self._config.create_runtime_cache()
            if compiled and not self._cache.deserialize(compiled):
                raise GemmError("TensorRT could not use the engine's compiled kernels")
            self._config.set_runtime_cache(self._cache)

    def new_context(self) -> Any:
        context = self.engine.create_execution_context(self._config)
        if context is None:
            raise GemmError("TensorRT could not prepare the engine")
        return context

    def save_compiled(self) -> bytes:
        return bytes(self._cache.serialize()) if IS_RTX else b""
