"""The sources of the kernels that encoder-decoders add."""

import math
from typing import NamedTuple

from encoderq_kernels.decoder_reference import FFT_SAMPLES, HOP_SAMPLES, MAX_FED, Activation
from encoderq_kernels.reference import ACTIVATIONS
from encoderq_kernels.sources import PRODUCT_TILE, THREADS, Source, source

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


def look_up() -> Source:
    return source("look_up")


def pre_norm(width: int) -> Source:
    return source("pre_norm", WIDTH=width)


def project(activation: Activation, fp32: bool) -> Source:
    number = ACTIVATIONS.index(activation)
    return source("project", TILE=PRODUCT_TILE, THREADS=THREADS, ACTIVATION=number, FP32=fp32)


def project_few(activation: Activation, fp32: bool, tile: Tile) -> Source:
    shape = {"DOWN": tile.rows // 16, "ACROSS": tile.columns // 8, "THREADS": tile.threads}
    return source("project_few", ACTIVATION=ACTIVATIONS.index(activation), FP32=fp32, **shape)


def project_together(activation: Activation, fp32: bool, tile: Tile) -> Source:
    """For Hopper alone."""
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STAGES": tile.stages}
    number = ACTIVATIONS.index(activation)
    return source("project_together", ACTIVATION=number, FP32=fp32, THREADS=tile.threads, **shape)


def gate() -> Source:
    return source("gate")


def keep_accepted() -> Source:
    return source("keep_accepted")


def attend_cache(head_size: int, is_self: bool) -> Source:
    return source("attend_cache", HEAD=head_size, SELF=is_self, THREADS=MAX_FED)


def choose() -> Source:
    return source("choose", THREADS=WIDE_THREADS)


def log_mel() -> Source:
    return source("log_mel", FFT=FFT_SAMPLES, HOP=HOP_SAMPLES)


def level_mel() -> Source:
    return source("level_mel", THREADS=WIDE_THREADS)


def unfold(fp32: bool) -> Source:
    return source("unfold", FP32=fp32)
