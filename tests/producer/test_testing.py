import numpy as np
import pytest

from encoderq import Cancelled, Client, Entity, QueueFull, RequestError, TimedOut
from encoderq.testing import FakeAsyncClient, FakeClient
from tests.support.models import TINY_WIDTH


@pytest.fixture(params=["fake", "real"])
def either(request):
    if request.param == "fake":
        return FakeClient(dimensions=TINY_WIDTH)
    return request.getfixturevalue("served").client


@pytest.mark.parametrize(
    ("options", "dtype", "width"),
    [
        ({}, "float32", 64),
        ({"dtype": "float16", "dimensions": 9}, "float16", 9),
        ({"dtype": "int8"}, "int8", 64),
        ({"dtype": "ubinary", "dimensions": 9}, "uint8", 2),
    ],
)
def test_the_fake_has_a_workers_shapes(either, options, dtype, width):
    for texts in ([], ["a", ""]):
        result = either.embed(texts, **options)
        assert (result.vectors.dtype, result.vectors.shape) == (dtype, (len(texts), width))
        assert len(result.tokens) == len(result.truncated) == len(texts)
    assert [x.shape for x in either.encode(input_ids=[[2, 3], [2]]).split()] == [(2, 64), (1, 64)]


@pytest.mark.parametrize(
    ("fields", "index"),
    [({"texts": ["a", None]}, 1), ({"texts": ["\ud800"]}, 0), ({"texts": "a", "typo": 1}, None)],
)
def test_the_fake_refuses_what_a_worker_does(either, fields, index):
    with pytest.raises(RequestError) as raised:
        either.embed(**fields)
    assert (raised.value.code, raised.value.index) == ("invalid_request", index)


def test_texts_that_share_words_are_alike():
    fake, texts = FakeClient(), ["red wine", "green tea", "Tea, green!"]
    vectors = fake.embed(texts).vectors
    assert isinstance(fake, Client)
    assert np.allclose(vectors[1], vectors[2])
    assert abs(vectors[0] @ vectors[1]) < 0.3
    assert np.array_equal(list(FakeClient().embed_iter(texts)), vectors)
    assert [x.index for x in fake.rerank("wine", texts, top_k=1).ranking] == [0]
    assert fake.classify([["so", "positive"]]).labels[0][0].label == "POSITIVE"
    assert fake.tag("in Paris").entities == [[Entity("MISC", 3, 8, 1.0)]]
    assert sorted(fake.embed_sparse("a b a").vectors[0].values) == [1.0, 2.0]


def test_it_records_cancels_and_fails_on_demand():
    fake = FakeClient()
    handle = fake.submit("embed", texts="a", lane="bulk", job="nightly")
    fake.cancel_job("nightly")
    with pytest.raises(Cancelled):
        handle.get()
    assert fake.requests == [
        {
            "id": handle.id,
            "task": "embed",
            "texts": "a",
            "job": "nightly",
            "lane": "bulk",
            "model": "fake",
        }
    ]
    for error in (TimedOut("late"), QueueFull("full"), TimeoutError()):
        fake.fail_next(error)
        with pytest.raises(type(error)):
            fake.embed("a")
    assert fake.embed("a").model == "fake"


async def test_the_asynchronous_fake_answers_alike():
    async with FakeAsyncClient() as fake:
        assert np.array_equal((await fake.embed("a")).vectors, FakeClient().embed("a").vectors)


def test_it_generates_and_transcribes():
    fake = FakeClient()
    written = fake.generate(["a b", "a b c d"], max_new_tokens=3)
    assert (written.texts, written.finish_reasons) == (["a b", "a b c"], ["end_id", "length"])
    heard = fake.transcribe(b"guten Tag", language="de")
    assert (heard.text, heard.language) == ("guten Tag", "de")
    with pytest.raises(RequestError, match="bytes of a file"):
        fake.transcribe("a.wav")
