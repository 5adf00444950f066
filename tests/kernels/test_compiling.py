"""NVRTC needs no GPU, so every kernel is compiled wherever the tests run."""

from importlib.resources import files
from itertools import product

import pytest

from encoderq_kernels import decoder_sources, reference, sources

cupy = pytest.importorskip("cupy", reason="CuPy has no build for this platform")

SOURCES = [
    sources.embed(384),
    sources.gelu(),
    sources.gated_gelu(),
    *map(sources.rotate, sources.HEAD_SIZES),
    sources.attention(64, window=64),
    sources.attention(32, reach=91),
    sources.norm(56, add=False, fp8=False, used_width=50),
    sources.pool(64, "max", fp32=False),
    sources.dense("gelu", fp32=False),
    sources.dense("tanh", fp32=True),
    sources.normalize_rows(fp32=False),
    sources.normalize_rows(fp32=False, fp32_out=False),
    sources.pool_sparse(reference.SparsePooling()),
    sources.pool_sparse(reference.SparsePooling("sum", "log1p_relu")),
    sources.list_terms(),
    sources.norm(768, add=True, fp8=False),
    sources.plan_tiles(),
    *map(sources.attention, sources.HEAD_SIZES),
    *(sources.pool(768, mode) for mode in reference.POOLING_MODES),
    sources.pool(sources.MAX_WIDTH, "mean"),
    decoder_sources.look_up(),
    decoder_sources.pre_norm(384),
    decoder_sources.project("gelu", fp32=True),
    decoder_sources.project_few("relu", fp32=False, tile=decoder_sources.Tile(32, 32)),
    decoder_sources.gated_activation(),
    decoder_sources.keep_accepted(),
    decoder_sources.attend_cache(64, is_self=True),
    decoder_sources.attend_cache(32, is_self=False),
    decoder_sources.argmax(),
    decoder_sources.log_mel(),
    decoder_sources.level_mel(),
    decoder_sources.unfold(fp32=True),
]
FP8_SOURCES = [
    sources.quantise(),
    sources.norm(sources.MAX_WIDTH, add=False, fp8=True),
    *(sources.attention(size, fp8=True) for size in sources.HEAD_SIZES),
]
HOPPER_SOURCES = [
    decoder_sources.project_together("gelu", True, decoder_sources.Tile(128, 128, 256, 3)),
    decoder_sources.project_together("relu", False, decoder_sources.Tile(64, 32, 128, 8)),
]
CASES = [
    *product(SOURCES, [sources.MIN_COMPUTE_CAPABILITY, 90]),
    *product(HOPPER_SOURCES, [90]),
    *product(FP8_SOURCES, [sources.FP8_COMPUTE_CAPABILITY, 90]),
]


def test_no_kernel_is_left_out():
    names = {file.name for file in (files("encoderq_kernels") / "cuda").iterdir()}
    assert {f"{source.name}.cu" for source, _ in CASES} == {n for n in names if n.endswith(".cu")}


@pytest.mark.parametrize(("source", "capability"), CASES, ids=lambda x: getattr(x, "name", x))
def test_compiles_without_a_warning(source, capability):
    from encoderq_kernels.launch import compile_for

    code, warnings = compile_for(source, capability)
    assert not warnings
    assert source.name.encode() in code
