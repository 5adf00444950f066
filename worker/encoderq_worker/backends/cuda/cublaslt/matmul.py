"""One size of matrix product, on nvmath-python's bindings.

cuBLASLt reads matrices by column, so it sees each of our arrays transposed, and is asked for
`out.T = weight @ x.T`. That is also the one layout in which it runs FP8.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt  # noqa: N813 (it is on most lines)

# What NVIDIA advises for Hopper.
SCRATCH_BYTES = 32 << 20
# For few tokens cuBLASLt prefers to split the sums. When that is forbidden, what it offers can be
# three times slower than its choice for a middling size, so that one is tried as well.
_MIDDLING_TOKENS = 512
_FEW_TOKENS = 2048

_Attribute = lt.MatmulDescAttribute
_NOT_SUPPORTED = 15
_TYPES = {
    "uint8": CudaDataType.CUDA_R_8F_E4M3,
    "float16": CudaDataType.CUDA_R_16F,
    "uint16": CudaDataType.CUDA_R_16BF,
    "float32": CudaDataType.CUDA_R_32F,
}
_EPILOGUES = {
    (False, False): lt.Epilogue.DEFAULT,
    (True, False): lt.Epilogue.BIAS,
    (False, True): lt.Epilogue.GELU,
    (True, True): lt.Epilogue.GELU_BIAS,
}


class Problem(NamedTuple):
    tokens: int
    in_width: int
    out_width: int
    #: The names of the arrays' types, as CuPy knows them.
    in_type: str
    out_type: str
    bias: bool
    gelu: bool

    @property
    def fp8_in(self) -> bool:
        return self.in_type == "uint8"

    @property
    def fp8_out(self) -> bool:
        return self.out_type == "uint8"


class Matmul:
    """One size of product. Its first launch autotunes, and so must not be captured."""

    def __init__(self, handle: int, problem: Problem, tries: int) -> None:
        self._handle, self._problem, self._tries = handle, problem, tries
        self._operation = self._own(
            lt.matmul_desc_create(cublas.ComputeType.COMPUTE_32F, CudaDataType.CUDA_R_32F),
            lt.matmul_desc_destroy,
        )
        self._set(_Attribute.TRANSA, cublas.Operation.T)
        self._set(_Attribute.EPILOGUE, _EPILOGUES[problem.bias, problem.gelu])
        if problem.fp8_in:
            self._set(_Attribute.FAST_ACCUM, 1)
            self._set(_Attribute.BIAS_DATA_TYPE, CudaDataType.CUDA_R_16F)
        self._layouts = self._layouts_for(problem.tokens)
        self._choice: lt.MatmulHeuristicResult | None = None

    def launch(
        self,
        x: cupy.ndarray,
        weight: cupy.ndarray,
        bias: cupy.ndarray | None,
        out: cupy.ndarray,
        scratch: cupy.ndarray,
        *,
        factor: float,
        residual: cupy.ndarray | None,
        out_scale: cupy.ndarray | None,
    ) -> None:
        """Enqueue on the current stream. `out` may be the residual."""
        if bias is not None:
            self._set(_Attribute.BIAS_POINTER, bias.data.ptr)
        if out_scale is not None:
            self._set(_Attribute.D_SCALE_POINTER, out_scale.data.ptr)
        alpha, beta = np.array([[factor], [residual is not None]], np.float32)
        # With no residual it is not read. An FP8 result cannot stand in for it, being narrower.
        unread = 0 if self._problem.fp8_out else out.data.ptr
        added = unread if residual is None else residual.data.ptr

        def run(kernel: lt.MatmulHeuristicResult) -> None:
            lt.matmul(
                self._handle,
                self._operation,
                alpha.ctypes.data,
                *(weight.data.ptr, self._layouts[0], x.data.ptr, self._layouts[1]),
                beta.ctypes.data,
                *(added, self._layouts[2], out.data.ptr, self._layouts[3]),
                kernel.ptr,
                scratch.data.ptr,
                scratch.nbytes,
                cupy.cuda.get_current_stream().ptr,
            )

        if self._choice is None:
            self._choice = self._choose(run)
        run(self._choice)

    def _choose(self, run: Callable[[Any], None]) -> lt.MatmulHeuristicResult:
        offers = self._offers(self._layouts, self._tries)
        if self._problem.tokens < _FEW_TOKENS:
            offers += self._offers(self._layouts_for(_MIDDLING_TOKENS), 1)
        usable = []
        for offer in offers:
            with suppress(lt.cuBLASLtError):
                run(offer)
                usable.append(offer)
        if not usable:
            raise lt.cuBLASLtError(_NOT_SUPPORTED)
        return usable[autotune([partial(run, offer) for offer in usable])]

    def _offers(self, layouts: tuple[int, ...], most: int) -> list[lt.MatmulHeuristicResult]:
        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        wishes = {
            lt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES: SCRATCH_BYTES,
            # A sum that is split among blocks is rounded differently in each bucket, and FP8
            # would make much of that: a vector would depend on its batch.
            lt.MatmulPreferenceAttribute.REDUCTION_SCHEME_MASK: lt.ReductionScheme.NONE,
        }
        for attribute, wish in wishes.items():
            value = np.array([wish], lt.get_matmul_preference_attribute_dtype(attribute))
            lt.matmul_preference_set_attribute(
                preference, attribute, value.ctypes.data, value.nbytes
            )
        offers, found = lt.MatmulHeuristicResult(most), np.zeros(1, np.int32)
        with suppress(lt.cuBLASLtError):
            lt.matmul_algo_get_heuristic(
                self._handle,
                self._operation,
                *layouts,
                preference,
                most,
                offers.ptr,
                found.ctypes.data,
            )
        return [offers[number] for number in range(found[0])]

    def _layouts_for(self, tokens: int) -> tuple[int, ...]:
        """The matrix layouts of the weight, x, the residual and the result."""
        problem = self._problem
        return (
            self._layout(problem.in_type, problem.in_width, problem.out_width),
            self._layout(problem.in_type, problem.in_width, tokens),
            self._layout(
                "float16" if problem.fp8_out else problem.out_type, problem.out_width, tokens
            ),
            self._layout(problem.out_type, problem.out_width, tokens),
        )

    def _layout(self, dtype: str, width: int, rows: int) -> int:
        kind = _TYPES[dtype]
        return self._own(
            lt.matrix_layout_create(kind, width, rows, width), lt.matrix_layout_destroy
        )

    def _set(self, attribute: lt.MatmulDescAttribute, setting: int) -> None:
        value = np.array([setting], lt.get_matmul_desc_attribute_dtype(attribute))
        lt.matmul_desc_set_attribute(self._operation, attribute, value.ctypes.data, value.nbytes)

    def _own(self, pointer: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, pointer).atexit = False
        return pointer


_LAUNCHES = 4
_ROUNDS = 3


def autotune(launches: Sequence[Callable[[], None]]) -> int:
    """The index of the fastest launch. Each runs in a graph, so that Python's time is left out."""
    if len(launches) == 1:
        return 0
    stream = cupy.cuda.get_current_stream()
    graphs = []
    for launch in launches:
        stream.begin_capture()
        for _ in range(_LAUNCHES):
            launch()
        graphs.append(stream.end_capture())
    times = []
    # They take turns, because the GPU's clock drifts.
    for _ in range(_ROUNDS):
        for index, graph in enumerate(graphs):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            graph.launch(stream)
            start.record(stream)
            graph.launch(stream)
            end.record(stream)
            end.synchronize()
            times.append((cupy.cuda.get_elapsed_time(start, end), index))
    return min(times)[1]
