"""Each kernel against its reference in FP64. Outputs start as NaN, so an unwritten one shows."""

from functools import cache

import numpy as np
import pytest
from ml_dtypes import bfloat16

from encoderq_kernels import reference, sources
from encoderq_kernels.reference import Heads
from tests.support.fp8 import restore
from tests.support.gpu_arrays import ROUNDING, down, poisoned, poisoned_fp8, up

pytestmark = pytest.mark.gpu

EDGES = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 512]
BATCHES = [*([length] for length in EDGES), EDGES, [3, 14, 1] * 70]
PADDING = 7

each_batch = pytest.mark.parametrize(
    "lengths", BATCHES, ids=lambda lengths: f"{len(lengths)}x{max(lengths)}"
)
each_half = pytest.mark.parametrize("half", [np.float16, bfloat16])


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


@pytest.fixture(scope="module")
def other_kernels():
    from encoderq_kernels import launch

    return cache(launch.kernel.__wrapped__)


@pytest.fixture(params=["its own", "other GPUs'"])
def branch(request, monkeypatch, launch, other_kernels):
    """Hopper can run the kernels' branches for other GPUs too, if it is not named as the target."""
    if request.param != "its own":
        monkeypatch.setattr(launch, "HOPPER", None)
        monkeypatch.setattr(launch, "kernel", other_kernels)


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


def exactly(*arrays):
    return [array.astype(np.float64) for array in arrays]


def skip_without_fp8(cupy):
    if int(cupy.cuda.Device().compute_capability) < sources.FP8_COMPUTE_CAPABILITY:
        pytest.skip("this GPU has no FP8")


def attend(cupy, launch, texts, qkv, heads, fp8_scale=None, attended=None, **options):
    tiles, shape = launch.allocate_tiles(len(qkv), len(texts.offsets)), (len(qkv), heads.width)
    out = poisoned_fp8(cupy, *shape) if fp8_scale else poisoned(cupy, *shape, dtype=qkv.dtype)
    launch.plan_tiles(texts, tiles, None if attended is None else cupy.asarray(attended))
    launch.attention(tiles, up(cupy, qkv), out, heads, fp8_scale or 1, **options)
    return out.get() if fp8_scale else down(out)


@each_batch
@pytest.mark.parametrize(
    ("width", "kind"),
    [(32, "plain"), (384, "plain"), (768, "plain"), (32, "pairs"), (32, "counted"), (32, "rotary")],
)
def test_embed(cupy, launch, halves, offsets, texts, width, kind):
    tokens = offsets[-1]
    ids = np.random.default_rng(1).integers(0, 100, tokens, np.int32)
    tables = {
        "token_embeddings": halves(100, width),
        "positions": halves(513, width),
        "second_segment": halves(width),
        "gain": halves(width),
        "bias": halves(width),
    }
    out = poisoned(cupy, tokens + PADDING, width)

    splits = np.diff(offsets) // 3 * 2
    more = {"counted": {"padding_id": int(ids[0])}, "rotary": {"positions": None}}.get(kind, {})

    on_device = {name: cupy.asarray(table) for name, table in tables.items()} | more
    exact = {name: table.astype(np.float64) for name, table in tables.items()} | more
    if kind == "pairs":
        on_device["splits"], exact["splits"] = cupy.asarray(splits), splits
    launch.embed(texts, cupy.asarray(ids), out, **on_device, eps=1e-12)

    expected = reference.embed(offsets, ids, **exact, eps=1e-12)
    np.testing.assert_allclose(out.get()[:tokens], expected, rtol=1e-3, atol=1e-5)
    assert not out.get()[tokens:].any()


@pytest.mark.parametrize("lengths", [EDGES])
@each_half
def test_embed_scales_bare_rows_into_fp32(cupy, launch, halves, offsets, texts, half):
    ids = np.random.default_rng(1).integers(0, 100, offsets[-1], np.int32)
    table, out = halves(100, 4096).astype(half), poisoned(cupy, len(ids), 4096, dtype=np.float32)
    launch.embed(texts, cupy.asarray(ids), out, token_embeddings=up(cupy, table), scale=27.7)
    np.testing.assert_allclose(out.get(), 27.7 * table.astype(np.float64)[ids], rtol=1e-6)


