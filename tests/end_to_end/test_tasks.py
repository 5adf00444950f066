"""Every task through Redis, on tiny models whose reference answers are recorded."""

from dataclasses import asdict
from functools import partial
from itertools import product

import numpy as np
import pytest

from encoderq import RequestError
from encoderq_ops.verify.compare import BF16, FP16, FP32, worst_findings
from encoderq_worker.backends.check import cosines
from tests import reference
from tests.support.celery_side import Theirs, value
from tests.support.models import write_saved_model
from tests.support.site import Site

MODELS = ["cross-encoder", "bert-classifier", "bert-tagger", "bert-masked", "every-module"]
MODELS += ["qwen3-embedding", "qwen3-reranker", "colbert"]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    first, *others = (write_saved_model(name, folder) for name in MODELS)
    with Site(folder, first) as site:
        site.start_worker("--backend", "cpu", *(f"--model={other}" for other in others))
        yield site


def through_the_client(site, model, task, fields):
    return asdict(getattr(site.client, task)(model=model, **fields))


def through_celery(site, model, task, fields):
    with Theirs(site) as theirs:
        return value(
            theirs.app.send_task(f"encoderq.{task}", kwargs=fields, queue=f"encoderq.{model}")
        )


def mismatches(site, model, ask, tolerance):
    cases, expected = reference.answers_of(model)
    ours = [
        ask(site, model, case["task"], {k: v for k, v in case.items() if k != "task"})
        | {"ids": answer["ids"]}
        for case, answer in zip(cases, expected, strict=True)
    ]
    return [x for x in worst_findings(cases, ours, expected, tolerance) if not x.passes]


@pytest.mark.parametrize("ask", [through_the_client, through_celery])
@pytest.mark.parametrize("model", MODELS)
def test_every_task_gives_the_reference_answers(zoo, model, ask):
    assert mismatches(zoo, model, ask, FP32) == []


@pytest.mark.gpu
def test_several_models_share_a_gpu_and_their_tasks_come_through_both_protocols(tmp_path):
    """Not those that choose labels, which random weights leave in near ties."""
    models = ["cross-encoder", "bert-masked", "every-module", "colbert", "qwen3-reranker"]
    first, *others = (write_saved_model(name, tmp_path) for name in models)
    with Site(tmp_path, first) as site:
        flags = ["--matmul", "cublaslt", "--max-num-tokens", 256]
        site.start_worker(*flags, *(f"--model={other}" for other in others))
        for model, ask in product(models, [through_the_client, through_celery]):
            assert mismatches(site, model, ask, BF16 if "qwen" in model else FP16) == []


def test_a_plain_reply_has_the_documented_form(zoo):
    result = zoo.ask(task="rerank", query="a", texts=["b", "c " * 200, "d"], top_k=2)["result"]
    assert result["truncated"] == [False, True, False]
    assert [sorted(each) for each in result["ranking"]] == [["index", "score"]] * 2
    assert result["ranking"][0]["score"] > result["ranking"][1]["score"]


def test_no_texts_give_empty_results(zoo):
    client = zoo.client
    assert client.rerank("a", []).ranking == []
    assert client.classify([], model="bert-classifier").labels == []
    assert client.tag([], model="bert-tagger").entities == []
    assert client.embed_sparse([], model="bert-masked").vectors == []
    assert client.embed([], model="every-module", overflow="chunk").vectors.shape == (0, 30)
    assert client.embed([], model="qwen3-embedding").vectors.shape == (0, 64)
    assert client.embed_tokens([], model="colbert").vectors.shape == (0, 20)
    assert client.rerank("a", [], model="colbert").ranking == []
    assert client.rerank("a", [], model="qwen3-reranker", overflow="chunk").ranking == []
    assert client.rerank("a", [], model="colbert", overflow="chunk").ranking == []
    assert client.embed_chunks(["", " \n"], model="every-module").vectors.shape == (0, 30)
    assert client.tokenize([]).ids == []


