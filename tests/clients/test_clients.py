import json
import shutil
import subprocess
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings

from tests.support.models import WORKER_PYTHON
from tests.support.site import ROOT

MODEL, RERANKER = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
TEXTS = ["a train", "a cat", "Käse 🧀"]


def assert_native(real, texts, vectors, **options):
    np.testing.assert_allclose(vectors, real.client.embed(texts, **options).vectors, atol=1e-6)


@pytest.fixture
def client(from_the_manual):
    return from_the_manual("openai")["client"]


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "river.wav"
    code = "from tests.support.speech import *; print(RIVER, end=''); "
    code += f"Path({str(path)!r}).write_bytes(file_of(spoken(RIVER)))"
    return path, subprocess.check_output([WORKER_PYTHON, "-c", code], cwd=ROOT, text=True)


@pytest.mark.parametrize(
    "package", ["openai", "huggingface_hub", "langchain_openai", "llama_index", "haystack"]
)
def test_the_manuals_example_gives_the_native_vector(real, from_the_manual, package):
    assert_native(real, "a cat", [from_the_manual(package)["vector"]])


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_openai_embeds(real, client, encoding):
    answer = client.embeddings.create(model=MODEL, input=TEXTS, dimensions=64, **encoding)
    assert_native(real, TEXTS, [each.embedding for each in answer.data], dimensions=64)
    assert answer.usage.prompt_tokens == sum(real.client.embed(TEXTS).tokens)


def test_openai_transcribes(client, speech):
    path, said = speech
    create = client.audio.transcriptions.create
    assert create(model="whisper-tiny", file=path).text == said
    assert create(model="whisper-tiny", file=path, language="en", response_format="text") == (
        f"{said}\n"
    )


def test_openai_gets_segments_subtitles_and_translations(client, speech):
    path, said = speech
    fields = {"model": "whisper-tiny", "file": path}
    create = client.audio.transcriptions.create
    verbose = create(**fields, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.text, verbose.language) == (said, "en")
    assert [(x.id, x.start, x.text) for x in verbose.segments] == [(0, 0, said)]
    assert create(**fields, response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert create(**fields, response_format="vtt").endswith(f"\n{said}\n\n")
    assert client.audio.translations.create(**fields).text == said
    with pytest.raises(openai.BadRequestError, match="words have no times"):
        create(**fields, timestamp_granularities=["word", "segment"])


def test_openai_lists_models_and_reads_errors(client):
    assert [model.id for model in client.models.list()] == [MODEL, RERANKER, "whisper-tiny"]
    with pytest.raises(openai.NotFoundError, match=MODEL) as raised:
        client.embeddings.create(model="text-embedding-3-small", input="a")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.retrieve(MODEL)


def test_openai_for_node(real, speech, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("node"), tmp_path / "node")
    subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=folder, check=True)
    command = ["node", "main.js", f"{real.gateway.url}/v1", speech[0], *TEXTS]
    answers = json.loads(subprocess.check_output(command, cwd=folder))
    assert_native(real, TEXTS, answers["vectors"])
    assert (answers["text"], answers["refusal"]) == (speech[1], [404, "model_not_found"])


def test_cohere(real, from_the_manual):
    example = from_the_manual("cohere")
    client, (cat, train) = example["client"], example["best"].results
    assert (cat.index, train.index) == (1, 0)
    assert 1 > cat.relevance_score > train.relevance_score > 0
    options = {"texts": TEXTS, "input_type": "search_document"}
    ours = client.embed(model=MODEL, embedding_types=["float", "ubinary"], **options).embeddings
    assert_native(real, TEXTS, ours.float_)
    assert_native(real, TEXTS, ours.ubinary, dtype="ubinary")
    with pytest.raises(cohere.NotFoundError, match=MODEL):
        client.embed(model="embed-v4.0", **options)

    older = cohere.Client("KEY", base_url=real.gateway.url)
    answer = older.rerank(model=RERANKER, query="pet", documents=TEXTS, top_n=1)
    assert [each.document.text for each in answer.results] == ["a cat"]


def test_inference_client(real):
    client = InferenceClient(real.gateway.url, api_key="KEY")
    assert_native(real, TEXTS, client.feature_extraction(TEXTS, truncate=True))
    ((expected,),) = real.client.classify("a cat", model=RERANKER, scores="unit").labels
    for model in (None, f"{real.gateway.url}/predict"):
        (ours,) = client.text_classification("a cat", model=model)
        assert (ours.label, ours.score) == (expected.label, pytest.approx(expected.score))


def test_langchain_is_told_how_to_send_text(real, monkeypatch):
    class Encoding:
        """In place of tiktoken's, which it would download."""

        def encode_ordinary(self, text):
            return list(text.encode())

    monkeypatch.setattr("tiktoken.encoding_for_model", lambda _: Encoding())
    embeddings = OpenAIEmbeddings(model=MODEL, base_url=f"{real.gateway.url}/v1", api_key="KEY")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.embed_documents(TEXTS)
    embeddings.check_embedding_ctx_length = False
    assert_native(real, TEXTS, embeddings.embed_documents(TEXTS))
