"""NVRTC needs no GPU, so every kernel is compiled wherever the tests run."""

from importlib.resources import files

import pytest

from encoderq_kernels import sources, twins

cupy = pytest.importorskip("cupy", reason="CuPy has no build for this platform")

SOURCES = [
    sources.embed(384),
    sources.gelu(),
    sources.plan_tiles(),
    *map(sources.attention, sources.HEAD_SIZES),
    *(sources.pool(768, mode) for mode in twins.POOLING_MODES),
    sources.pool(sources.MAX_WIDTH, "mean"),
]


def test_no_kernel_is_left_out():
    names = {file.name for file in (files("encoderq_kernels") / "cuda").iterdir()}
    assert {f"{source.name}.cu" for source in SOURCES} == {n for n in names if n.endswith(".cu")}


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
@pytest.mark.parametrize("capability", [sources.MIN_COMPUTE_CAPABILITY, 90])
def test_compiles_without_a_warning(source, capability):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source.code, source.name, [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch=sm_{capability}", "--std=c++17"])
    finally:
        assert not nvrtc.getProgramLog(program).strip("\0")
    assert source.name.encode() in nvrtc.getCUBIN(program)