@pytest.mark.parametrize("ask", [through_the_client, through_celery])
@pytest.mark.parametrize("model", ["every-module", "qwen3-embedding"])
def test_a_chunks_vector_is_that_of_its_text(zoo, model, ask):
    texts, options = (
        ["A b c. " * 40, " ", "😀 d e\r\n\r\n" * 30],
        {"prompt": "a b ", "dimensions": 8},
    )
    fields = {"texts": texts, "max_tokens": 40, "overlap": 6, **options}
    result = ask(zoo, model, "embed_chunks", fields)
    chunks = [texts[span["index"]][span["start"] : span["end"]] for span in result["spans"]]
    alone = zoo.client.embed(chunks, model=model, overflow="error", **options)
    assert {span["index"] for span in result["spans"]} == {0, 2}
    assert len(chunks) > 6
    assert 30 < max(result["tokens"]) <= 40
    assert result["tokens"] == alone.tokens
    np.testing.assert_allclose(result["vectors"], alone.vectors, atol=1e-5)


@pytest.mark.parametrize("fields", [{"max_tokens": 2}, {"max_tokens": 20, "overlap": 10}])
def test_chunks_need_room_for_new_text(zoo, fields):
    with pytest.raises(RequestError, match="the prompt") as raised:
        zoo.client.embed_chunks("a", model="every-module", **fields)
    assert raised.value.code == "invalid_request"


@pytest.mark.parametrize("model", ["every-module", "qwen3-embedding"])
def test_tokenize_gives_what_embed_runs_but_cuts_nothing(zoo, model):
    texts = ["a b", "c " * 2000]
    short, long = zoo.client.tokenize(texts, model=model, prompt="d ").ids
    embedded = zoo.client.embed(texts, model=model, prompt="d ")
    assert len(short) == embedded.tokens[0]
    assert len(long) > 2000 > embedded.tokens[1]
    assert (long[0], long[-1]) == (short[0], short[-1])


@pytest.mark.parametrize("model", ["cross-encoder", "colbert", "qwen3-reranker"])
def test_a_long_text_has_the_score_of_its_best_window(zoo, model):
    def scores(texts, **options):
        result = zoo.client.rerank("a", texts, model=model, scores="raw", **options)
        assert not any(result.truncated)
        return [x.score for x in sorted(result.ranking, key=lambda x: x.index)]

    # No window reaches across so much white space.
    parts = ["b c", "d, e f?", "g h"]
    alone = scores(parts)
    texts = [parts[0], (" " * 50_000).join(parts), (" " * 50_000).join(parts[::-1]), ""]
    expected = [alone[0], max(alone), max(alone), *scores([""])]
    assert scores(texts, overflow="chunk") == pytest.approx(expected, abs=1e-4)


def test_embed_sparse_keeps_the_largest_weights(zoo):
    (every,), (best,) = (
        zoo.client.embed_sparse("a b", model="bert-masked", top_k=k).vectors for k in (None, 3)
    )
    largest = sorted(zip(every.values, every.indices, strict=True))[-3:]
    assert list(best.indices) == sorted(index for _, index in largest)


def test_maxsim_is_that_of_the_tokens_vectors(zoo):
    texts, embed = ["a, b?", "c " * 200, ""], partial(zoo.client.embed_tokens, model="colbert")
    query, documents = embed("b c", prompt_name="query"), embed(texts, dtype="float16")
    result = zoo.client.rerank("b c", texts, model="colbert", top_k=2)
    scores = [(query.vectors @ each.T).max(axis=1).sum() for each in documents.split()]
    assert (query.lengths, documents.vectors.dtype) == ([32], np.float16)
    assert result.truncated == documents.truncated == [False, True, False]
    assert [x.index for x in result.ranking] == np.argsort(scores)[:0:-1].tolist()
    assert result.ranking[0].score == pytest.approx(max(scores), abs=0.01)


@pytest.mark.parametrize("model", ["colbert", "qwen3-reranker"])
def test_a_long_text_is_named_when_it_may_not_be_cut(zoo, model):
    with pytest.raises(RequestError) as raised:
        zoo.client.rerank("a", ["b", "c " * 200], model=model, overflow="error")
    assert (raised.value.code, raised.value.index) == ("too_large", 1)


def test_classify_keeps_the_best_labels(zoo):
    every, best = (zoo.client.classify("a", model="bert-classifier", top_k=k) for k in (None, 1))
    assert len(every.labels[0]) == 3
    assert best.labels[0] == every.labels[0][:1]


