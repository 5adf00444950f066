"""The source of Hopper's GEMM kernel, for one tile and one kind of result."""

from typing import Any, NamedTuple

from encoderq_kernels.reference import ACTIVATIONS, Activation
from encoderq_kernels.sources import Element, KernelSource, source

#: The bytes of each row of both operands that one stage holds.
ROW_BYTES = 128
#: The result's width must be a multiple of this.
SPAN = 32
THREADS = 384
_SHARED_BYTES = 227 << 10
_BARRIER_BYTES = 1024
_MOST_STAGES = 8


class Tile(NamedTuple):
    rows: int
    columns: int
    #: How many blocks share one copy of the weight's tile, or with a norm, of the input's.
    cluster: int = 1


#: The fastest tile where the rows fill the GPU.
LARGE_TILE = Tile(128, 192, cluster=2)


class LayerNorm(NamedTuple):
    """The norm that follows a GEMM, with CuPy arrays in FP16."""

    gain: Any
    bias: Any
    eps: float
    #: If given, it gets a copy of the result, times `fp8_scale`.
    fp8_out: Any = None
    fp8_scale: float = 1.0


def norm_tile(rows: int, width: int) -> Tile | None:
    """The tile of which one cluster holds whole rows, as a norm needs, if there is one."""
    tiles = (Tile(rows, columns, cluster) for columns in (192, 128) for cluster in (2, 4))
    return next((tile for tile in tiles if tile.columns * tile.cluster == width), None)


def gemm(
    tile: Tile,
    types: tuple[Element, Element],
    activation: Activation = "identity",
    *,
    bias: Element | None = None,
    residual: Element | None = None,
    has_norm: bool = False,
    has_fp8_copy: bool = False,
) -> KernelSource:
    """`types` are those of the operands and of the result.

    FP16 and BF16 do not mix, except that a norm's result may always be FP16.
    """
    stage_bytes = (tile.rows + tile.columns) * ROW_BYTES
    residual_bytes = tile.rows * tile.columns * 2 if residual else 0
    # The size of `Moments` in gemm_norm.cuh.
    moments_bytes = 32 * (tile.rows * tile.cluster + 1) if has_norm else 0
    other_bytes = _BARRIER_BYTES + residual_bytes + moments_bytes
    stages = min((_SHARED_BYTES - other_bytes) // stage_bytes, _MOST_STAGES)
    return source(
        "gemm",
        stages * stage_bytes + other_bytes,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        CLUSTER=tile.cluster,
        STAGES=stages,
        FP8=types[0] == "fp8_t",
        BF16="bf16_t" in (*types, bias, residual),
        OUT_T=types[1],
        HAS_BIAS=bias is not None,
        HAS_RESIDUAL=residual is not None,
        ACTIVATION=ACTIVATIONS.index(activation),
        NORM=has_norm,
        FP8_COPY=has_fp8_copy,
    )
