"""GEMMs through cuBLASLt, in FP16, BF16 or FP8, on nvmath-python's bindings.

cuBLASLt reads matrices by column, so it sees each of our arrays transposed, and is asked for
`out.T = weight @ x.T`. That is also the one layout in which it runs FP8.
"""

import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

import cupy
import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt  # noqa: N813 (it is on most lines)

from encoderq_kernels import launch
from encoderq_worker.backends.cuda.gemm.base import FP8, GemmError, Operands, Problem

# What NVIDIA advises for Hopper.
_SCRATCH_BYTES = 32 << 20
# Each offer takes time to try, and a busy worker runs little but its largest buckets.
_OFFERS, _OFFERS_FOR_MANY, _MANY_TOKENS = 3, 8, 16384
# For few tokens cuBLASLt prefers to split the sums. When that is forbidden, what it offers can be
# three times slower than its choice for a middling size, so that one is tried as well.
_MIDDLING_TOKENS = 512
_FEW_TOKENS = 2048

_Attribute = lt.MatmulDescAttribute
_TYPES = {
    FP8: CudaDataType.CUDA_R_8F_E4M3,
    "float16": CudaDataType.CUDA_R_16F,
    "bfloat16": CudaDataType.CUDA_R_16BF,
    "float32": CudaDataType.CUDA_R_32F,
}
_EPILOGUES = {
    (False, False): lt.Epilogue.DEFAULT,
    (True, False): lt.Epilogue.BIAS,
    (False, True): lt.Epilogue.GELU,
    (True, True): lt.Epilogue.GELU_BIAS,
}


class CublasLt:
    name, is_complete = "cublaslt", True

    def __init__(self) -> None:
        try:
            self.handle = lt.create()
        except lt.cuBLASLtError as error:
            raise GemmError(str(error)) from error
        weakref.finalize(self, lt.destroy, self.handle).atexit = False
        self.version = str(lt.get_version())

    def prepare(self, _problems: Collection[Problem]) -> int:
        return _SCRATCH_BYTES

    def candidates(self, problem: Problem, operands: Operands) -> list["Algorithm"]:
        matmul = Matmul(self, problem)
        matmul.point_at(operands)
        most = _OFFERS_FOR_MANY if problem.tokens >= _MANY_TOKENS else _OFFERS
        offers = matmul.offers(problem.tokens, most)
        if problem.tokens < _FEW_TOKENS:
            offers += matmul.offers(_MIDDLING_TOKENS, 1)
        return [Algorithm(matmul, offer) for offer in offers]


class Matmul:
    """cuBLASLt's descriptors for one problem."""

    def __init__(self, library: CublasLt, problem: Problem) -> None:
        self._library, self._problem = library, problem
        self._operation = self._own(
            lt.matmul_desc_create(cublas.ComputeType.COMPUTE_32F, CudaDataType.CUDA_R_32F),
            lt.matmul_desc_destroy,
        )
        # Its GELU is the tanh form.
        self._fuses = problem.activation == "gelu_tanh" and not problem.is_scaled_by_row
        self._set(_Attribute.TRANSA, cublas.Operation.T)
        self._set(_Attribute.EPILOGUE, _EPILOGUES[problem.bias_type is not None, self._fuses])
        if problem.in_type == FP8:
            self._set(_Attribute.FAST_ACCUM, 1)
            if problem.bias_type:
                self._set(_Attribute.BIAS_DATA_TYPE, _TYPES[problem.bias_type])
        if problem.is_scaled_by_row:
            self._set(_Attribute.A_SCALE_MODE, lt.MatmulMatrixScale.OUTER_VEC_32F)
            self._set(_Attribute.B_SCALE_MODE, lt.MatmulMatrixScale.OUTER_VEC_32F)
        self._layouts = self._layouts_for(problem.tokens)

    def point_at(self, operands: Operands) -> None:
        """Set the addresses that the descriptor holds. Both the offers and a launch read them."""
        is_by_row = self._problem.is_scaled_by_row
        scales = _Attribute.A_SCALE_POINTER if is_by_row else _Attribute.D_SCALE_POINTER
        arrays = {
            _Attribute.BIAS_POINTER: operands.bias,
            _Attribute.B_SCALE_POINTER: operands.token_scales,
            scales: operands.scales,
        }
        for attribute, array in arrays.items():
            if array is not None:
                self._set(attribute, array.data.ptr)

    def launch(self, offer: lt.MatmulHeuristicResult, operands: Operands) -> None:
        self.point_at(operands)
        residual, out, scratch = operands.residual, operands.out, operands.scratch
        alpha, beta = np.array([[operands.factor], [residual is not None]], np.float32)
        # With no residual it is not read. An FP8 result cannot stand in for it, being narrower.
        unread = 0 if self._problem.out_type == FP8 else out.data.ptr
        added = unread if residual is None else residual.data.ptr
        try:
            lt.matmul(
                self._library.handle,
                self._operation,
                alpha.ctypes.data,
                *(operands.weight.data.ptr, self._layouts[0]),
                *(operands.x.data.ptr, self._layouts[1]),
                beta.ctypes.data,
                *(added, self._layouts[2], out.data.ptr, self._layouts[3]),
                offer.ptr,
                scratch.data.ptr,
                scratch.nbytes,
                cupy.cuda.get_current_stream().ptr,
            )
        except lt.cuBLASLtError as error:
            raise GemmError(f"cuBLASLt refused it ({error})") from error
        if self._problem.activation != "identity" and not self._fuses:
            launch.activate(out, self._problem.activation)

    def offers(self, tokens: int, most: int) -> list[lt.MatmulHeuristicResult]:
        """The algorithms that cuBLASLt expects to be the fastest for so many tokens."""
        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        wishes = {
            lt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES: _SCRATCH_BYTES,
            # A sum that is split among blocks is rounded differently in each bucket, and FP8
            # would make much of that: a vector would depend on its batch.
            lt.MatmulPreferenceAttribute.REDUCTION_SCHEME_MASK: lt.ReductionScheme.NONE,
        }
        for attribute, wish in wishes.items():
            value = np.array([wish], lt.get_matmul_preference_attribute_dtype(attribute))
            lt.matmul_preference_set_attribute(
                preference, attribute, value.ctypes.data, value.nbytes
            )
        layouts = self._layouts if tokens == self._problem.tokens else self._layouts_for(tokens)
        offers, found = lt.MatmulHeuristicResult(most), np.zeros(1, np.int32)
        with suppress(lt.cuBLASLtError):
            lt.matmul_algo_get_heuristic(
                self._library.handle,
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
        is_fp8 = problem.out_type == FP8
        residual_type = (problem.bias_type or "float16") if is_fp8 else problem.out_type
        return (
            self._layout(problem.in_type, problem.in_width, problem.out_width),
            self._layout(problem.in_type, problem.in_width, tokens),
            self._layout(residual_type, problem.out_width, tokens),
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


class Algorithm(NamedTuple):
    matmul: Matmul
    offer: lt.MatmulHeuristicResult

    def launch(self, operands: Operands) -> None:
        self.matmul.launch(self.offer, operands)

    def profile(self, _operands: Operands) -> dict[str, float]:
        return {}
