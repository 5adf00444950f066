"""NVRTC needs no GPU, so every kernel is compiled wherever the tests run."""

from importlib.resources import files
from itertools import product

import pytest

from encoderq_kernels import decoder_sources, reference, sources
from encoderq_kernels.gemm_sources import Tile, gemm

cupy = pytest.importorskip("cupy", reason="CuPy has no build for this platform")

SOURCES = [
    sources.embed(384),
    sources.embed(1024, bf16=True, out="float"),
    sources.add(),
    sources.add(bf16=True, fp32=True),
    sources.activation("gelu"),
    sources.gated_activation("silu", bf16=True),
    sources.gated_activation("gelu_tanh"),
    sources.rotate(reference.Heads(12, 12, 32)),
    sources.rotate(reference.Heads(3, 1, 256), has_norm=True, bf16=True),
    sources.attention(64, window=64),
    sources.attention(32, reach=91),
    sources.attention(128, causal=True, bf16=True),
    sources.attention(128, causal=True, bf16=True, prefixes=True),
    sources.norm(56, used_width=50),
    sources.norm(1024, ("float", "bf16_t"), rms=True),
    sources.norm(768, ("bf16_t", "float"), rms=True, accumulate=True),
    sources.pool(64, "max", fp32=False),
    sources.linear("gelu", fp32=False),
    sources.linear("tanh", fp32=True),
    sources.linear_few("relu", fp32=False, tile=sources.Tile(32, 32)),
    sources.normalize_rows(fp32=False),
    sources.normalize_rows(fp32=False, fp32_out=False),
    sources.pool_sparse(reference.SparsePooling()),
    sources.pool_sparse(reference.SparsePooling("sum", "log1p_relu")),
    sources.list_terms(),
    sources.norm(768, add=True),
    sources.plan_tiles(),
    *map(sources.attention, sources.HEAD_SIZES),
    *(sources.pool(768, mode) for mode in reference.POOLING_MODES),
    sources.pool(sources.MAX_WIDTH, "mean"),
    decoder_sources.look_up(),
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
    sources.quantise_rows(768),
    sources.quantise_rows(12288, "silu", bf16=True),
    sources.attention(128, fp8=True, causal=True, bf16=True),
    sources.norm(sources.MAX_WIDTH, fp8=True),
    *(sources.attention(size, fp8=True) for size in (32, 64)),
]
HOPPER_SOURCES = [
    gemm(Tile(128, 192, cluster=2), ("fp16_t", "fp16_t"), "gelu", bias="fp16_t"),
    gemm(Tile(128, 128, cluster=2), ("fp8_t", "fp8_t"), "gelu_tanh", bias="fp16_t"),
    gemm(Tile(64, 64), ("fp8_t", "bf16_t"), residual="bf16_t"),
    gemm(
        Tile(128, 192, 4), ("fp8_t", "fp16_t"), residual="fp16_t", has_norm=True, has_fp8_copy=True
    ),
    sources.linear_hopper("gelu", True, sources.Tile(128, 128, 256, 3)),
    sources.linear_hopper("relu", False, sources.Tile(64, 32, 128, 8)),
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
