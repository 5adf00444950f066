"""`encoderq run` with `embed`: its inputs, its outputs, and how it resumes."""

import fcntl
import gzip
import json
import os
import signal
import subprocess
from contextlib import contextmanager
from decimal import Decimal

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.models import assert_vectors_of, write_tiny_model
from tests.support.runs import COMMAND, names_in, rows_of, run, save
from tests.support.site import environment, eventually, survivors


def test_each_input_gets_an_output_or_is_named(served, tiny, tmp_path):
    data, out = tmp_path / "data", tmp_path / "data" / "out"
    save(data / "a.csv", "id;text\n007;a\n8;\n9;nan\n")
    save(data / "deep" / "b.2.jsonl.gz", gzip.compress(b'{"id": 1, "text": " b "}\n'))
    save(data / "c [1].parquet", id=[2], text=["c"])
    save(data / "empty.csv", "")
    save(data / "header.csv", "id,text\n")
    save(data / "none.parquet", id=pa.array([], "int8"), text=pa.array([], "string"))
    save(data / "cut.parquet", (data / "c [1].parquet").read_bytes()[:-9])
    for name in ("_SUCCESS", ".a.csv.crc", "README.md"):
        save(data / name, "no data")
    said = run(served, "embed", data, "--out", out, "--keep", "id", status=1)
    for words in ("cut.parquet: it is not whole Parquet", "1 .md", "2 row(s) failed"):
        assert words in said
    names = ["a", "c [1]", "deep/b.2", "empty", "header", "none"]
    assert names_in(out) == [f"{name}.parquet" for name in names]
    rows = [row for name in names_in(out) for row in rows_of(out / name)]
    assert [row["id"] for row in rows] == ["007", "8", "9", 2, 1]
    assert [row["vector"] for row in rows[1:3]] == [None, None]
    assert_vectors_of(tiny, "acb", [rows[n]["vector"] for n in (0, 3, 4)])
    assert pq.read_schema(out / "none.parquet").types == [pa.int8(), pa.list_(pa.float32())]
    assert pq.read_schema(out / "header.parquet").field("id").type == pa.string()
    failures = rows_of(out / "_failed" / "a.parquet.jsonl")
    assert [(x["row"], x["line"], x["code"]) for x in failures] == [
        (1, 3, "no_text"),
        (2, 4, "engine_error"),
    ]

    save(data / "cut.parquet", id=[3], text=["mended"])
    save(data / "c [1].parquet", id=[2], text=["changed"])
    before = (out / "a.parquet").stat().st_mtime_ns
    said = run(served, "embed", data, "--out", out, "--keep", "id", status=3)
    assert "on 2 of 7 input(s), 1 of which have changed" in said
    assert (out / "a.parquet").stat().st_mtime_ns == before
    assert_vectors_of(tiny, ["changed"], [rows_of(out / "c [1].parquet")[0]["vector"]])


def test_kept_columns_keep_their_types_and_the_text_may_be_nested(served, tiny, tmp_path):
    kept = {
        "at": pa.array([1, None], pa.timestamp("ns", "UTC")),
        "price": pa.array([Decimal("1.10"), None]),
        "tags": pa.array([[b"\xff"], []]),
        "kind": pa.array(["x", "x"]).dictionary_encode(),
        "big": pa.array([2**64 - 1, 0], "uint64"),
    }
    file = save(tmp_path / "a.parquet", doc=[{"Body": "a", "n": 1}, None], **kept)
    flags = ["--column", "doc.body", "--keep", *kept, "doc.n", "--dimensions", 8]
    run(served, "embed", file, "--out", tmp_path / "out", *flags, status=3)
    table = pq.read_table(tmp_path / "out" / "a.parquet")
    assert table.select(list(kept)) == pq.read_table(file).select(list(kept))
    assert table["doc.n"].to_pylist() == [1, None]
    result = served.client.embed("a", dimensions=8)
    np.testing.assert_allclose(table["vector"][0].as_py(), result.vectors[0], atol=1e-5)
    assert json.loads(table.schema.metadata[b"encoderq"]) == {
        "task": "embed",
        "model": "tiny",
        "revision": result.revision,
        "precision": "fp32",
        "options": {"dimensions": 8},
    }

    run(served, "embed", file, "--out", tmp_path / "json", "--format=jsonl", *flags, status=3)
    first = rows_of(tmp_path / "json" / "a.jsonl")[0]
    assert first.pop("at").startswith("1970-01-01 00:00:00.000000001")
    assert [*first.values()][:4] == ["1.10", ["ff"], "x", 2**64 - 1]


