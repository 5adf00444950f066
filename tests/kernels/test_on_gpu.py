"""Each kernel against its twin in FP64. Outputs start as NaN, so an unwritten element shows."""

import numpy as np
import pytest

from encoderq_kernels import fp8, sources, twins

pytestmark = pytest.mark.gpu

EDGES = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 512]
BATCHES = [*([length] for length in EDGES), EDGES, [3, 14, 1] * 70]
PADDING = 7

each_batch = pytest.mark.parametrize(
    "lengths", BATCHES, ids=lambda lengths: f"{len(lengths)}x{max(lengths)}"
)


@pytest.fixture(scope="module")
def cupy():
    import cupy

    # Without the pool each array is an allocation of its own, which compute-sanitizer can guard.
    with cupy.cuda.using_allocator(None):
        yield cupy


@pytest.fixture
def launch():
    from encoderq_kernels import launch

    return launch


@pytest.fixture
def halves():
    rng = np.random.default_rng(7)
    return lambda *shape, spread=1.0: (rng.standard_normal(shape) * spread).astype(np.float16)


@pytest.fixture
def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


@pytest.fixture
def texts(cupy, launch, offsets):
    return launch.Texts(cupy.asarray(np.int32([len(offsets) - 1])), cupy.asarray(offsets))


def poisoned(cupy, *shape, dtype=np.float16):
    return cupy.asarray(np.full(shape, np.nan, dtype))


def poisoned_fp8(cupy, *shape):
    return cupy.asarray(fp8.quantise(np.full(shape, np.nan), 1))


def skip_without_fp8(cupy):
    if int(cupy.cuda.Device().compute_capability) < sources.FP8_COMPUTE_CAPABILITY:
        pytest.skip("this GPU has no FP8")


def attend(cupy, launch, texts, qkv, heads, fp8_scale=None):
    tiles = launch.allocate_tiles(len(qkv), len(texts.offsets))
    out = (poisoned_fp8 if fp8_scale else poisoned)(cupy, len(qkv), qkv.shape[1] // 3)
    launch.plan_tiles(texts, tiles)
    launch.attention(tiles, cupy.asarray(qkv), out, heads, fp8_scale or 1)
    return out.get()


@each_batch
@pytest.mark.parametrize("width", [32, 384, 768])
def test_embed(cupy, launch, halves, offsets, texts, width):
    tokens = offsets[-1]
    ids = np.random.default_rng(1).integers(0, 100, tokens, np.int32)
    tables = {
        "words": halves(100, width),
        "positions": halves(512, width),
        "gain": halves(width),
        "bias": halves(width),
    }
    out = poisoned(cupy, tokens + PADDING, width)

    on_device = {name: cupy.asarray(table) for name, table in tables.items()}
    launch.embed(texts, cupy.asarray(ids), out, **on_device, eps=1e-12)

    exact = {name: table.astype(np.float64) for name, table in tables.items()}
    expected = twins.embed(offsets, ids, **exact, eps=1e-12)
    np.testing.assert_allclose(out.get()[:tokens], expected, rtol=1e-3, atol=1e-5)
    assert not out.get()[tokens:].any()


@pytest.mark.parametrize("length", EDGES)
def test_gelu(cupy, launch, halves, length):
    values = halves(length, 264, spread=3)
    on_device = cupy.asarray(values)
    launch.gelu(on_device)
    expected = twins.gelu(values.astype(np.float64))
    np.testing.assert_allclose(on_device.get(), expected, rtol=1e-3, atol=1e-6)


def test_gelu_of_every_finite_half(cupy, launch):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    on_device = cupy.asarray(values)
    launch.gelu(on_device)
    expected = twins.gelu(values.astype(np.float64))
    np.testing.assert_allclose(on_device.get(), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 9, 129])
