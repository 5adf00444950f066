"""Each dialect's routes give what the native client gives, in their own shapes."""

import base64
from dataclasses import asdict

import numpy as np
import pytest

from tests.support.gateway import start_gateway
from tests.support.models import write_saved_model
from tests.support.site import Site

EMBEDDER, RERANKER, CLASSIFIER = "every-module", "cross-encoder", "bert-classifier"
TEXTS = ["a b", "c, d e?", ""]
LONG = "c " * 200


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    names = [EMBEDDER, RERANKER, CLASSIFIER, "splade", "bert-tagger", "colbert"]
    first, *others = (write_saved_model(name, folder) for name in names)
    with Site(folder, first) as site:
        site.start_worker("--backend", "cpu", *(f"--model={other}" for other in others))
        yield site


@pytest.fixture(scope="module")
def http(zoo):
    defaults = (f"--default-model={name}" for name in (EMBEDDER, CLASSIFIER, RERANKER))
    return start_gateway(zoo, *defaults)


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def decoded(rows):
    return [np.frombuffer(base64.b64decode(row), "<f4") for row in rows]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("encoding", ["float", "base64", None])
def test_openai_embeddings(zoo, http, encoding):
    body = {"model": EMBEDDER, "input": TEXTS, "encoding_format": encoding, "dimensions": 8}
    answer, expected = http.post("/v1/embeddings", body).ok, zoo.client.embed(TEXTS, dimensions=8)
    rows = [each["embedding"] for each in answer["data"]]
    assert_close(decoded(rows) if encoding == "base64" else rows, expected.vectors)
    assert [each["index"] for each in answer["data"]] == [0, 1, 2]
    assert answer["usage"] == dict.fromkeys(["prompt_tokens", "total_tokens"], sum(expected.tokens))


@pytest.mark.parametrize(("given", "index"), [([1, 2], 0), ([[1, 2]], 0), (["a", [1]], 1)])
def test_token_ids_are_refused_with_the_way_out(http, given, index):
    answer = http.post("/v1/embeddings", {"input": given})
    assert answer.error == (400, "invalid_request", index)
    assert "check_embedding_ctx_length=False" in answer.json["error"]["message"]


def test_models_are_listed_and_found_by_their_full_ids(http):
    listed = {each["id"]: each for each in http.get("/v1/models").ok["data"]}
    assert len(listed) == 6
    assert "rerank" in listed[RERANKER]["encoderq"]["tasks"]
    assert http.get(f"/v1/models/owner/{RERANKER}").ok == listed[RERANKER]


def test_an_unknown_model_is_404_with_the_served_names(http):
    answer = http.post("/v1/embeddings", {"model": "text-embedding-3-small", "input": "a"})
    assert answer.error == (404, "model_not_found", None)
    assert f"{CLASSIFIER}, bert-tagger, colbert" in answer.json["error"]["message"]


def test_with_several_able_models_and_no_default_none_is_guessed(zoo):
    http = start_gateway(zoo)
    answer = http.post("/rerank", {"query": "a", "texts": ["b"]})
    assert answer.status == 400
    assert "--default-model" in answer.json["error"]
    assert http.post("/embed_sparse", {"inputs": "a"}).ok


@pytest.mark.parametrize(
    ("kind", "prompt"), [("search_query", "query"), ("search_document", "document")]
)
def test_input_type_picks_the_prompt(zoo, http, kind, prompt):
    expected = zoo.client.embed(TEXTS, prompt_name=prompt).vectors
    answer = http.post("/v2/embed", {"texts": TEXTS, "input_type": kind}).ok
    assert_close(answer["embeddings"]["float"], expected)
    answer = http.post("/v1/embeddings", {"input": TEXTS, "input_type": kind}).ok
    assert_close([each["embedding"] for each in answer["data"]], expected)


