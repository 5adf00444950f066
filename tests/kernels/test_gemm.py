"""Hopper's GEMM kernel against NumPy in FP64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from encoderq_kernels import reference, sources
from encoderq_kernels.gemm_sources import LayerNorm, Tile, norm_tile
from tests.support.fp8 import restore
from tests.support.gpu_arrays import ROUNDING, down, poisoned, poisoned_fp8, up

pytestmark = pytest.mark.gpu

TILES = [Tile(128, 192, cluster=2), Tile(128, 128, cluster=2), Tile(64, 64)]
SPARE_ROWS = 3
each_tile = pytest.mark.parametrize("tile", TILES, ids=str)
# Less than a tile, parts of tiles on every side, and many tiles for each block.
each_shape = pytest.mark.parametrize(
    "shape", [(1, 16, 32), (129, 400, 224), (700, 1040, 96), (9001, 144, 1568)], ids=str
)


@pytest.fixture(scope="module")
def cupy():
    import cupy

    if int(cupy.cuda.Device().compute_capability) != sources.HOPPER:
        pytest.skip("the kernel is for Hopper")
    return cupy


@pytest.fixture
def gemm(cupy):
    """Takes arrays on the host. The result has spare rows, which must stay NaN."""
    from encoderq_kernels.gemm_launch import gemm

    def run(tile, dtype, x, weight, *more, residual=None, **named):
        def on_gpu(value):
            return up(cupy, value) if isinstance(value, np.ndarray) else value

        shape, is_fp8 = (len(x) + SPARE_ROWS, len(weight)), dtype == np.uint8
        whole = poisoned_fp8(cupy, *shape) if is_fp8 else poisoned(cupy, *shape, dtype=dtype)
        out, named = whole[: len(x)], {name: on_gpu(value) for name, value in named.items()}
        if residual is not None:
            added = on_gpu(residual)
            named["residual"] = out.view(added.dtype)
            named["residual"][:] = added
        gemm(tile, on_gpu(x), out, *map(on_gpu, (weight, *more)), **named)
        result = restore(whole.get(), 1) if is_fp8 else down(whole)
        assert np.isnan(result[len(x) :]).all()
        return result[: len(x)]

    return run


def operands(rows, depth, columns):
    """x, the weight, the bias and the residual."""
    normal = np.random.default_rng(7).standard_normal
    weight = normal((columns, depth)) / depth**0.5
    return normal((rows, depth)), weight, normal(columns), normal((rows, columns))


@each_tile
@each_shape
@pytest.mark.parametrize(
    ("half", "activation"), [(np.float16, "gelu"), (np.float16, "identity"), (bfloat16, "relu")]
)
def test_with_an_activation(gemm, tile, shape, half, activation):
    given = [each.astype(half) for each in operands(*shape)[:3]]
    x, weight, bias = (each.astype(np.float64) for each in given)
    expected = reference.activate(0.5 * x @ weight.T + bias, activation)
    ours = gemm(tile, half, *given, activation, 0.5)
    np.testing.assert_allclose(ours, expected, rtol=ROUNDING[half], atol=2e-5)


@each_tile
@each_shape
@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_added_to_the_residual_in_place(gemm, tile, shape, half):
    given = [each.astype(half) for each in operands(*shape)]
    x, weight, bias, residual = (each.astype(np.float64) for each in given)
    ours = gemm(tile, half, *given[:3], residual=given[3])
    np.testing.assert_allclose(ours, x @ weight.T + bias + residual, ROUNDING[half], atol=2e-5)


# The tensor cores keep only about 14 bits of a sum of FP8 products.
FP8_SUM_ERROR = 0.02


@each_tile
@each_shape
def test_from_fp8_into_fp8(gemm, tile, shape):
    x, weight, bias, _ = operands(*shape)
    x, weight, bias = reference.quantise(x, 8), reference.quantise(weight, 64), np.float16(bias)
    expected = reference.linear(restore(x, 8), restore(weight, 64), bias, "gelu_tanh")
    ours = gemm(tile, np.uint8, x, weight, bias, "gelu_tanh", 1 / 512, fp8_scale=np.float32([4]))
    np.testing.assert_allclose(ours / 4, expected, rtol=1 / 16, atol=FP8_SUM_ERROR)


@each_tile
@each_shape
def test_from_fp8_into_bf16_with_no_bias(gemm, tile, shape):
    x, weight, _, _ = operands(*shape)
    x, weight = reference.quantise(x, 8), reference.quantise(weight, 64)
    ours = gemm(tile, bfloat16, x, weight, None, "identity", 1 / 512)
    expected = restore(x, 8) @ restore(weight, 64).T
    np.testing.assert_allclose(ours, expected, ROUNDING[bfloat16], atol=FP8_SUM_ERROR)


def test_neither_the_tile_nor_the_other_rows_change_a_row(gemm):
    x, weight, bias, _ = operands(3000, 768, 384)
    x, weight, bias = reference.quantise(x, 8), reference.quantise(weight, 64), np.float16(bias)
    rest = weight, bias, "gelu_tanh", 1 / 512
    alone = gemm(TILES[-1], np.float16, x[2001:2006], *rest)
    for tile in TILES:
        np.testing.assert_array_equal(gemm(tile, np.float16, x, *rest)[2001:2006], alone)


def layer_norm(cupy, width, eps=1e-12):
    """For the GPU, and as a function of FP64 rows."""
    gain, bias = np.random.default_rng(8).standard_normal((2, width)).astype(np.float16)
    return LayerNorm(up(cupy, gain), up(cupy, bias), eps), lambda x: reference.norm(
        x, gain, bias, eps
    )


@pytest.mark.parametrize("tile_rows", [64, 128])
# The last gives each block many tiles of one step, so that blocks can run ahead of each other.
@pytest.mark.parametrize(
    "shape", [(1, 16, 256), (129, 400, 384), (700, 1040, 512), (40001, 48, 768)], ids=str
)
@pytest.mark.parametrize(
    ("half", "result"), [(np.float16, np.float16), (bfloat16, bfloat16), (bfloat16, np.float16)]
)
def test_with_a_layer_norm(cupy, gemm, tile_rows, shape, half, result):
    given = [each.astype(half) for each in operands(*shape)]
    x, weight, bias, residual = (each.astype(np.float64) for each in given)
    norm, exact = layer_norm(cupy, shape[2], eps=0.1)
    ours = gemm(norm_tile(tile_rows, shape[2]), result, *given[:3], residual=given[3], norm=norm)
    np.testing.assert_allclose(ours, exact(x @ weight.T + bias + residual), ROUNDING[result], 5e-5)


def test_a_norm_keeps_its_precision_under_a_large_mean_and_a_nan_in_its_row(cupy, gemm):
    x, weight, bias, residual = (each.astype(np.float16) for each in operands(200, 64, 768))
    residual += 1000
    residual[77, 500] = np.nan
    norm, exact = layer_norm(cupy, 768)
    ours = gemm(norm_tile(128, 768), np.float16, x, weight, bias, residual=residual, norm=norm)
    np.testing.assert_allclose(ours, exact(np.float64(x) @ weight.T + bias + residual), 1e-3, 2e-3)


def test_a_norm_from_fp8_writes_a_copy_and_is_the_same_in_any_batch(cupy, gemm):
    x, weight, bias, residual = operands(9001, 768, 768)
    x, weight = reference.quantise(x, 8), reference.quantise(weight, 64)
    bias, residual = np.float16(bias), np.float16(residual)
    norm, exact = layer_norm(cupy, 768)

    def run(tile_rows, rows):
        copy = poisoned_fp8(cupy, len(x[rows]) + SPARE_ROWS, 768)
        named = {"residual": residual[rows], "norm": norm._replace(fp8_out=copy, fp8_scale=4)}
        rest = weight, bias, "identity", 1 / 512
        out = gemm(norm_tile(tile_rows, 768), np.float16, x[rows], *rest, **named)
        assert np.isnan(restore(copy.get(), 4)[len(out) :]).all()
        return np.stack([out, restore(copy.get(), 4)[: len(out)]])

    out, copy = both = run(128, slice(None))
    expected = exact(restore(x, 8) @ restore(weight, 64).T + bias + residual)
    np.testing.assert_allclose(out, expected, ROUNDING[np.float16], atol=2 * FP8_SUM_ERROR)
    np.testing.assert_allclose(copy, out, rtol=1 / 16, atol=1e-3)
    np.testing.assert_array_equal(run(64, slice(2001, 2006)), both[:, 2001:2006])
