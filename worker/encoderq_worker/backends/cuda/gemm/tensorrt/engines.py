"""Gets engines from the cache or the builder, and runs them."""

import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cupy
import structlog

from encoderq_kernels import launch
from encoderq_worker.backends.base import ALL_SLOTS
from encoderq_worker.backends.cuda.gemm.base import GemmError, Operands, Problem
from encoderq_worker.backends.cuda.gemm.tensorrt import builder, library
from encoderq_worker.core.memo import Memo
from encoderq_worker.core.process import USABLE_CORES

log = structlog.get_logger()

_TENSORS = ("x", "weight", "bias", "residual", "out")
_MOST_THREADS = 8


class Engine:
    """One problem's engine, with a context for each slot because slots run at once."""

    def __init__(self, problem: Problem, plan: bytes, compiled: bytes = b"") -> None:
        self._activation = problem.activation
        self.loader = library.Loader(plan, compiled)
        self.scratch_bytes: int = self.loader.engine.device_memory_size_v2
        self._contexts = [self.loader.new_context() for _ in range(ALL_SLOTS)]

    def launch(self, operands: Operands) -> None:
        _run(self._contexts[operands.slot], operands)
        if self._activation != "identity":
            launch.activate(operands.out, self._activation)

    def profile(self, operands: Operands) -> dict[str, float]:
        # A profiler cannot be taken off again, so it gets a context of its own.
        context = self.loader.new_context()
        context.profiler = profiler = library.Profiler()
        # The first run loads the kernels.
        for _ in range(2):
            _run(context, operands)
        cupy.cuda.get_current_stream().synchronize()
        return profiler.microseconds


def _run(context: Any, operands: Operands) -> None:
    if operands.factor != 1:
        raise GemmError("no TensorRT engine scales its result")
    context.set_device_memory(operands.scratch.data.ptr, operands.scratch.nbytes)
    for name in _TENSORS:
        if (array := getattr(operands, name)) is not None:
            context.set_tensor_address(name, array.data.ptr)
    if not context.execute_async_v3(cupy.cuda.get_current_stream().ptr):
        raise GemmError("TensorRT could not run an engine; its reason is in the log above")


class TensorRt:
    name, is_complete = "tensorrt", True
    version = f"{library.VERSION}, builder {builder.REVISION}"

    def __init__(self, cache: Path, device: str) -> None:
        self._cache, self._device = cache, device
        self._engines: dict[Problem, Engine] = {}

    def prepare(self, problems: Collection[Problem]) -> int:
        most = min(USABLE_CORES, _MOST_THREADS)
        new = [problem for problem in problems if problem not in self._engines]
        with ThreadPoolExecutor(most) as threads:
            missing = {
                x: why for x, why in zip(new, threads.map(self._load, new), strict=True) if why
            }
        if missing:
            reasons = "; ".join(sorted(set(missing.values())))
            log.info("building engines", engines=len(missing), why=reasons, cache=str(self._cache))
            start = time.monotonic()
            # Ordinary TensorRT times its kernels as it builds, and other builds would disturb that.
            with ThreadPoolExecutor(most if library.IS_RTX else 1) as threads:
                are_kept = list(threads.map(self._build, missing))
            if not all(are_kept):
                log.warning("engines were not cached, so the next start builds again")
            log.debug("built engines", seconds=round(time.monotonic() - start, 1))
        return max((engine.scratch_bytes for engine in self._engines.values()), default=0)

    def candidates(self, problem: Problem, _operands: Operands) -> list[Engine]:
        """The caller holds the engine from here on, so one that loses is freed."""
        return [self._engines.pop(problem)] if problem in self._engines else []

    def _load(self, problem: Problem) -> str | None:
        """Load an engine from the cache, or tell why not."""
        if (stored := self._memo(problem).read()) is None:
            return "missing from the cache, or damaged"
        try:
            self._engines[problem] = Engine(problem, *stored)
        except GemmError as error:
            return str(error)
        return None

    def _build(self, problem: Problem) -> bool:
        plan = builder.build_plan(problem)
        self._engines[problem] = engine = Engine(problem, plan)
        return self._memo(problem).write([plan, engine.loader.save_compiled()])

    def _memo(self, problem: Problem) -> Memo:
        return Memo(self._cache, "engine", self._device, self.version, problem)