def test_coheres_embedding_types(zoo, http):
    kinds = ["float", "base64", "int8", "uint8", "binary", "ubinary"]
    ours = http.post("/v2/embed", {"texts": TEXTS, "embedding_types": kinds}).ok["embeddings"]
    int8, bits = (zoo.client.embed(TEXTS, dtype=x).vectors.astype(int) for x in ("int8", "ubinary"))
    assert_close(decoded(ours["base64"]), ours["float"])
    assert [ours[kind] for kind in kinds[2:]] == [
        each.tolist() for each in (int8, int8 + 128, bits - 128, bits)
    ]


@pytest.mark.parametrize(
    ("path", "has_texts"), [("/v2/rerank", False), ("/v1/rerank", True), ("/rerank", True)]
)
def test_rerank_of_documents(zoo, http, path, has_texts):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    body = {"model": RERANKER, "query": "a", "documents": documents, "top_n": 2}
    answer = http.post(path, body).ok
    raw = zoo.client.rerank("a", TEXTS, model=RERANKER, scores="raw", top_k=2)
    for ours, expected in zip(answer["results"], raw.ranking, strict=True):
        assert ours["index"] == expected.index
        assert_close(ours["relevance_score"], sigmoid(expected.score))
        assert ours.get("document") == ({"text": TEXTS[expected.index]} if has_texts else None)
    assert answer["usage"]["total_tokens"] == sum(raw.tokens) > 0


def test_max_tokens_per_doc_does_not_count_the_query(http):
    body = {"query": "a b c d e", "documents": ["a", "a b c"]}
    assert http.post("/v2/rerank", body | {"max_tokens_per_doc": 3}).ok
    answer = http.post("/v2/rerank", body | {"max_tokens_per_doc": 2})
    assert answer.error == (400, "unsupported", 1)


def test_maxsim_is_a_relevance_from_0_to_1_too(zoo, http):
    body = {"model": "colbert", "query": "a", "documents": TEXTS}
    results = http.post("/v2/rerank", body).ok["results"]
    ranking = zoo.client.rerank("a", TEXTS, model="colbert").ranking
    assert ranking[0].score > 1
    assert [x["index"] for x in results] == [x.index for x in ranking]
    assert all(0 < x["relevance_score"] <= 1 for x in results)


@pytest.mark.parametrize("path", ["/rerank", "/"])
@pytest.mark.parametrize("is_raw", [False, True])
def test_teis_rerank(zoo, http, path, is_raw):
    body = {"query": "a", "texts": TEXTS, "raw_scores": is_raw, "return_text": True}
    ours = http.post(path, body).ok
    raw = zoo.client.rerank("a", TEXTS, model=RERANKER, scores="raw").ranking
    assert [x["text"] for x in ours] == [TEXTS[x.index] for x in raw]
    assert_close([x["score"] for x in ours], [x.score if is_raw else sigmoid(x.score) for x in raw])


@pytest.mark.parametrize("path", ["/embed", "/"])
def test_teis_embed_normalises_unless_told_not_to(zoo, http, path):
    for asked, normalize in [(None, True), (False, False)]:
        ours = http.post(path, {"inputs": TEXTS, "normalize": asked, "prompt_name": "query"}).ok
        expected = zoo.client.embed(TEXTS, normalize=normalize, prompt_name="query")
        assert_close(ours, expected.vectors)


def test_teis_embed_sparse(zoo, http):
    (ours,) = http.post("/embed_sparse", {"inputs": "a b"}).ok
    (expected,) = zoo.client.embed_sparse("a b", model="splade").vectors
    assert [x["index"] for x in ours] == list(expected.indices) != []
    assert_close([x["value"] for x in ours], expected.values)


def test_teis_predict_tells_a_pair_from_a_batch(zoo, http):
    expected = zoo.client.classify(["a", ["a", "b"]], model=CLASSIFIER).labels
    apart = [http.post("/predict", {"inputs": given}).ok for given in ("a", ["a", "b"])]
    for answers in (apart, http.post("/predict", {"inputs": [["a"], ["a", "b"]]}).ok):
        for ours, labels in zip(answers, expected, strict=True):
            assert [x["label"] for x in ours] == [x.label for x in labels]
            assert_close([x["score"] for x in ours], [x.score for x in labels])
    logits = np.exp([x["score"] for x in http.post("/", {"inputs": "a", "raw_scores": True}).ok])
    assert_close(logits / logits.sum(), [x.score for x in expected[0]])
    assert http.post("/predict", {"inputs": ["a", "b", "c"]}).status == 400