@pytest.mark.parametrize(
    ("model", "task", "message"),
    [
        ("bert-classifier", "rerank", "one label, and this one has 3; it can do classify, encode"),
        ("cross-encoder", "embed", "it can do rerank, classify, encode"),
        ("every-module", "embed_sparse", "masked-language head.*it can do embed, encode"),
        ("bert-tagger", "paint", "'paint'; it can do tag, encode"),
    ],
)
def test_a_task_that_the_model_cannot_do_names_those_that_it_can(zoo, model, task, message):
    with pytest.raises(RequestError, match=message) as raised:
        zoo.client.submit(task, model=model, texts=["a"]).get(60)
    assert raised.value.code == "unsupported"


@pytest.mark.parametrize(
    ("fields", "code", "index"),
    [
        ({"task": "rerank", "texts": ["a"]}, "invalid_request", None),
        ({"task": "rerank", "query": "a", "texts": ["b", "\ud800"]}, "invalid_request", 1),
        ({"task": "rerank", "query": "a", "texts": ["b"], "top_k": 0}, "invalid_request", None),
        ({"task": "classify", "texts": ["a", ["b", "c", "d"]]}, "invalid_request", 1),
        ({"task": "classify", "texts": [["a", 1]]}, "invalid_request", 0),
        (
            {"task": "classify", "texts": ["a", ["b " * 90, "c " * 90]], "overflow": "error"},
            "too_large",
            1,
        ),
        ({"task": "classify", "texts": ["a"], "overflow": "chunk"}, "invalid_request", None),
    ],
)
def test_a_bad_item_is_named(zoo, fields, code, index):
    error = zoo.ask(**fields)["error"]
    assert (error["code"], error.get("index")) == (code, index)


def test_a_prompt_is_applied_once_as_query_and_as_document(zoo):
    def embed(text, **fields):
        return zoo.client.embed(text, model="every-module", **fields)

    query, document = embed("abc"), embed("abc", prompt_name="document")
    assert query.tokens == document.tokens == embed("ask: abc", prompt="").tokens
    np.testing.assert_array_equal(query.vectors, embed("abc", prompt="ask: ").vectors)
    assert cosines(query.vectors, document.vectors) < 0.99999


@pytest.mark.parametrize("prompt", ["", "q: "])
def test_chunk_gives_the_length_weighted_mean_of_windows(zoo, prompt):
    def embed(texts, **fields):
        return zoo.client.embed(texts, model="bert-masked", prompt=prompt, **fields)

    room = 160 - 2 - len(prompt.strip())
    windows = ["a " * room, "b " * room, "c " * 20]
    apart = embed([*windows, "d"], overflow="error")
    whole = embed(["d", "".join(windows)], overflow="chunk")
    assert (whole.tokens, whole.truncated) == (
        [apart.tokens[3], sum(apart.tokens[:3])],
        [False] * 2,
    )
    mean = np.average(apart.vectors[:3], axis=0, weights=apart.tokens[:3])
    np.testing.assert_allclose(whole.vectors, [apart.vectors[3], mean], atol=1e-5)
    unit = embed("".join(windows), overflow="chunk", normalize=True).vectors
    assert np.linalg.norm(unit) == pytest.approx(1)


def test_a_burst_of_mixed_tasks_gives_each_its_own_answer(zoo):
    asks = [
        ("embed", {"texts": ["abc"]}),
        ("embed_sparse", {"texts": ["de", "f"]}),
        ("encode", {"texts": ["ghij"]}),
        ("embed", {"texts": ["k " * 400], "overflow": "chunk"}),
    ]

    def numbers(handle):
        result = handle.get(60)
        rows = result.hidden if hasattr(result, "hidden") else result.vectors
        return np.concatenate([getattr(row, "values", row) for row in rows])

    alone = [numbers(zoo.client.submit(task, model="bert-masked", **x)) for task, x in asks]
    handles = [zoo.client.submit(task, model="bert-masked", **x) for task, x in asks * 50]
    for handle, expected in zip(handles, alone * 50, strict=True):
        np.testing.assert_allclose(numbers(handle), expected, atol=1e-4)
