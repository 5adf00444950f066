"""Texts and options as data frames, Arrow and NumPy hold them."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from encoderq import AsyncClient, RequestError
from encoderq.testing import FakeClient
from tests.support.models import TINY_WIDTH

TEXTS = ["a cat", "a dog", "tea"]
TABLES = [pd.DataFrame({"text": TEXTS}), pa.table({"text": TEXTS}), {"text": TEXTS}]
COLUMNS = [
    pd.Series(TEXTS, index=["columns", "b", "c"]),
    pd.Series(TEXTS, dtype="string[pyarrow]"),
    pa.array(TEXTS),
    pa.chunked_array([TEXTS[:1], TEXTS[1:]]),
    list(pa.array(TEXTS)),
]


def kind(value):
    return type(value).__name__


@pytest.fixture(params=["fake", "real"])
def client(request):
    if request.param == "fake":
        return FakeClient(dimensions=TINY_WIDTH)
    return request.getfixturevalue("served").client


@pytest.mark.parametrize("table", [*TABLES, pa.record_batch({"text": TEXTS})], ids=kind)
def test_a_table_is_refused_with_the_way_out(client, table):
    calls = [
        client.embed,
        client.classify,
        lambda texts: client.rerank("a", texts),
        lambda texts: client.submit("embed", texts=texts),
        lambda texts: list(client.embed_iter(texts)),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="pass one column"):
            call(table)


async def test_the_async_client_refuses_a_table_too():
    with pytest.raises(TypeError, match="pass one column"):
        await anext(AsyncClient(model="tiny").embed_iter(TABLES[0]))


@pytest.mark.parametrize("column", COLUMNS, ids=kind)
def test_a_column_gives_what_a_list_does(client, column):
    expected = client.embed(TEXTS).vectors
    np.testing.assert_allclose(client.embed(column).vectors, expected, atol=0.02)
    np.testing.assert_allclose(list(client.embed_iter(column)), expected, atol=0.02)


@pytest.mark.parametrize(
    "texts", [["a", pd.NA], pd.Series(["a", None], dtype="string"), pa.array(["a", None])], ids=kind
)
def test_a_missing_text_is_named_by_its_index(client, texts):
    with pytest.raises(RequestError) as raised:
        client.embed(texts)
    assert raised.value.index == 1
    vector, error = client.embed_iter(texts, return_errors=True)
    assert (vector.shape, error.index) == ((TINY_WIDTH,), 1)


def test_what_cannot_be_sent_is_named_by_its_index(client):
    with pytest.raises(TypeError, match=r"texts\[2\].*date"):
        client.embed(iter(["a", "b", dt.date(2026, 1, 1)]))


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float16"), np.int8])
def test_a_dtype_may_be_numpys(client, dtype):
    assert client.embed("a", dtype=dtype).vectors.dtype == dtype


def test_a_request_can_pin_the_revision(client):
    first = client.embed("a")
    assert first.precision in ("fp32", "fp16")
    assert client.embed("a", revision=first.revision).revision == first.revision
    for call in (client.embed, lambda *texts, **pin: list(client.embed_iter(*texts, **pin))):
        with pytest.raises(RequestError, match=first.revision) as raised:
            call(["a", "b"], revision="another")
        assert (raised.value.code, raised.value.index) == ("wrong_revision", None)
