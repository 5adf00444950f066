"""`encoderq run` writes, for each task on text, what the client gives."""

from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from encoderq import RequestError
from tests.support.generating import write_tiny_t5
from tests.support.models import write_saved_model
from tests.support.runs import NO_METADATA, object_store, rows_of, run, save
from tests.support.site import Site

TEXTS = ["  the cat sat on the mat and then it slept", None, "a dog"]
QUERIES = ["cat", "cat", "dog"]
MODELS = ["cross-encoder", "bert-classifier", "bert-tagger", "bert-masked", "colbert"]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("zoo")
    others = [*(write_saved_model(x, folder) for x in MODELS), write_tiny_t5(folder / "t5")]
    with Site(folder, tiny) as site:
        site.start_worker("--backend", "cpu", *(f"--model={other}" for other in others))
        yield site


def flat(value):
    """Its leaves, in order."""
    value = asdict(value) if hasattr(value, "__dataclass_fields__") else value
    value = [*value.items()] if isinstance(value, dict) else value
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return [value]
    return [leaf for each in value for leaf in flat(each)]


@pytest.mark.parametrize(
    ("task", "model", "column", "options"),
    [
        ("classify", "bert-classifier", "labels", {"top_k": 2}),
        ("tag", "bert-tagger", "entities", {}),
        ("embed_sparse", "bert-masked", "vector", {"top_k": 3}),
        ("embed_tokens", "colbert", "vectors", {"prompt_name": "query"}),
        ("rerank", "cross-encoder", "score", {"scores": "raw"}),
        ("generate", "t5", "generated", {"max_new_tokens": 4}),
    ],
)
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.slow_variants
def test_a_row_has_what_map_gives(zoo, tmp_path, task, model, column, options, kind):
    save(tmp_path / "in" / "a.parquet", id=[1, 2, 3], text=TEXTS, query=QUERIES)
    save(tmp_path / "in" / "empty.parquet", b"")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--model", model, "--keep", "id", "--format", kind, "--processes", 1]
    run(zoo, task, tmp_path / "in", "--out", tmp_path / "out", *flags, status=3)
    rows = rows_of(tmp_path / "out" / f"a.{kind}")
    assert [(x["id"], x[column] is None) for x in rows] == [(1, False), (2, True), (3, False)]
    texts = [text if task == "tag" else text.strip() for text in TEXTS[::2]]
    items = zip(QUERIES[::2], texts, strict=True) if task == "rerank" else texts
    expected = flat(zoo.client.map(task, items, model=model, **options))
    assert expected
    assert flat(row[column] for row in rows[::2]) == pytest.approx(expected, abs=1e-4)
    assert rows_of(tmp_path / "out" / f"empty.{kind}") == []


def test_a_chunk_is_a_row_that_points_into_its_text(zoo, tmp_path):
    file = save(tmp_path / "a.parquet", id=pa.array("xyz", pa.string_view()), text=TEXTS)
    flags = ["--model", "tiny", "--max-tokens", 16, "--keep", "id"]
    run(zoo, "embed_chunks", file, "--out", tmp_path / "out", *flags, status=3)
    rows = rows_of(tmp_path / "out" / "a.parquet")
    assert [(x["id"], x["row"]) for x in rows] == [("x", 0)] * 3 + [("z", 2)]
    assert [x["chunk"] for x in rows] == [TEXTS[x["row"]][x["start"] : x["end"]] for x in rows]
    expected = zoo.client.embed([row["chunk"] for row in rows]).vectors
    assert flat(row["vector"] for row in rows) == pytest.approx(flat(expected), abs=1e-4)


@pytest.mark.slow
def test_a_file_can_be_one_document(zoo, tmp_path):
    text = "# Title\r\n\r\nOne, two.\r\n"
    save(tmp_path / "in" / "a.md", text.encode("utf-16"))
    flags = ["--model", "tiny", "--max-tokens", 10, "--input-format", "document"]
    run(zoo, "embed_chunks", tmp_path / "in", "--out", tmp_path / "out", *flags)
    rows = rows_of(tmp_path / "out" / "a.parquet")
    assert [text[x["start"] : x["end"]] for x in rows] == ["# Title", "One, two."]


def test_a_bad_query_fails_only_its_own_pairs(zoo):
    pairs = [("a", "b"), ("\ud800", "b"), ("\ud800", "c"), None, ("a", "e")]
    scores = zoo.client.map("rerank", pairs, model="cross-encoder", return_errors=True)
    assert [isinstance(x, RequestError) for x in scores] == [False, True, True, True, False]


@pytest.mark.slow
def test_inputs_and_outputs_may_be_in_an_object_store(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv(*next(iter(NO_METADATA.items())))
    with object_store(tmp_path) as (store, url):
        for name in ("day=1/a b.parquet", "day=2/a.parquet"):
            file = save(tmp_path / "a.parquet", text=[name])
            with store.open_output_stream(f"lake/in/{name}") as stream:
                stream.write(file.read_bytes())
        with store.open_output_stream("lake/in/c.csv.gz") as stream:  # it packs by the name
            stream.write(b"text\nc\n")
        flags = ["--out", url("out"), "--model", "tiny", "--keep", "text"]
        said = run(zoo, "embed", url("in/*/*.parquet"), *flags)
        said += run(zoo, "embed", url("in"), *flags)
        assert "on 1 of 3 input(s)" in said
        table = pq.read_table("lake/out", filesystem=store, partitioning=None)
        assert table["text"].to_pylist() == ["c", "day=1/a b.parquet", "day=2/a.parquet"]
        with store.open_input_stream("lake/out/_encoderq.json") as stream:
            assert "not-a-secret" not in said + stream.read().decode()
