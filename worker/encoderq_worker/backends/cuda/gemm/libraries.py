"""Opens the libraries that `--matmul` names, and times their kernels on the GPU."""

import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

import cupy
import ml_dtypes
import numpy as np
import structlog

from encoderq_kernels.gemm_launch import usable_share
from encoderq_worker.backends.cuda.gemm.autotuner import Autotuner
from encoderq_worker.backends.cuda.gemm.base import (
    FP8,
    Candidate,
    GemmError,
    Library,
    Operands,
    Problem,
)
from encoderq_worker.backends.cuda.gemm.fused import FusedKernels, HopperKernel
from encoderq_worker.backends.cuda.gemm.separate_norm import WithSeparateNorm

log = structlog.get_logger()

_LAUNCHES = 4
_ROUNDS = 3
_NOISE_VALUES = 1 << 16
#: What CuPy's integer arrays stand for.
_FLOAT_TYPES = {FP8: ml_dtypes.float8_e4m3fn, "uint16": ml_dtypes.bfloat16}


def open_autotuner(matmul: str, problems: Collection[Problem], cache: Path, gpu: str) -> Autotuner:
    device = f"{gpu}, CUDA {cupy.cuda.runtime.driverGetVersion()}"
    libraries: list[Library] = []
    faults = {}
    for name in ("tensorrt", "cublaslt") if matmul == "auto" else (matmul,):
        try:
            libraries.append(WithSeparateNorm(_open(name, cache, device)))
        except (ImportError, OSError, RuntimeError, GemmError) as error:
            faults[name] = str(error)
    if not libraries:
        raise GemmError("; ".join(f"{name} cannot be used: {why}" for name, why in faults.items()))
    for name, why in faults.items():
        log.warning("going on without a library", library=name, why=why)
    if matmul == "auto" or any(problem.in_type == FP8 for problem in problems):
        libraries.append(FusedKernels())
    return Autotuner(libraries, problems, cache, device, _microseconds)


def _open(name: str, cache: Path, device: str) -> Library:
    if name == "cublaslt":
        from encoderq_worker.backends.cuda.gemm.cublaslt import CublasLt

        return CublasLt()
    from encoderq_worker.backends.cuda.gemm.tensorrt.engines import TensorRt

    return TensorRt(cache, device)


def _microseconds(candidates: Sequence[Candidate], operands: Operands) -> list[float]:
    """Each runs in a graph, so that Python's time is left out."""
    stream = cupy.cuda.get_current_stream()
    _fill_with_noise(operands.x)
    graphs = []
    for candidate in candidates:
        stream.begin_capture()
        for _ in range(_LAUNCHES):
            candidate.launch(operands)
        graphs.append(stream.end_capture())
    times: list[list[float]] = [[] for _ in graphs]
    # They take turns, because the GPU's clock drifts.
    for _ in range(_ROUNDS):
        for graph, own in zip(graphs, times, strict=True):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            graph.launch(stream)
            start.record(stream)
            graph.launch(stream)
            end.record(stream)
            end.synchronize()
            own.append(1000 * cupy.cuda.get_elapsed_time(start, end) / _LAUNCHES)
    return [statistics.median(own) * _share(x) for x, own in zip(candidates, times, strict=True)]


def _share(candidate: Candidate) -> float:
    """The part of the GPU that it is charged for. The other batch in flight uses the rest."""
    return usable_share(candidate.tile) if isinstance(candidate, HopperKernel) else 1


def _fill_with_noise(x: cupy.ndarray) -> None:
    """The pass that tunes has no texts, and a GPU multiplies zeros faster than real values."""
    noise = np.random.default_rng(0).standard_normal(_NOISE_VALUES)
    x.set(np.resize(noise.astype(_FLOAT_TYPES.get(x.dtype.name, x.dtype)).view(x.dtype), x.shape))
    cupy.cuda.get_current_stream().synchronize()