@pytest.mark.parametrize("width", [32, 384, 768])
@pytest.mark.parametrize("add", [False, True], ids=["alone", "with residual"])
def test_norm(cupy, launch, halves, rows, width, add):
    given = [halves(rows, width, spread=5), halves(rows, width), halves(width), halves(width)]
    x, residual, gain, bias = (array.astype(np.float64) for array in given)
    expected = twins.layer_norm(x + add * residual, gain, bias, 1e-5)

    x, residual, gain, bias = map(cupy.asarray, given)
    for out in (poisoned(cupy, rows, width), x):
        launch.norm(x, out, gain, bias, 1e-5, residual=residual if add else None)
        np.testing.assert_allclose(out.get(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("width", [32, 768])
def test_norm_also_writes_fp8(cupy, launch, halves, width):
    skip_without_fp8(cupy)
    given = [halves(37, width), halves(width), halves(width)]
    expected = twins.layer_norm(*(array.astype(np.float64) for array in given), 1e-5)
    x, gain, bias = map(cupy.asarray, given)
    out, narrow = poisoned(cupy, 37, width), poisoned_fp8(cupy, 37, width)

    launch.norm(x, out, gain, bias, 1e-5, fp8_out=narrow, fp8_scale=7.5)

    np.testing.assert_allclose(out.get(), expected, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(fp8.restore(narrow.get(), 7.5), expected, rtol=1 / 16, atol=1e-3)


@pytest.mark.parametrize("scale", [1, 3.7])
def test_quantise_every_half_and_overflow_gives_nan(cupy, launch, scale):
    skip_without_fp8(cupy)
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    out = cupy.asarray(np.ones(len(values), np.uint8))
    launch.quantise(cupy.asarray(values), out, scale)
    with np.errstate(invalid="ignore"):
        expected = fp8.restore(fp8.quantise(values, scale), scale)
    np.testing.assert_array_equal(fp8.restore(out.get(), scale), expected)
    assert np.isnan(expected[values > 449]).all()


@each_batch
def test_plan_tiles(launch, offsets, texts):
    tiles = launch.allocate_tiles(int(offsets[-1]), len(offsets) - 1)
    launch.plan_tiles(texts, tiles)
    head, *planned = tiles.get().tolist()
    expected = twins.plan_tiles(offsets, sources.TILE_ROWS)
    assert sorted(tuple(tile[:3]) for tile in planned[: head[0]]) == expected


@each_batch
@pytest.mark.parametrize("head_size", sources.HEAD_SIZES)
@pytest.mark.parametrize("spread", [1, 4], ids=["flat", "peaked"])
def test_attention(cupy, launch, halves, offsets, texts, head_size, spread):
    qkv = halves(offsets[-1], 3 * 3 * head_size, spread=spread)
    expected = twins.attention(offsets, qkv.astype(np.float64), heads=3)
    out = attend(cupy, launch, texts, qkv, heads=3)
    np.testing.assert_allclose(out, expected, rtol=1e-3, atol=1e-3 * spread)


@pytest.mark.parametrize("lengths", [EDGES])
@pytest.mark.parametrize("head_size", sources.HEAD_SIZES)
def test_attention_writes_fp8(cupy, launch, halves, offsets, texts, head_size):
    skip_without_fp8(cupy)
    qkv = halves(offsets[-1], 3 * 3 * head_size)
    expected = fp8.quantise(attend(cupy, launch, texts, qkv, heads=3), 20)
    np.testing.assert_array_equal(attend(cupy, launch, texts, qkv, heads=3, fp8_scale=20), expected)


@pytest.mark.parametrize("lengths", [[17, 5, 65]])
@pytest.mark.parametrize("head_size", sources.HEAD_SIZES)
def test_attention_keeps_a_nan_within_its_text(cupy, launch, halves, texts, head_size):
    qkv = halves(87 + PADDING, 3 * head_size)
    clean = attend(cupy, launch, texts, qkv, heads=1)
    qkv[17:22] = qkv[87:] = np.nan

    out = attend(cupy, launch, texts, qkv, heads=1)

    mates = np.r_[0:17, 22:87]
    assert np.array_equal(out[mates], clean[mates])
    assert np.isnan(out[17:22]).all()


@each_batch
@pytest.mark.parametrize(
    ("mode", "width"), [*((mode, 384) for mode in twins.POOLING_MODES), ("mean", 1024)]
)
def test_pool(cupy, launch, halves, offsets, texts, mode, width):
    count = len(offsets) - 1
    hidden = halves(offsets[-1], width)
    for normalize in (np.arange(count, dtype=np.int32) % 2, np.ones(count, np.int32)):
        out = poisoned(cupy, count + 1, width, dtype=np.float32)
        launch.pool(texts, cupy.asarray(normalize), cupy.asarray(hidden), out, mode)
        expected = twins.pool(offsets, normalize, hidden.astype(np.float64), mode)
        np.testing.assert_allclose(out.get()[:count], expected, rtol=1e-5, atol=1e-5)
        assert np.isnan(out.get()[count]).all()
