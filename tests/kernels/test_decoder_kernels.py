"""Each of the decoders' kernels against its reference. Both get the same arguments, outputs too."""

import numpy as np
import pytest

from encoderq_kernels import decoder_reference
from encoderq_kernels.decoder_reference import CHOICE, MAX_FED, ROW
from encoderq_worker.core.types import Lookahead
from encoderq_worker.engine.generation.batch import CAUSAL
from encoderq_worker.engine.generation.lookahead import layout_of

pytestmark = pytest.mark.gpu

rng = np.random.default_rng(7)


def halves(*shape, spread=1.0):
    return np.float16(rng.normal(0, spread, shape))


def on_gpu(name, *arguments, **options):
    """Gives each array as it is afterwards."""
    import cupy

    from encoderq_kernels import decoder_launch

    def up(x):
        if not isinstance(x, np.ndarray):
            return x
        return cupy.asarray(x.view(np.int32).reshape(len(x), -1) if x.dtype.names else x)

    ours = list(map(up, arguments))
    getattr(decoder_launch, name)(*ours, **{key: up(x) for key, x in options.items()})
    pairs = zip(ours, arguments, strict=True)
    return [a.get().view(b.dtype).reshape(b.shape) for a, b in pairs if isinstance(b, np.ndarray)]


def agree(name, *arguments, within=3e-3, **options):
    def wide(x):
        is_array = isinstance(x, np.ndarray)
        return x.astype(np.float64 if x.dtype.kind == "f" else x.dtype) if is_array else x

    ours, theirs = on_gpu(name, *arguments, **options), list(map(wide, arguments))
    with np.errstate(invalid="ignore"):
        getattr(decoder_reference, name)(*theirs, **options)
    for a, b in zip(ours, (x for x in theirs if isinstance(x, np.ndarray)), strict=True):
        for field in a.dtype.names or [...]:
            np.testing.assert_allclose(a[field], b[field], rtol=min(within, 2e-3), atol=within)


def fed_rows():
    """Plain steps, a context and lookahead, over pasts that end on both sides of a stage."""
    ahead, parts = layout_of(Lookahead(7, 7, 7)), []
    kinds = [(0, 1, CAUSAL), (63, 1, CAUSAL), (64, MAX_FED, CAUSAL), (150, 84, ahead)]
    for slot, (past, count, layout) in zip([2, 0, 4, 1], kinds, strict=True):
        rows = np.zeros(count, ROW)
        rows["slot"], rows["past"], rows["encoded"] = slot, past, past + 1
        rows["number"], rows["mask"] = np.arange(count), layout.masks[:count]
        rows["position"] = past + layout.offsets[:count]
        rows["id"], rows["rule"] = rng.integers(0, 50, count), rng.integers(0, 2, count)
        parts.append(rows)
    return np.concatenate(parts)


def cache_for(rows, width, held):
    """What a row may not read is NaN."""
    cache = np.full((5, 300, 2 * width), np.nan, np.float16)
    for row in rows[rows["number"] == 0]:
        cache[row["slot"], : row[held]] = halves(row[held], 2 * width)
    return cache


@pytest.mark.parametrize("count", [1, 5000, 40 * 160])
def test_log_mel(count):
    samples = np.int16(rng.normal(0, 300, count) + 9000 * np.sin(np.arange(count)) + 500)
    filters = np.float32(rng.random((201, 80)) * (rng.random((201, 80)) < 0.05))
    agree("log_mel", samples, filters, np.zeros((40, 80), np.float32))


@pytest.mark.parametrize(("dtype", "stride"), [(np.float32, 1), (np.float16, 2)])
def test_unfold(dtype, stride):
    agree("unfold", halves(30, 104).astype(dtype), 10, halves(30 // stride, 312))


def test_embeddings():
    rows, words = fed_rows(), halves(50, 264)
    out = np.zeros((len(rows), 264), np.float32)
    agree("embed_rows", rows, words, halves(200, 264), out)


def test_keep_accepted():
    rows = fed_rows()
    for slot, moved, moved_from in ((0, 6, 59), (1, 3, 200)):
        rows["moved"][rows["slot"] == slot] = moved
        rows["moved_from"][rows["slot"] == slot] = moved_from
    agree("keep_accepted", rows, halves(2, 5, 300, 136), within=0)


@pytest.mark.parametrize(("head_size", "reach"), [(64, None), (64, 128), (32, 20)])
def test_attend_self(head_size, reach):
    rows, width = fed_rows(), 2 * head_size
    qkv, out = halves(len(rows), 3 * width), halves(len(rows), width)
    bias = reach and halves(2, reach + 1, spread=3)
    agree("attend_self", rows, qkv, cache_for(rows, width, "past"), 2, bias, out)


@pytest.mark.parametrize("head_size", [32, 64])
def test_attend_encoded(head_size):
    rows, width = fed_rows(), 3 * head_size
    queries, out = halves(len(rows), width, spread=4), halves(len(rows), width)
    agree("attend_encoded", rows, queries, cache_for(rows, width, "encoded"), 3, out)


@pytest.mark.parametrize(("words", "watched"), [(50, None), (5001, 7)])
@pytest.mark.parametrize("times", [0, 20])
def test_choose(words, watched, times):
    rows, logits = fed_rows()[:12], np.float32(rng.integers(-9, 9, (12, words)))
    logits[:, 7], allowed = 12, rng.random((2, words)) < 0.5
    allowed[:, 7] = False
    if times:
        # No sum of these ties with a text's probability.
        logits[:, -times:] += np.float32(rng.normal(0, 1, (12, times)))
        rows["earliest"][::2] = words - times + np.arange(6)
    if watched is None:
        logits[3, 5], logits[4, 9] = np.nan, np.inf
    arguments = rows, logits, allowed, watched, words - times
    ours, theirs = on_gpu("argmax", *arguments, np.zeros(12, CHOICE))[-1], np.zeros(12, CHOICE)
    with np.errstate(invalid="ignore"):
        decoder_reference.argmax(*arguments, theirs)
    assert ours["id"].tolist() == theirs["id"].tolist()
    for name in ("log_probability", "watched"):
        np.testing.assert_allclose(*(x[name][x["id"] >= 0] for x in (ours, theirs)), atol=1e-4)
