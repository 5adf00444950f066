"""Each kernel's source, with the compile-time constants that fit it to a model."""

import re
from dataclasses import dataclass
from importlib.resources import files

from encoderq_kernels.reference import (
    ACTIVATIONS,
    POOLING_MODES,
    Activation,
    PoolingMode,
    SparsePooling,
)

HEAD_SIZES = (32, 64)
# A thread moves eight halves at once, and the pooling block must span a whole row.
WIDTH_MULTIPLE = 8
MAX_WIDTH = 4096
MIN_COMPUTE_CAPABILITY = 80
FP8_COMPUTE_CAPABILITY = 89
HOPPER = 90

TILE_ROWS = 64
GELU_UNROLL = 2
POOL_THREADS = 512
PRODUCT_TILE = 128
THREADS = 256


@dataclass(frozen=True)
class KernelSource:
    """`name` is both the file in `cuda/` and the kernel's entry point."""

    name: str
    constants: tuple[tuple[str, int], ...]

    @property
    def code(self) -> str:
        """The source with its includes written out, so that a cache keyed on it sees any change."""
        defines = "".join(f"#define {name} {value:d}\n" for name, value in self.constants)
        body = re.sub(r'#include "(.+)"', lambda match: _read(match[1]), _read(f"{self.name}.cu"))
        return defines + body


def _read(name: str) -> str:
    return (files("encoderq_kernels") / "cuda" / name).read_text(encoding="utf-8")


def source(name: str, **constants: int) -> KernelSource:
    return KernelSource(name, tuple(constants.items()))


def embed(width: int) -> KernelSource:
    return source("embed", WIDTH=width)


def gelu() -> KernelSource:
    return source("gelu", UNROLL=GELU_UNROLL)


def gated_gelu() -> KernelSource:
    return source("gated_gelu")


def rotate(head_size: int) -> KernelSource:
    return source("rotate", HEAD=head_size)


def plan_tiles() -> KernelSource:
    return source("plan_tiles", ROWS=TILE_ROWS)


def attention(
    head_size: int, fp8: bool = False, window: int | None = None, reach: int = 0
) -> KernelSource:
    """The attention kernel. `reach` is the farthest distance that has a bias of its own."""
    # The most blocks for which each thread still has the registers that it needs.
    blocks = 5 if head_size == 32 else 4
    distances = {"WINDOW": -1 if window is None else window, "REACH": reach}
    return source(
        "attention", HEAD=head_size, ROWS=TILE_ROWS, BLOCKS_PER_SM=blocks, FP8=fp8, **distances
    )


def norm(width: int, add: bool, fp8: bool, used_width: int | None = None) -> KernelSource:
    return source("norm_rows", WIDTH=width, USED_WIDTH=used_width or width, ADD=add, FP8=fp8)


def quantise() -> KernelSource:
    return source("quantise")


def pool(width: int, mode: PoolingMode, fp32: bool = True) -> KernelSource:
    number = POOLING_MODES.index(mode)
    return source("pool", WIDTH=width, MODE=number, THREADS=POOL_THREADS, FP32=fp32)


def dense(activation: Activation, fp32: bool) -> KernelSource:
    number = ACTIVATIONS.index(activation)
    return source("dense", TILE=PRODUCT_TILE, THREADS=THREADS, ACTIVATION=number, FP32=fp32)


def normalize_rows(fp32: bool, fp32_out: bool = True) -> KernelSource:
    return source("normalize_rows", FP32=fp32, FP32_OUT=fp32_out)


def pool_sparse(pooling: SparsePooling) -> KernelSource:
    ways = {"SUM": pooling.reduce == "sum", "LOG_TWICE": pooling.activation == "log1p_relu"}
    return source("pool_sparse", TILE=PRODUCT_TILE, THREADS=THREADS, **ways)


def list_terms() -> KernelSource:
    return source("list_terms", THREADS=THREADS)