def test_teis_info_and_health(zoo, http):
    info = http.get("/info").ok
    assert (info["model_id"], info["model_sha"]) == (EMBEDDER, zoo.client.embed("a").revision)
    assert list(info["model_type"]) == ["embedding"]
    assert http.get("/health").status == 200


@pytest.mark.parametrize(
    ("path", "body", "strict"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, {"truncation_side": "left"}),
        ("/v2/embed", {"texts": ["a", LONG]}, {"truncate": "NONE"}),
        ("/v1/rerank", {"query": "a", "documents": ["a", LONG]}, {"truncation": False}),
        ("/v1/rerank", {"query": "a", "documents": ["a", LONG]}, {"truncation_side": "left"}),
        ("/rerank", {"query": "a", "documents": ["a", LONG]}, {"truncate": False}),
        ("/embed", {"inputs": ["a", LONG]}, {"truncate": False}),
        ("/tasks/embed", {"texts": ["a", LONG]}, {"overflow": "error"}),
    ],
)
def test_a_long_text_is_cut_and_counted_or_refused_by_its_index(http, path, body, strict):
    assert http.post(path, body).headers["x-encoderq-truncated"] == "1"
    assert http.post(path, body | strict).error == (400, "too_large", 1)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": "a b c d", "truncate_prompt_tokens": 3}),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}),
        ("/v1/embeddings", {"input": "a", "output_dtype": "int8"}),
        ("/v1/rerank", {"query": "a b", "documents": ["a"], "max_tokens_per_query": 1}),
        ("/tasks/tag/submit", {"texts": "a", "model": EMBEDDER}),
        ("/v2/embed", {"texts": ["a b c d"], "max_tokens": 3}),
        ("/v2/embed", {"texts": ["a"], "images": ["data:image/png;base64,"]}),
        ("/v2/rerank", {"query": "a", "documents": ["a b c d"], "max_tokens_per_doc": 3}),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}),
    ],
)
def test_an_option_that_cannot_be_honoured_is_not_ignored(http, path, body):
    assert http.post(path, body).status == 400


@pytest.mark.parametrize("bad", [None, "\ud800"])
@pytest.mark.parametrize(
    ("path", "field", "more"),
    [
        ("/v1/embeddings", "input", {}),
        ("/v2/embed", "texts", {}),
        ("/v2/rerank", "documents", {"query": "a"}),
        ("/embed", "inputs", {}),
        ("/rerank", "texts", {"query": "a"}),
        ("/tasks/embed", "texts", {}),
    ],
)
def test_a_bad_item_is_400_with_its_index(http, path, field, more, bad):
    assert http.post(path, {field: ["a", "b", bad], **more}).error == (400, "invalid_request", 2)


@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("embed", EMBEDDER),
        ("encode", EMBEDDER),
        ("embed_sparse", "splade"),
        ("embed_tokens", "colbert"),
        ("classify", CLASSIFIER),
        ("tag", "bert-tagger"),
    ],
)
def test_our_own_routes_give_the_native_result(zoo, http, task, model):
    ours = http.post(f"/tasks/{task}", {"model": model, "texts": TEXTS}).ok
    expected = asdict(getattr(zoo.client, task)(TEXTS, model=model))
    assert ours["revision"] == expected["revision"]
    for name, value in ours["result"].items():
        if isinstance(expected[name], np.ndarray):
            assert_close(value, expected[name])
        else:
            np.testing.assert_equal(value, expected[name])


def test_every_route_is_in_openapi_and_on_its_page(http):
    described, page = http.get("/openapi.json").ok, http.get("/docs").body.decode()
    assert {"/v1/embeddings", "/tasks/transcribe/submit", "/health"} < set(described["paths"])
    assert all(f" {path}</code>" in page for path in described["paths"])
    assert http.get("/v1/embeddings").error == (405, "no_route", None)
