"""The sources of the kernels that encoder-decoders add."""

import math
from typing import NamedTuple

from encoderq_kernels.decoder_reference import FFT_SAMPLES, HOP_SAMPLES, MAX_FED, Activation
from encoderq_kernels.reference import ACTIVATIONS
from encoderq_kernels.sources import PRODUCT_TILE, THREADS, KernelSource, source

#: For a kernel that walks through a long row with one block.
WIDE_THREADS = 1024
_STAGE_ROW_BYTES = 128


class Tile(NamedTuple):
    """One block's share of a projection."""

    rows: int
    columns: int
    threads: int = THREADS
    #: For `project_together`, whose shared memory is given at the launch.
    stages: int = 0

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * _STAGE_ROW_BYTES

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        return math.ceil(rows / self.rows), math.ceil(columns / self.columns)


def look_up() -> KernelSource:
    return source("look_up")


def pre_norm(width: int) -> KernelSource:
    return source("pre_norm", WIDTH=width)


def project(activation: Activation, fp32: bool) -> KernelSource:
    number = ACTIVATIONS.index(activation)
    return source("project", TILE=PRODUCT_TILE, THREADS=THREADS, ACTIVATION=number, FP32=fp32)


def project_few(activation: Activation, fp32: bool, tile: Tile) -> KernelSource:
    shape = {"DOWN": tile.rows // 16, "ACROSS": tile.columns // 8, "THREADS": tile.threads}
    return source("project_few", ACTIVATION=ACTIVATIONS.index(activation), FP32=fp32, **shape)


def project_together(activation: Activation, fp32: bool, tile: Tile) -> KernelSource:
    """The source of the linear layer for Hopper alone."""
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STAGES": tile.stages}
    number = ACTIVATIONS.index(activation)
    return source("project_together", ACTIVATION=number, FP32=fp32, THREADS=tile.threads, **shape)


def gated_activation() -> KernelSource:
    return source("gated_activation")


def keep_accepted() -> KernelSource:
    return source("keep_accepted")


def attend_cache(head_size: int, is_self: bool) -> KernelSource:
    return source("attend_cache", HEAD=head_size, SELF=is_self, THREADS=MAX_FED)


def argmax() -> KernelSource:
    return source("argmax", THREADS=WIDE_THREADS)


def log_mel() -> KernelSource:
    return source("log_mel", FFT=FFT_SAMPLES, HOP=HOP_SAMPLES)


def level_mel() -> KernelSource:
    return source("level_mel", THREADS=WIDE_THREADS)


def unfold(fp32: bool) -> KernelSource:
    return source("unfold", FP32=fp32)