@pytest.mark.slow
def test_a_json_field_may_show_its_type_late(served, tmp_path):
    early = {"m": {"t": ""}, "n": 1, "tag": None, "id": 1, "huge": 2**70}
    late = {"m": {"t": "a"}, "n": 0.5, "tag": ["x"], "id": "b", "huge": 1}
    file = save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, [early] * 2048 + [late])))
    flags = ["--column", "m.t", "--keep", "n", "tag", "id", "huge"]
    run(served, "embed", file, "--out", tmp_path / "out", *flags, status=3)
    first, *_, last = ([*row.values()] for row in rows_of(tmp_path / "out" / "a.parquet"))
    assert (first, last[:4]) == ([1.0, None, "1", str(2**70), None], [0.5, ["x"], "b", "1"])


@pytest.mark.slow
def test_a_pattern_names_outputs_from_its_fixed_part(served, tiny, tmp_path):
    for name in ("x/1/part", "x/2/part", "x/2/other"):
        save(tmp_path / name, f"{name[2]}\n\n")
    out = tmp_path / "out"
    flags = ["--format", "npy", "--keep-blank-rows"]
    run(served, "embed", tmp_path / "x/*/p*", "--out", out, *flags, status=3)
    assert names_in(out) == ["1/part.npy", "2/part.npy"]
    vector, blank = np.load(out / "2/part.npy")
    assert_vectors_of(tiny, "2", [vector])
    assert np.isnan(blank).all()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("in --out out", 1, "would both be written to"),
        ("in/a.csv --out in --format jsonl", 1, "was not made by this command"),
        ("in/a.jsonl --out in --format jsonl", 1, "is an input"),
        ("in/a.jsonl --out in/../in --format jsonl --overwrite", 1, "is an input"),
        ("in/a.csv --out=", 2, "--out is empty"),
        ("in/a.csv in/b.csv --out out", 1, "there is no file or folder"),
        ("in/*.tsv --out out", 1, "nothing matches"),
        ("in/a.csv --out out --keep vector", 1, "writes a column 'vector'"),
        ("in/a.csv --out out --dimensions 9999", 1, "dimensions"),
        ("in/a.csv --out in/a.jsonl", 1, "cannot write"),
        ("in/a.csv --out out --top-k 1", 2, "--top-k does not apply to embed"),
        ("in/a.csv --out out --format srt", 2, "one of parquet, jsonl, npy"),
        ("in/a.csv --out out --format npy --keep id", 2, "--keep needs"),
    ],
)
@pytest.mark.slow_variants
def test_a_mistake_is_refused_before_any_work(
    served, tmp_path, monkeypatch, arguments, status, words
):
    save(tmp_path / "in" / "a.csv", "text\na\n")
    save(tmp_path / "in" / "a.jsonl", '"a"\n')
    monkeypatch.chdir(tmp_path)
    assert words in run(served, "embed", *arguments.split(), status=status)
    assert names_in(tmp_path) == ["in/a.csv", "in/a.jsonl"]
    assert (tmp_path / "in" / "a.jsonl").read_text() == '"a"\n'


@pytest.mark.slow
def test_a_folder_never_mixes_revisions_settings_or_sources(site, tmp_path):
    first, second, other = (save(tmp_path / x, "a\n") for x in ("a.txt", "b.txt", "other/a.txt"))
    os.utime(other, ns=(0, first.stat().st_mtime_ns))
    out, worker = tmp_path / "out", site.start_worker()
    run(site, "embed", first, "--out", out)
    assert "--prompt was not given" in run(
        site, "embed", second, "--out", out, "--prompt=p", status=1
    )
    assert f"was made from {first}" in run(site, "embed", other, "--out", out, status=1)
    run(site, "embed", other, "--out", out, "--overwrite")
    worker.stop()
    site.start_worker(model=write_tiny_model(tmp_path / "new" / "tiny", seed=1))
    assert "the model's revision was" in run(site, "embed", second, "--out", out, status=1)
    run(site, "embed", second, "--out", out, "--restart")
    assert names_in(out) == ["b.parquet"]


