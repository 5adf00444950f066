"""The source of Hopper's GEMM kernel, for one tile and one epilogue."""

from typing import NamedTuple

from encoderq_kernels.reference import ACTIVATIONS, Activation
from encoderq_kernels.sources import Element, KernelSource, source

#: The bytes of each row of both operands that one stage holds.
ROW_BYTES = 128
#: The result's width must be a multiple of this.
SPAN = 32
THREADS = 384
_SHARED_BYTES = 226 << 10
_BARRIER_BYTES = 16
_MOST_STAGES = 8


class Tile(NamedTuple):
    rows: int
    columns: int
    #: How many blocks share one copy of the weight's tile.
    cluster: int = 1


class Epilogue(NamedTuple):
    out: Element
    bias: Element | None = None
    activation: Activation = "identity"
    has_residual: bool = False
    is_scaled_by_row: bool = False


def gemm(tile: Tile, x: Element, epilogue: Epilogue) -> KernelSource:
    stage_bytes = (tile.rows + tile.columns) * ROW_BYTES + _BARRIER_BYTES
    stages = min(_SHARED_BYTES // stage_bytes, _MOST_STAGES)
    return source(
        "gemm",
        stages * stage_bytes,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        CLUSTER=tile.cluster,
        STAGES=stages,
        FP8=x == "fp8_t",
        BF16=x == "bf16_t",
        OUT_T=epilogue.out,
        BIAS_T=epilogue.bias or "float",
        HAS_BIAS=epilogue.bias is not None,
        HAS_RESIDUAL=epilogue.has_residual,
        BY_ROW=epilogue.is_scaled_by_row,
        ACTIVATION=ACTIVATIONS.index(epilogue.activation),
    )