@pytest.mark.parametrize("length", [1, 17, 512])
@pytest.mark.parametrize("activation", ["gelu", "relu"])
@each_half
def test_activate(cupy, launch, halves, length, activation, half):
    values = halves(length, 264, spread=3).astype(half)
    launch.activate(on_device := up(cupy, values), activation)
    expected = reference.activate(*exactly(values), activation)
    np.testing.assert_allclose(down(on_device), expected, rtol=ROUNDING[half], atol=1e-6)


def test_gelu_of_every_finite_half(cupy, launch):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    on_device = cupy.asarray(values)
    launch.activate(on_device, "gelu")
    expected = reference.gelu(values.astype(np.float64))
    np.testing.assert_allclose(on_device.get(), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 9, 129])
@pytest.mark.parametrize("width", [32, 384, 768])
@pytest.mark.parametrize("add", [False, True], ids=["alone", "with residual"])
def test_norm(cupy, launch, halves, rows, width, add):
    given = [halves(rows, width, spread=5), halves(rows, width), halves(width), halves(width)]
    x, residual, gain, bias = (array.astype(np.float64) for array in given)
    expected = reference.norm(x + add * residual, gain, bias, 1e-5)

    x, residual, gain, bias = map(cupy.asarray, given)
    for out in (poisoned(cupy, rows, width), x):
        launch.norm(x, out, gain, bias, 1e-5, residual=residual if add else None)
        np.testing.assert_allclose(out.get(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("width", [64, 1024, 4096])
@pytest.mark.parametrize("has_bias", [False, True])
@each_half
def test_norm_takes_values_beyond_fp16(cupy, launch, halves, width, has_bias, half):
    x, gain, bias = np.float32(halves(11, width)) * 1e6 + 1e5, halves(width), halves(width)
    out = poisoned(cupy, 11, width, dtype=half)
    launch.norm(up(cupy, x), out, up(cupy, gain), up(cupy, bias) if has_bias else None, 1e-6)
    expected = reference.norm(*exactly(x, gain), bias if has_bias else None, 1e-6)
    np.testing.assert_allclose(down(out), expected, rtol=ROUNDING[half], atol=1e-5)


@each_half
def test_norm_adds_itself_to_a_residual_stream(cupy, launch, halves, half):
    x, stream, gain = halves(9, 768).astype(half), np.float32(halves(9, 768)), halves(768)
    out = up(cupy, stream)
    launch.norm(up(cupy, x), out, up(cupy, gain), None, 1e-6, accumulate=True)
    expected = stream + reference.norm(*exactly(x, gain), None, 1e-6)
    np.testing.assert_allclose(out.get(), expected, atol=1e-5)


@pytest.mark.parametrize("width", [32, 768])
def test_norm_also_writes_fp8(cupy, launch, halves, width):
    skip_without_fp8(cupy)
    given = [halves(37, width), halves(width), halves(width)]
    expected = reference.norm(*(array.astype(np.float64) for array in given), 1e-5)
    x, gain, bias = map(cupy.asarray, given)
    out, narrow = poisoned(cupy, 37, width), poisoned_fp8(cupy, 37, width)

    launch.norm(x, out, gain, bias, 1e-5, fp8_out=narrow, fp8_scale=7.5)

    np.testing.assert_allclose(out.get(), expected, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(restore(narrow.get(), 7.5), expected, rtol=1 / 16, atol=1e-3)
    launch.norm(
        x, None, gain, bias, 1e-5, fp8_out=(alone := poisoned_fp8(cupy, 37, width)), fp8_scale=7.5
    )
    np.testing.assert_array_equal(alone.get(), narrow.get())


@pytest.mark.parametrize("scale", [1, 3.7])
def test_quantise_every_half_and_overflow_gives_nan(cupy, launch, scale):
    skip_without_fp8(cupy)
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    out = cupy.asarray(np.ones(len(values), np.uint8))
    launch.quantise(cupy.asarray(values), out, scale)
    with np.errstate(invalid="ignore"):
        expected = restore(reference.quantise(values, scale), scale)
    np.testing.assert_array_equal(restore(out.get(), scale), expected)
    assert np.isnan(expected[values > 449]).all()


@pytest.mark.parametrize("width", [16, 1536, 12288])
@pytest.mark.parametrize("gate", [None, "silu"])
@each_half
@np.errstate(invalid="ignore")
def test_quantise_rows(cupy, launch, halves, width, gate, half):
    skip_without_fp8(cupy)
    sizes = np.float32([[1], [1e-3], [50], [0], [1]])
    x = (halves(5, width * (2 if gate else 1)) * sizes).astype(half)
    x[4, 3] = np.nan
    (exact,) = exactly(x)
    expected = reference.gated_activation(exact, gate, 0.5) if gate else exact
    out, scales = poisoned_fp8(cupy, 5, width), poisoned(cupy, 5, 1, dtype=np.float32)

    launch.quantise_rows(up(cupy, x), out, scales, gate, 0.5)

    np.testing.assert_allclose(scales.get()[:4], reference.quantise_rows(expected[:4])[1], 1e-4)
    # In units of each row's scale, FP8's finest step is 2 ** -9.
    np.testing.assert_allclose(restore(out.get(), 1), expected / scales.get(), 1 / 16, 2**-9)


@pytest.mark.parametrize("shared", [1, 30, 64, 100, 128])
@pytest.mark.parametrize(("head_size", "window"), [(64, None), (128, None), (32, 40)])
def test_a_shared_prefix_gives_what_whole_texts_give(
    cupy, launch, branch, halves, shared, head_size, window
):
    heads, table = Heads(2, 1, head_size), halves(300, 2, head_size // 2, spread=0.7)
    lengths = np.int32([9, shared + 5, shared + 1, shared + 64, shared + 130, 20])
    prefixes = np.int32([[0, 0], [0, 0], *[[9, shared]] * 3, [0, 0]])
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    qkv = halves(offsets[-1], heads.qkv_width)
    for start in offsets[2:5]:
        qkv[start : start + shared] = qkv[9 : 9 + shared]
    is_own = reference.places(offsets) >= prefixes[:, 1].repeat(lengths)
    options = {"causal": True, "window": window}
    turned = reference.rotate(offsets, *exactly(qkv), heads, *exactly(table))
    expected = reference.attention(offsets, turned, heads, **options)[is_own]

    packed = np.cumsum([0, *lengths - prefixes[:, 1]], dtype=np.int32)
    texts = launch.Texts(*map(cupy.asarray, (np.int32([len(lengths)]), packed, prefixes)))
    launch.rotate(texts, own := cupy.asarray(qkv[is_own]), heads, cupy.asarray(table))
    out = attend(cupy, launch, texts, own.get(), heads, prefixes=True, **options)

    np.testing.assert_allclose(out, expected, rtol=3e-3, atol=3e-3)


@each_batch
def test_plan_tiles(launch, offsets, texts):
    tiles = launch.allocate_tiles(int(offsets[-1]), len(offsets) - 1)
    launch.plan_tiles(texts, tiles)
    head, *planned = tiles.get().tolist()
    expected = reference.plan_tiles(offsets, sources.TILE_ROWS)
    assert sorted(tuple(tile[:3]) for tile in planned[: head[0]]) == expected


@each_batch
@pytest.mark.parametrize("head_size", sources.HEAD_SIZES)
@pytest.mark.parametrize("spread", [1, 4], ids=["flat", "peaked"])
def test_attention(cupy, launch, branch, halves, offsets, texts, head_size, spread):
    heads = Heads(3, 3, head_size)
    qkv = halves(offsets[-1], heads.qkv_width, spread=spread)
    expected = reference.attention(offsets, qkv.astype(np.float64), heads)
    out = attend(cupy, launch, texts, qkv, heads)
    np.testing.assert_allclose(out, expected, rtol=1e-3, atol=1e-3 * spread)


@pytest.mark.parametrize("lengths", [[*EDGES, 200]])
@pytest.mark.parametrize("head_size", sources.HEAD_SIZES)
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"causal": True, "window": 69}, {"window": 20, "scale": 0.07}],
    ids=str,
)
@each_half
def test_grouped_query_attention(
    cupy, launch, branch, halves, offsets, texts, head_size, options, half
):
    heads, error = Heads(6, 2, head_size), ROUNDING[half]
    qkv = halves(offsets[-1], heads.qkv_width, spread=2).astype(half)
    expected = reference.attention(offsets, *exactly(qkv), heads, **options)
    out = attend(cupy, launch, texts, qkv, heads, **options)
    np.testing.assert_allclose(out, expected, rtol=error, atol=2 * error)


@pytest.mark.parametrize("lengths", [[32, 32, 200, 70]])
@pytest.mark.parametrize("window", [None, 300])
def test_attention_to_a_texts_first_tokens(cupy, launch, halves, offsets, texts, window):
    heads, options = Heads(2, 2, 64), {"attended": np.int32([5, 0, 64, 69]), "window": window}
    qkv = halves(offsets[-1], heads.qkv_width)
    expected = reference.attention(offsets, *exactly(qkv), heads, **options)
    out = attend(cupy, launch, texts, qkv, heads, **options)
    np.testing.assert_allclose(out, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("lengths", [EDGES])
@pytest.mark.parametrize("head_size", sources.HEAD_SIZES)
def test_attention_writes_fp8(cupy, launch, halves, offsets, texts, head_size):
    skip_without_fp8(cupy)
    qkv, heads = halves(offsets[-1], 3 * 3 * head_size), Heads(3, 3, head_size)
    expected = reference.quantise(attend(cupy, launch, texts, qkv, heads), 20)
    np.testing.assert_array_equal(attend(cupy, launch, texts, qkv, heads, fp8_scale=20), expected)


@pytest.mark.parametrize("lengths", [[17, 5, 65]])
@pytest.mark.parametrize("head_size", sources.HEAD_SIZES)
def test_attention_keeps_a_nan_within_its_text(cupy, launch, halves, texts, head_size):
    qkv = halves(87 + PADDING, 3 * head_size)
    clean = attend(cupy, launch, texts, qkv, Heads(1, 1, head_size))
    qkv[17:22] = qkv[87:] = np.nan

    out = attend(cupy, launch, texts, qkv, Heads(1, 1, head_size))

    mates = np.r_[0:17, 22:87]
    assert np.array_equal(out[mates], clean[mates])
    assert np.isnan(out[17:22]).all()


@each_batch
@pytest.mark.parametrize(
    ("mode", "width"), [*((mode, 384) for mode in reference.POOLING_MODES), ("mean", 1024)]
)
def test_pool(cupy, launch, halves, offsets, texts, mode, width):
    count = len(offsets) - 1
    hidden = halves(offsets[-1], width)
    for normalize in (np.arange(count, dtype=np.int32) % 2, np.ones(count, np.int32)):
        out = poisoned(cupy, count + 1, width, dtype=np.float32)
        launch.pool(texts, cupy.asarray(normalize), cupy.asarray(hidden), out, mode)
        expected = reference.pool(offsets, normalize, hidden.astype(np.float64), mode)
        np.testing.assert_allclose(out.get()[:count], expected, rtol=1e-5, atol=1e-5)
        assert np.isnan(out.get()[count]).all()


@pytest.mark.parametrize("lengths", [EDGES])
@pytest.mark.parametrize("mode", reference.POOLING_MODES)
def test_pool_skips_a_prompt_and_fills_its_own_columns(cupy, launch, halves, offsets, texts, mode):
    hidden, skips = halves(offsets[-1], 64), np.minimum(np.diff(offsets) - 1, 15)
    out = poisoned(cupy, len(skips), 192)
    launch.pool(texts, None, cupy.asarray(hidden), out[:, 64:128], mode, cupy.asarray(skips))
    expected = reference.pool(offsets, 0 * skips, *exactly(hidden), mode, skips)
    np.testing.assert_allclose(out.get()[:, 64:128], expected, rtol=1e-3, atol=1e-5)
    assert np.isnan(np.delete(out.get(), np.s_[64:128], axis=1)).all()


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (129, 1152)])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize(("spread", "scale"), [(3, 1), (300, 1 / 64)], ids=["plain", "scaled"])
@each_half
def test_gated_activation(cupy, launch, halves, rows, width, activation, spread, scale, half):
    x = halves(rows, 2 * width, spread=spread).astype(half)
    out = poisoned(cupy, rows, width, dtype=half)
    launch.gated_activation(up(cupy, x), out, activation, scale)
    expected = reference.gated_activation(*exactly(x), activation, scale)
    np.testing.assert_allclose(down(out), expected, rtol=ROUNDING[half], atol=1e-5 * spread)


