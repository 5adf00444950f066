"""The sources of the kernels that encoder-decoders add."""

from encoderq_kernels.decoder_twins import FFT_SAMPLES, HOP_SAMPLES, MAX_FED, Activation
from encoderq_kernels.sources import PRODUCT_TILE, THREADS, Source, source
from encoderq_kernels.twins import ACTIVATIONS

#: For a kernel that walks through a long row with one block.
WIDE_THREADS = 1024


def look_up() -> Source:
    return source("look_up")


def pre_norm(width: int) -> Source:
    return source("pre_norm", WIDTH=width)


def project(activation: Activation, fp32: bool) -> Source:
    number = ACTIVATIONS.index(activation)
    return source("project", TILE=PRODUCT_TILE, THREADS=THREADS, ACTIVATION=number, FP32=fp32)


def project_few(activation: Activation, fp32: bool, tile: tuple[int, int]) -> Source:
    """`tile` is a block's rows and columns."""
    number, shape = ACTIVATIONS.index(activation), {"DOWN": tile[0] // 16, "ACROSS": tile[1] // 8}
    return source("project_few", THREADS=THREADS, ACTIVATION=number, FP32=fp32, **shape)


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
