"""Each kernel's source, with the compile-time constants that fit it to a model."""

import re
from dataclasses import dataclass
from importlib.resources import files

from encoderq_kernels.twins import POOLING_MODES, PoolingMode

HEAD_SIZES = (32, 64)
# A thread moves eight halves at once, and the pooling block must span a whole row.
WIDTH_MULTIPLE = 8
MAX_WIDTH = 4096
MIN_COMPUTE_CAPABILITY = 80
FP8_COMPUTE_CAPABILITY = 89

TILE_ROWS = 64
GELU_UNROLL = 2
POOL_THREADS = 512


@dataclass(frozen=True)
class Source:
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


def _source(name: str, **constants: int) -> Source:
    return Source(name, tuple(constants.items()))


def embed(width: int) -> Source:
    return _source("embed", WIDTH=width)


def gelu() -> Source:
    return _source("gelu", UNROLL=GELU_UNROLL)


def plan_tiles() -> Source:
    return _source("plan_tiles", ROWS=TILE_ROWS)


def attention(head_size: int, fp8: bool = False) -> Source:
    # The most blocks for which each thread still has the registers that it needs.
    blocks = 5 if head_size == 32 else 4
    return _source("attention", HEAD=head_size, ROWS=TILE_ROWS, BLOCKS_PER_SM=blocks, FP8=fp8)


def norm(width: int, add: bool, fp8: bool) -> Source:
    return _source("norm_rows", WIDTH=width, ADD=add, FP8=fp8)


def quantise() -> Source:
    return _source("quantise")


def pool(width: int, mode: PoolingMode) -> Source:
    return _source("pool", WIDTH=width, MODE=POOLING_MODES.index(mode), THREADS=POOL_THREADS)
