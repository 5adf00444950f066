"""The source of Hopper's GEMM kernel, for one tile and one kind of result."""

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


#: The fastest tile where the rows fill the GPU.
LARGE_TILE = Tile(128, 192, cluster=2)


def gemm(
    tile: Tile,
    types: tuple[Element, Element],
    activation: Activation = "identity",
    *,
    bias: Element | None = None,
    has_residual: bool = False,
) -> KernelSource:
    """`types` are those of the operands and of the result. FP16 and BF16 do not mix."""
    stage_bytes = (tile.rows + tile.columns) * ROW_BYTES + _BARRIER_BYTES
    stages = min(_SHARED_BYTES // stage_bytes, _MOST_STAGES)
    return source(
        "gemm",
        stages * stage_bytes,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        CLUSTER=tile.cluster,
        STAGES=stages,
        FP8=types[0] == "fp8_t",
        BF16="bf16_t" in (*types, bias),
        OUT_T=types[1],
        HAS_BIAS=bias is not None,
        HAS_RESIDUAL=has_residual,
        ACTIVATION=ACTIVATIONS.index(activation),
    )
