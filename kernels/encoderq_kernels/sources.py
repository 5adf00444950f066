"""Each kernel's source, with the compile-time constants that fit it to a model."""

import math
import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal, NamedTuple

from encoderq_kernels.reference import (
    ACTIVATIONS,
    POOLING_MODES,
    Activation,
    Heads,
    PoolingMode,
    SparsePooling,
)

HEAD_SIZES = (32, 64, 128, 256)
#: Those of a decoder's cached step.
CACHED_HEAD_SIZES = (32, 64)
# A thread moves eight halves at once, and the pooling block must span a whole row.
WIDTH_MULTIPLE = 8
MAX_WIDTH = 4096
MIN_COMPUTE_CAPABILITY = 80
FP8_COMPUTE_CAPABILITY = 89
HOPPER = 90

TILE_ROWS = 64
ACTIVATION_UNROLL = 2
POOL_THREADS = 512
PRODUCT_TILE = 128
THREADS = 256
_STAGE_ROW_BYTES = 128
_MOST_VALUE_COLUMNS = 128

#: How the kernels name the types of arrays.
Element = Literal["fp16_t", "bf16_t", "float", "fp8_t"]


@dataclass(frozen=True)
class KernelSource:
    """`name` is both the file in `cuda/` and the kernel's entry point."""

    name: str
    constants: tuple[tuple[str, int | Element], ...]
    #: The dynamic shared memory that its launches ask for.
    shared_bytes: int = 0

    @property
    def code(self) -> str:
        """The source with its includes written out, so that a cache keyed on it sees any change."""
        defines = "".join(f"#define {name} {value}\n" for name, value in self.constants)
        body = re.sub(r'#include "(.+)"', lambda match: _read(match[1]), _read(f"{self.name}.cu"))
        return defines + body


def _read(name: str) -> str:
    return (files("encoderq_kernels") / "cuda" / name).read_text(encoding="utf-8")


def source(name: str, shared_bytes: int = 0, **constants: int | Element) -> KernelSource:
    values = [int(value) if isinstance(value, bool) else value for value in constants.values()]
    return KernelSource(name, tuple(zip(constants, values, strict=True)), shared_bytes)


class Tile(NamedTuple):
    """One block's share of a linear layer."""

    rows: int
    columns: int
    threads: int = THREADS
    #: For `linear_hopper`, whose shared memory is given at the launch.
    stages: int = 0

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * _STAGE_ROW_BYTES

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        return math.ceil(rows / self.rows), math.ceil(columns / self.columns)


def embed(width: int, bf16: bool = False, out: Element = "fp16_t") -> KernelSource:
    return source("embed", WIDTH=width, BF16=bf16, OUT_T=out)


def add(bf16: bool = False, fp32: bool = False) -> KernelSource:
    return source("add", BF16=bf16, SUM_T="float" if fp32 else "bf16_t" if bf16 else "fp16_t")


def activation(kind: Activation, bf16: bool = False) -> KernelSource:
    number = ACTIVATIONS.index(kind)
    return source("activation", UNROLL=ACTIVATION_UNROLL, ACTIVATION=number, BF16=bf16)


def gated_activation(kind: Activation, bf16: bool = False) -> KernelSource:
    return source("gated_activation", ACTIVATION=ACTIVATIONS.index(kind), BF16=bf16)


def rotate(heads: Heads, has_norm: bool = False, bf16: bool = False) -> KernelSource:
    shape = {"HEADS": heads.queries, "KV_HEADS": heads.keys, "HEAD": heads.size}
    return source("rotate", 0, NORM=has_norm, BF16=bf16, **shape)


def plan_tiles() -> KernelSource:
    return source("plan_tiles", ROWS=TILE_ROWS)


def attention_parts(head_size: int) -> int:
    """How many blocks share the columns of one head."""
    return math.ceil(head_size / _MOST_VALUE_COLUMNS)


