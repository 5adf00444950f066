"""The sources of the kernels for audio, and for a decoder's cached step."""

from encoderq_kernels.decoder_reference import FFT_SAMPLES, HOP_SAMPLES, MAX_FED
from encoderq_kernels.sources import KernelSource, source

#: For a kernel that walks through a long row with one block.
WIDE_THREADS = 1024


def look_up() -> KernelSource:
    return source("look_up")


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