@pytest.mark.parametrize("lengths", [[1], EDGES])
@pytest.mark.parametrize("shape", [(1, 1, 32), (11, 11, 32), (9, 3, 64), (4, 1, 128), (3, 1, 256)])
@pytest.mark.parametrize("has_norm", [False, True])
@each_half
def test_rotate(cupy, launch, halves, offsets, texts, shape, has_norm, half):
    tokens, heads = offsets[-1], Heads(*shape)
    qkv = halves(tokens + PADDING, heads.qkv_width).astype(half)
    tables = [halves(512, 2, heads.size // 2), *[halves(2, heads.size)] * has_norm]
    on_device = up(cupy, qkv)
    launch.rotate(texts, on_device, heads, *map(cupy.asarray, tables), eps=0.1)
    expected = reference.rotate(offsets, *exactly(qkv[:tokens]), heads, *exactly(*tables), eps=0.1)
    whole = np.concatenate([expected, *exactly(qkv[tokens:])])
    np.testing.assert_allclose(down(on_device), whole, rtol=ROUNDING[half], atol=1e-5)


@pytest.mark.parametrize("lengths", [[*EDGES, 200]])
@pytest.mark.parametrize(("head_size", "window"), [(32, 0), (32, 12), (64, 64), (64, 100)])
@pytest.mark.parametrize("spread", [1, 4], ids=["flat", "peaked"])
def test_attention_in_a_window(cupy, launch, halves, offsets, texts, head_size, window, spread):
    qkv = halves(offsets[-1], 3 * 2 * head_size, spread=spread)
    expected = reference.attention(offsets, *exactly(qkv), Heads(2, 2, head_size), window=window)
    out = attend(cupy, launch, texts, qkv, Heads(2, 2, head_size), window=window)
    np.testing.assert_allclose(out, expected, rtol=1e-3, atol=1e-3 * spread)


@pytest.mark.parametrize("lengths", [EDGES])
@pytest.mark.parametrize("head_size", sources.HEAD_SIZES)
def test_attention_with_a_bias(cupy, launch, halves, offsets, texts, head_size):
    qkv, bias = halves(offsets[-1], 3 * 3 * head_size), halves(3, 183, spread=3)
    heads = Heads(3, 3, head_size)
    expected = reference.attention(offsets, *exactly(qkv), heads, bias=bias.astype(np.float64))
    out = attend(cupy, launch, texts, qkv, heads, bias=cupy.asarray(bias))
    np.testing.assert_allclose(out, expected, rtol=1e-3, atol=1e-3)


def test_norm_leaves_spare_columns_out(cupy, launch, halves):
    given = [halves(9, 50) + 2, halves(1, 50), halves(1, 50)]
    x, gain, bias = (cupy.asarray(np.pad(array, [(0, 0), (0, 6)])) for array in given)
    launch.norm(x, x, gain, bias, 1e-5, used_width=50)
    expected = np.pad(reference.norm(*exactly(*given), 1e-5), [(0, 0), (0, 6)])
    np.testing.assert_allclose(x.get(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 8, 1), (130, 56, 250), (256, 768, 128)])
@pytest.mark.parametrize(
    ("activation", "dtype"),
    [*((x, np.float32) for x in reference.ACTIVATIONS), ("gelu", np.float16)],
)
@np.errstate(invalid="ignore")
def test_linear(cupy, launch, branch, halves, rows, depth, columns, activation, dtype):
    given = [halves(rows, depth), halves(columns, depth, spread=depth**-0.5), halves(columns)]
    given[0][5:6, 3] = np.nan
    x, weight, bias = map(cupy.asarray, given)
    spare = 8 - columns % 8
    added = halves(rows, columns + spare)
    expected = reference.linear(*exactly(*given), activation)
    for shortcut in (None, cupy.asarray(added)):
        out = up(cupy, np.zeros((rows + 1, columns + spare), dtype))
        out[rows].set(np.full(columns + spare, np.nan, dtype))
        launch.linear(x, out[:rows], weight, bias, activation, added=shortcut)
        whole = np.pad(expected + (shortcut is not None) * added[:, :columns], [(0, 0), (0, spare)])
        np.testing.assert_allclose(out.get()[:rows], whole, rtol=ROUNDING[dtype], atol=2e-5)
        assert np.isnan(out.get()[rows]).all()


@pytest.mark.parametrize("few_rows", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth"), [(1, 512), (17, 240), (131, 1032), (2001, 72), (6001, 264)]
)
def test_linear_accumulates_and_places_rows(cupy, launch, branch, halves, rows, depth, few_rows):
    given = [halves(rows, depth), halves(136, depth, spread=0.05), halves(136)]
    (x, weight, bias), before = map(cupy.asarray, given), halves(rows, 136)
    expected = reference.linear(*exactly(*given))

    out = cupy.asarray(np.float32(before))
    launch.linear(x, out, weight, bias, scale=64.0, accumulate=True, few_rows=few_rows)
    np.testing.assert_allclose(out.get(), before + 64 * expected, atol=0.01)

    out, places = cupy.asarray(before), np.int32(np.random.default_rng(0).permutation(rows + 3) - 3)
    places = places[:rows]
    launch.linear(x, out, weight, bias, places=cupy.asarray(places), few_rows=few_rows)
    before[places[places >= 0]] = expected[places >= 0]
    np.testing.assert_allclose(out.get(), before, rtol=2e-3, atol=3e-3)


def test_a_rows_product_is_the_same_in_any_batch(cupy, launch, branch, halves):
    x, weight = cupy.asarray(halves(3000, 1024)), cupy.asarray(halves(512, 1024))
    few, *more = outs = [poisoned(cupy, n, 512, dtype=np.float32) for n in (3, 100, 1000, 3000)]
    for out in outs:
        launch.linear(x[: len(out)], out, weight, None, few_rows=True)
    for many in more:
        np.testing.assert_array_equal(few.get(), many.get()[:3])


@pytest.mark.parametrize("lengths", [[1] * 11])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_normalize_rows(cupy, launch, halves, texts, dtype):
    x, normalize = halves(12, 56).astype(dtype), np.arange(11, dtype=np.int32) % 2
    x[1] = 0
    out = poisoned(cupy, 12, 50, dtype=np.float32)
    launch.normalize_rows(texts, cupy.asarray(normalize), cupy.asarray(x), out)
    expected = reference.normalize_rows(normalize, *exactly(x[:11, :50]))
    np.testing.assert_allclose(out.get()[:11], expected, rtol=1e-5)
    assert np.isnan(out.get()[11]).all()

    between_layers = poisoned(cupy, *x.shape, dtype=np.float16)
    launch.normalize_rows(None, None, cupy.asarray(x), between_layers)
    np.testing.assert_allclose(between_layers.get(), reference.unit_length(*exactly(x)), atol=1e-3)


@pytest.mark.parametrize("lengths", [[1], EDGES, [3, 14, 1] * 20])
@pytest.mark.parametrize("pooling", [("max", "relu"), ("max", "log1p_relu"), ("sum", "relu")])
def test_pool_sparse(cupy, launch, halves, offsets, texts, pooling):
    pooling = reference.SparsePooling(*pooling)
    given = [halves(offsets[-1], 72), halves(301, 72, spread=0.2), halves(301) - 2]
    given[0][4:5, 0] = np.nan
    x, weight, bias = map(cupy.asarray, given)
    out = poisoned(cupy, len(offsets) - 1, 301, dtype=np.float32)
    launch.pool_sparse(texts, x, out, weight, bias, pooling)
    expected = reference.pool_sparse(offsets, reference.linear(*exactly(*given)), pooling)
    np.testing.assert_allclose(out.get(), expected, rtol=2e-3, atol=5e-3)


@pytest.mark.parametrize("words", [1, 301, 30522])
def test_list_terms(cupy, launch, halves, words):
    weights = np.maximum(halves(5, words) - np.float32([[-9], [0], [9], [2], [1]]), 0)
    weights[4, 0] = np.nan
    spans, terms = (cupy.asarray(np.full(x, 7, np.int64)) for x in ((6, 2), weights.size))
    launch.list_terms(cupy.asarray(weights), spans, terms)
    whole, *each = spans.get().tolist()
    assert whole == [0, np.count_nonzero(weights)]
    for row, (start, end) in zip(weights, each, strict=True):
        assert terms.get()[start:end].tobytes() == reference.list_terms(row).tobytes()