def attention(
    head_size: int,
    fp8: bool = False,
    window: int | None = None,
    reach: int = 0,
    *,
    causal: bool = False,
    bf16: bool = False,
    prefixes: bool = False,
) -> KernelSource:
    """The attention kernel. `reach` is the farthest distance that has a bias of its own."""
    # The most blocks for which each thread still has the registers that it needs.
    blocks = {32: 5, 64: 4, 128: 3, 256: 2}[head_size]
    columns = head_size // attention_parts(head_size)
    shape = {"HEAD": head_size, "COLUMNS": columns, "ROWS": TILE_ROWS, "BLOCKS_PER_SM": blocks}
    mask = {"WINDOW": -1 if window is None else window, "REACH": reach, "CAUSAL": causal}
    two_stages = 2 * TILE_ROWS * (head_size + columns) * 2
    return source("attention", two_stages, FP8=fp8, BF16=bf16, PREFIXES=prefixes, **shape, **mask)


def norm(
    width: int,
    types: tuple[Element, Element] = ("fp16_t", "fp16_t"),
    *,
    rms: bool = False,
    add: bool = False,
    accumulate: bool = False,
    fp8: bool = False,
    used_width: int | None = None,
) -> KernelSource:
    """The norm kernel. `types` are those of its input and its output."""
    ways = {"RMS": rms, "ADD": add, "ACCUMULATE": accumulate, "FP8": fp8}
    widths = {"WIDTH": width, "USED_WIDTH": used_width or width}
    return source("norm_rows", 0, IN_T=types[0], OUT_T=types[1], **widths, **ways)


def quantise(bf16: bool = False) -> KernelSource:
    return source("quantise", BF16=bf16)


def row_threads(width: int) -> int:
    """The threads of a block of `quantise_rows`, which hold a whole row in their registers."""
    return THREADS if width > MAX_WIDTH else THREADS // 2


def quantise_rows(width: int, gate: Activation | None = None, bf16: bool = False) -> KernelSource:
    gated = {"GATED": gate is not None, "ACTIVATION": ACTIVATIONS.index(gate or "identity")}
    return source("quantise_rows", 0, WIDTH=width, THREADS=row_threads(width), BF16=bf16, **gated)


def pool(width: int, mode: PoolingMode, fp32: bool = True) -> KernelSource:
    number = POOLING_MODES.index(mode)
    return source("pool", WIDTH=width, MODE=number, THREADS=POOL_THREADS, FP32=fp32)


def linear(activation: Activation, fp32: bool) -> KernelSource:
    number = ACTIVATIONS.index(activation)
    return source("linear", TILE=PRODUCT_TILE, THREADS=THREADS, ACTIVATION=number, FP32=fp32)


def linear_few(activation: Activation, fp32: bool, tile: Tile) -> KernelSource:
    shape = {"DOWN": tile.rows // 16, "ACROSS": tile.columns // 8, "THREADS": tile.threads}
    return source("linear_few", 0, ACTIVATION=ACTIVATIONS.index(activation), FP32=fp32, **shape)


def linear_hopper(activation: Activation, fp32: bool, tile: Tile) -> KernelSource:
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STAGES": tile.stages}
    ways = {"ACTIVATION": ACTIVATIONS.index(activation), "FP32": fp32, "THREADS": tile.threads}
    return source("linear_hopper", tile.shared_bytes, **shape, **ways)


def normalize_rows(fp32: bool, fp32_out: bool = True) -> KernelSource:
    return source("normalize_rows", FP32=fp32, FP32_OUT=fp32_out)


def pool_sparse(pooling: SparsePooling) -> KernelSource:
    ways = {"SUM": pooling.reduce == "sum", "LOG_TWICE": pooling.activation == "log1p_relu"}
    return source("pool_sparse", TILE=PRODUCT_TILE, THREADS=THREADS, shared_bytes=0, **ways)


def list_terms() -> KernelSource:
    return source("list_terms", THREADS=THREADS)
