import pytest
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests import integration_tests, unit_tests

from encoderq.langchain import EncoderqEmbeddings, EncoderqRerank
from tests.support.models import assert_vectors_of, write_saved_model


class OnAWorker:
    embeddings_class = EncoderqEmbeddings
    embedding_model_params = {}  # noqa: RUF012

    @pytest.fixture(autouse=True)
    def _worker(self, served, monkeypatch):
        monkeypatch.setenv("ENCODERQ_REDIS", served.url)


class TestStandardUnit(OnAWorker, unit_tests.EmbeddingsUnitTests):
    pass


class TestStandardIntegration(OnAWorker, integration_tests.EmbeddingsIntegrationTests):
    pass


async def test_queries_and_documents_have_their_own_prompts(served, tiny):
    embeddings = EncoderqEmbeddings(
        served.url, query_options={"prompt": "q "}, document_options={"prompt": "d "}
    )
    queries = [embeddings.embed_query("a"), await embeddings.aembed_query("b")]
    documents = embeddings.embed_documents(["a"]) + await embeddings.aembed_documents(["b"])
    assert_vectors_of(tiny, ["q a", "q b", "d a", "d b"], queries + documents)


def test_it_serves_a_vector_store(minilm):
    texts = ["Restart the router.", "Knead the dough."]
    store = InMemoryVectorStore.from_texts(texts, EncoderqEmbeddings(minilm.url))
    assert store.similarity_search("How do I bake bread?", k=1)[0].page_content == texts[1]


async def test_options_of_batches_and_of_the_client_are_taken(served, tiny):
    embeddings = EncoderqEmbeddings(served.url, batch_size=2, window=1, reconnect_s=60)
    before = served.requests_ever()
    vectors = [embeddings.embed_query("a"), await embeddings.aembed_query("b")]
    assert_vectors_of(tiny, "abcde", vectors + embeddings.embed_documents(["c", "d", "e"]))
    assert served.requests_ever() == before + 4


async def test_the_reranker_gives_the_best_documents_and_changes_none(site, tmp_path):
    site.start_worker(model=write_saved_model("cross-encoder", tmp_path))
    texts, model = ["a", "b c", "d e f"], "cross-encoder"
    documents = [Document(text, id=text, metadata={"page": 1}) for text in texts]
    reranker = EncoderqRerank(site.url, model=model, top_n=2, reconnect_s=60)
    expected = site.client.rerank("a", texts, model=model, scores="unit").ranking[:2]
    for ours in (
        reranker.compress_documents(documents, "a"),
        await reranker.acompress_documents(documents, "a"),
    ):
        assert [(x.id, x.metadata) for x in ours] == [
            (texts[x.index], {"page": 1, "relevance_score": x.score}) for x in expected
        ]
    assert [x.metadata for x in documents] == [{"page": 1}] * 3
    assert reranker.compress_documents([], "a") == []
