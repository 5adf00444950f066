"""Gets a model's engines from the cache or the builder, and runs them."""

import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import cupy
import msgpack
import structlog

from encoderq_worker.backends.base import ALL_SLOTS
from encoderq_worker.backends.cuda.slot import Buffers
from encoderq_worker.backends.cuda.steps import Gemm
from encoderq_worker.backends.cuda.tensorrt import builder, library
from encoderq_worker.backends.cuda.tensorrt.builder import Shape, shape_of, split_for_tensorrt
from encoderq_worker.core.errors import StartupError
from encoderq_worker.models.network import Network

log = structlog.get_logger()

EngineKey = tuple[Shape, int]


class Engine:
    """One product at one bucket, with a context for each slot because slots run at once."""

    def __init__(self, plan: bytes, compiled: bytes = b"") -> None:
        self.loader = library.Loader(plan, compiled)
        self.scratch_bytes: int = self.loader.engine.device_memory_size_v2
        self._contexts = [self.loader.new_context() for _ in range(ALL_SLOTS)]

    def launch(self, step: Gemm, buffers: Buffers, weights: Sequence[cupy.ndarray]) -> None:
        _run(self._contexts[buffers.slot], step, buffers, weights)


class Engines:
    """A network's steps, with an engine for each shape and bucket."""

    def __init__(
        self, network: Network, half: Any, buckets: list[int], folder: Path, device: str
    ) -> None:
        self.steps = split_for_tensorrt(network, half)
        shapes = {shape_of(step) for step in self.steps if isinstance(step, Gemm)}
        self._engines = load_engines(product(shapes, buckets), folder, device)
        self.scratch_bytes = max((each.scratch_bytes for each in self._engines.values()), default=0)

    def launch(self, step: Gemm, buffers: Buffers, weights: Sequence[cupy.ndarray]) -> None:
        self._engines[shape_of(step), buffers.tokens].launch(step, buffers, weights)

    def profile(
        self, step: Gemm, buffers: Buffers, weights: Sequence[cupy.ndarray]
    ) -> dict[str, float]:
        # A profiler cannot be taken off again, so it gets a context of its own.
        context = self._engines[shape_of(step), buffers.tokens].loader.new_context()
        context.profiler = profiler = library.Profiler()
        # The first run loads the kernels.
        for _ in range(2):
            _run(context, step, buffers, weights)
        cupy.cuda.get_current_stream().synchronize()
        return profiler.microseconds


def _run(context: Any, step: Gemm, buffers: Buffers, weights: Sequence[cupy.ndarray]) -> None:
    context.set_device_memory(buffers.scratch.data.ptr, buffers.scratch.nbytes)
    x, y = ([buffers.values[tensor] for tensor in side] for side in (step.inputs, step.outputs))
    for prefix, arrays in (("x", x), ("w", weights), ("y", y)):
        for number, array in enumerate(arrays):
            context.set_tensor_address(f"{prefix}{number}", array.data.ptr)
    if not context.execute_async_v3(cupy.cuda.get_current_stream().ptr):
        raise StartupError("TensorRT could not run an engine; its reason is in the log above")


def load_engines(keys: Iterable[EngineKey], folder: Path, device: str) -> dict[EngineKey, Engine]:
    driver = cupy.cuda.runtime.driverGetVersion()
    environment = f"{device}, CUDA {driver}, {library.VERSION}, builder {builder.REVISION}"
    cache = EngineCache(folder, device, environment)
    engines: dict[EngineKey, Engine] = {}
    missing: dict[EngineKey, str] = {}

    def load(key: EngineKey) -> None:
        try:
            engines[key] = Engine(*cache.read(key))
        except FileNotFoundError:
            missing[key] = "not in the cache"
        except ValueError as error:
            missing[key] = str(error)

    def build(key: EngineKey) -> tuple[bytes, bytes]:
        plan = builder.build_plan(*key)
        try:
            engines[key] = Engine(plan)
        except ValueError as error:
            raise StartupError(f"{error}; its reason is in the log above") from error
        return plan, engines[key].loader.save_compiled()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        list(threads.map(load, keys))
        if not missing:
            return engines
        reasons = "; ".join(sorted(set(missing.values())))
        log.info("building engines", engines=len(missing), why=reasons, cache=str(folder))
        start = time.monotonic()
        built = dict(zip(missing, threads.map(build, missing), strict=True))
    try:
        for key, parts in built.items():
            cache.write(key, *parts)
    except OSError as error:
        log.warning("engines were not cached, so the next start builds again", error=str(error))
    log.debug("built engines", seconds=round(time.monotonic() - start, 1))
    return engines


_CHECKSUM_BYTES = 32


class EngineCache:
    """Engines on disk: a SHA-256, then msgpack `[environment, plan, compiled kernels]`."""

    def __init__(self, folder: Path, device: str, environment: str) -> None:
        """Open a cache whose files are named for `device`. Another `environment`'s are refused."""
        self.folder = folder
        self._device = device
        self._environment = environment

    def read(self, key: object) -> tuple[bytes, bytes]:
        """Raises `FileNotFoundError`, or `ValueError` with the reason why the file is of no use."""
        try:
            content = self._path(key).read_bytes()
        except (PermissionError, NotADirectoryError) as error:
            raise ValueError("the cache cannot be read") from error
        checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(body).digest():
            raise ValueError("a cached engine is damaged")
        environment, plan, compiled = msgpack.unpackb(body)
        if environment != self._environment:
            raise ValueError(f"a cached engine was built for {environment}")
        return plan, compiled

    def write(self, key: object, plan: bytes, compiled: bytes) -> None:
        body = msgpack.packb([self._environment, plan, compiled])
        path = self._path(key)
        # Several workers may build at once, and none must see another's half-written file.
        partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
        self.folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(body).digest() + body)
        partial.replace(path)

    def _path(self, key: object) -> Path:
        name = hashlib.sha256(repr((self._device, key)).encode()).hexdigest()[:32]
        return self.folder / f"{name}.engine"