@pytest.mark.slow
def test_outputs_may_lie_beside_their_inputs_which_are_read_again_by_new_flags(served, tmp_path):
    file, flags = save(tmp_path / "a.txt", "a\nb\n"), ["--out", tmp_path]
    run(served, "embed", tmp_path, *flags)
    assert "on 0 of 1 input(s)" in run(served, "embed", tmp_path, *flags)
    run(served, "embed", file, *flags, "--input-format", "document")
    assert len(rows_of(tmp_path / "a.parquet")) == 1
    assert "also holds 1 output" in run(served, "embed", file.rename(tmp_path / "b.txt"), *flags)
    said = run(
        served, "embed", tmp_path / "a.parquet", *flags, "--format=npy", "--restart", status=1
    )
    assert "would delete the input" in said


@pytest.mark.slow
def test_a_write_that_fails_publishes_nothing(served, tmp_path):
    file, out = save(tmp_path / "a.txt", "a\n" * 500), tmp_path / "out"
    command = [*COMMAND, "embed", file, "--out", out, "--format=npy", "--redis", served.url]
    limited = ["sh", "-c", 'ulimit -f 50; exec "$@"', "sh", *command]
    finished = subprocess.run(
        limited, env=environment(), capture_output=True, text=True, check=False
    )
    assert (finished.returncode, names_in(out)) == (1, [])
    assert "cannot write" in finished.stderr


@contextmanager
def held(site, folder):
    """A run that has finished one input, and waits for the worker in another."""
    save(folder / "in" / "a.txt", "a\n")
    run(site, "embed", folder / "in", "--out", folder / "out")
    save(folder / "in" / "b.txt", "b\nhold\n")
    command = [*COMMAND, "embed", folder / "in", "--out", folder / "out", "--redis", site.url]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as running:
        try:
            site.wait_until_launched("hold")
            yield running
        finally:
            running.kill()
            site.release()


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
@pytest.mark.slow_variants
def test_a_run_that_is_stopped_leaves_nothing_behind(served, tiny, tmp_path, how, status):
    out = tmp_path / "out"
    with held(served, tmp_path) as running:
        processes = psutil.Process(running.pid).children()
        running.send_signal(how)
        assert running.wait() == status
        assert processes
        assert not survivors(processes)
        assert names_in(out) == ["a.parquet"]
    job = json.loads((out / "_encoderq.json").read_text())["job"]
    save(tmp_path / "in" / "b.txt", "b\n")
    run(served, "embed", tmp_path / "in", "--out", out)
    assert {b"job": job.encode()} in [x for _, x in served.redis.xrange("encoderq:cancels")]
    assert sorted(x.name for x in out.iterdir()) == ["_encoderq.json", "a.parquet", "b.parquet"]


@pytest.mark.slow
def test_a_cancel_of_its_job_ends_a_run(served, tmp_path):
    with held(served, tmp_path) as running:
        served.client.cancel_job(running.stderr.readline().split("as job ")[1].split(",")[0])
        assert eventually(running.poll) == 1
        assert "the job was cancelled" in running.stderr.read()


@pytest.mark.slow
def test_a_second_run_is_kept_out(served, tmp_path):
    (out := tmp_path / "out").mkdir()
    fcntl.flock(folder := os.open(out, os.O_RDONLY), fcntl.LOCK_EX)
    said = run(served, "embed", save(tmp_path / "a.txt", "a"), "--out", out, status=1)
    os.close(folder)
    assert "another run is writing" in said


@pytest.mark.slow
def test_the_death_of_one_of_its_processes_is_an_error(served, tmp_path):
    with held(served, tmp_path) as running:
        for process in psutil.Process(running.pid).children():
            process.kill()
        assert running.wait() == 1
        assert "has died" in running.stderr.read()
