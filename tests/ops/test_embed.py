import gzip
import io
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from encoderq_ops.bulk import progress
from tests.support.models import assert_vectors_of, expected_vectors, write_tiny_model
from tests.support.site import Site, encoderq, environment, eventually, frozen

COMMAND = [sys.executable, "-m", "encoderq_ops", "embed"]
ROWS = 20_000


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """A worker whose model does next to nothing."""
    folder = tmp_path_factory.mktemp("idle")
    with Site(folder, write_tiny_model(folder / "idle", layers=0)) as site:
        site.start_worker("--backend", "cpu")
        yield site


def embed(site, file, out, *arguments):
    finished = encoderq("embed", file, "--out", out, "--redis", site.url, *arguments)
    assert "Traceback" not in finished.stderr
    return finished


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def corpus(rows=ROWS):
    """One row in a thousand has no text."""
    return "id,text\n" + "".join(f"{n},{f'row {n}' if n % 1000 else ''}\n" for n in range(rows))


def checkpoint(out):
    path = out.with_name(f"{out.name}.partial") / "checkpoint.json"
    return json.loads(path.read_text()) if path.exists() else {"rows": 0}


@contextmanager
def piped(site, out, *arguments):
    """A run that cannot end before its standard input does."""
    command = [*COMMAND, "-", "--out", out, "--redis", site.url, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as run:
        try:
            yield run
        finally:
            run.kill()


def killed_partway(site, out, content, *arguments):
    before = checkpoint(out)["rows"]
    with piped(site, out, *arguments) as run:
        run.stdin.write(content)
        run.stdin.flush()
        eventually(lambda: checkpoint(out)["rows"] > before)


@pytest.mark.parametrize("suffix", ["npy", "jsonl", "parquet"])
def test_each_row_gets_a_vector_or_a_named_failure(served, tiny, tmp_path, suffix):
    (tmp_path / "in.csv").write_text("Export\nid;Text\n007;ab\nb;\n\nc;nan\n=d;" + "z " * 99 + "\n")
    out = tmp_path / f"out.{suffix}"
    finished = embed(served, tmp_path / "in.csv", out, "--id-column", "id")
    assert finished.returncode == 3
    for words in ("2 row(s) failed", "1 text(s) were cut", "blank rows", "line 2 was taken as"):
        assert words in finished.stderr

    if suffix == "npy":
        ids = json_lines(tmp_path / "out.npy.ids.jsonl")
        vectors = [None if np.isnan(row).all() else row for row in np.load(out)]
    else:
        rows = json_lines(out) if suffix == "jsonl" else pq.read_table(out).to_pylist()
        ids, vectors = [row["id"] for row in rows], [row["vector"] for row in rows]
    assert ids == ["007", "b", "c", "=d"]
    assert vectors[1:3] == [None, None]
    assert_vectors_of(tiny, ["ab", "z " * 99], vectors[::3])
    failures = json_lines(tmp_path / f"out.{suffix}.failed.jsonl")
    assert [(x["row"], x["line"], x["id"], x["code"]) for x in failures] == [
        (1, 4, "b", "no_text"),
        (2, 6, "c", "engine_error"),
    ]
    assert not (tmp_path / f"out.{suffix}.partial").exists()


def test_gzip_on_standard_input_with_the_tasks_flags(served, tiny, tmp_path):
    out = tmp_path / "out.npy"
    flags = ["--prompt", "p ", "--dtype", "float16", "--dimensions", "8", "--no-normalize"]
    command = [*COMMAND, "-", "--out", out, "--redis", served.url, *flags]
    subprocess.run(command, input=gzip.compress(b"a\nb\n"), env=environment(), check=True)
    assert np.load(out).dtype == np.float16
    np.testing.assert_allclose(
        np.load(out), expected_vectors(tiny, ["p a", "p b"])[:, :8], atol=0.02
    )
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("last", "kind", "dtype"), [(1, "int64", "float16"), ("x", "string", "ubinary")]
)
@pytest.mark.slow_variants
def test_parquet_ids_are_integers_only_if_all_are(idle, tmp_path, last, kind, dtype):
    ids = [*range(ROWS), last]
    (tmp_path / "in.jsonl").write_text(
        "".join(json.dumps({"id": x, "text": "a"}) + "\n" for x in ids)
    )
    embed(
        idle, tmp_path / "in.jsonl", tmp_path / "out.parquet", "--id-column", "id", "--dtype", dtype
    )
    table = pq.read_table(tmp_path / "out.parquet")
    assert table["id"].type == kind
    assert list(map(str, table["id"].to_pylist())) == list(map(str, ids))
    assert table["vector"][-1].as_py() == idle.client.embed("a", dtype=dtype).vectors[0].tolist()


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
@pytest.mark.slow_variants
def test_a_run_that_is_killed_twice_gives_the_files_of_a_clean_one(idle, tmp_path, suffix):
    content, flags = corpus(60_000), ["--id-column", "id"]
    (tmp_path / "in.csv").write_text(content)
    embed(idle, tmp_path / "in.csv", tmp_path / f"clean.{suffix}", *flags)

    out = tmp_path / f"killed.{suffix}"
    for chars in (300_000, 600_000):
        killed_partway(idle, out, content[:chars], *flags)
        for name in ("vectors.npy", "ids.jsonl", "failed.jsonl"):
            with (tmp_path / f"killed.{suffix}.partial" / name).open("ab") as file:
                file.write(b"half a row")
    assert not out.exists()
    finished = embed(idle, tmp_path / "in.csv", out, *flags, "--batch-size", 100)
    assert "resuming after" in finished.stderr
    for clean in tmp_path.glob("clean.*"):
        assert (
            clean.read_bytes()
            == clean.with_name(clean.name.replace("clean", "killed")).read_bytes()
        )
    assert len(json_lines(tmp_path / f"killed.{suffix}.failed.jsonl")) == 60


@pytest.mark.slow
def test_it_refuses_to_resume_other_work(idle, tmp_path):
    file, out, content = tmp_path / "in.csv", tmp_path / "out.npy", corpus(30_000)
    killed_partway(idle, out, content)
    saved, path = checkpoint(out), tmp_path / "out.npy.partial" / "checkpoint.json"

    def refusal(*arguments, content=content, **changes):
        file.write_text(content)
        path.write_text(json.dumps(saved | changes))
        finished = embed(idle, file, out, *arguments)
        assert (finished.returncode, out.exists()) == (1, False)
        assert "--restart" in finished.stderr
        return finished.stderr

    assert "--dimensions was not given, and is now 8" in refusal("--dimensions", 8)
    assert "revision was 'old'" in refusal(settings=saved["settings"] | {"revision": "old"})
    assert "are not those that were embedded" in refusal(
        content=content.replace("row 7\n", "row 8\n")
    )
    assert "the input had 5 bytes" in refusal(input_bytes=5)
    assert "shorter than it was" in refusal(sizes={"vectors.npy": 1 << 40})
    assert "needs a newer encoderq" in refusal(version=2)
    assert "damaged" in refusal(digest=None)
    embed(idle, file, out, "--restart", "--dimensions", 8)
    assert np.load(out).shape == (30_000, 8)


def test_a_checkpoint_of_version_1_is_resumed(idle, tmp_path):
    """This is a stored format: add a test for a new version, and leave this one as it is."""
    folder, revision = tmp_path / "out.npy.partial", idle.client.embed([]).revision
    folder.mkdir()
    (folder / "vectors.npy").write_bytes(bytes(128) + np.full(64, 7, "<f4").tobytes())
    (folder / "ids.jsonl").write_text('"x"\n')
    settings = {"model": "idle", "revision": revision, "id_column": "id", "keep_blank_rows": False}
    saved = {
        "version": 1,
        "job": "embed-0",
        "settings": settings | {"dtype": "float32", "overflow": "truncate"},
        "input_bytes": 16,
        "rows": 1,
        "digest": [272476052, 922365567],
        "failed": 0,
        "truncated": 0,
        "sizes": {"vectors.npy": 384, "ids.jsonl": 4, "failed.jsonl": 0},
    }
    (folder / "checkpoint.json").write_text(json.dumps(saved))
    (tmp_path / "in.csv").write_bytes(b"id,text\nx,a\ny,b\n")
    embed(idle, tmp_path / "in.csv", tmp_path / "out.npy", "--id-column", "id")
    first, second = np.load(tmp_path / "out.npy")
    assert set(first) == {7}
    assert_vectors_of(idle.model_folder, "b", [second])
    assert idle.redis.xrevrange("encoderq:cancels", count=1)[0][1][b"job"] == b"embed-0"


def test_a_file_that_had_to_be_mended_is_resumed(idle, tmp_path):
    file, out = tmp_path / "in.csv", tmp_path / "out.npy"
    file.write_text(corpus() + 'a,"open\nb,last\n')
    assert f"opens on line {ROWS + 2}" in embed(idle, file, out).stderr
    file.write_text(corpus() + 'a,"open"\nb,last\n')
    assert "resuming after" in embed(idle, file, out).stderr
    assert_vectors_of(idle.model_folder, ["row 19999", "open", "last"], np.load(out)[-3:])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_it_keeps_a_window_in_the_bulk_lane_and_cancels_it_when_stopped(served, tmp_path, how):
    (tmp_path / "in.txt").write_text("hold\n" + "a\n" * 100)
    arguments = [tmp_path / "in.txt", tmp_path / "out.npy", "--batch-size", "2", "--window", "3"]
    command = [*COMMAND, arguments[0], "--out", *arguments[1:], "--redis", served.url]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as run:
        try:
            served.wait_until_launched("hold")
            eventually(lambda: served.redis.xlen(served.stream("bulk")) == 3)
            with frozen(served.workers[0]):
                queued = served.redis.xrange(served.stream("bulk"))
                run.send_signal(how)
                assert "The same command resumes" in run.communicate()[1]
        finally:
            run.kill()
            served.release()
    assert run.returncode == 130
    cancels = [x[b"id"].decode() for _, x in served.redis.xrevrange("encoderq:cancels", count=3)]
    assert {msgpack.unpackb(x[b"request"])["id"] for _, x in queued} == set(cancels)
    eventually(lambda: not served.redis.exists("test:release"))
    served.wait_until_drained()


def test_its_job_can_be_cancelled_from_elsewhere(served, tmp_path):
    out = tmp_path / "out.npy"
    with piped(served, out) as run:
        run.stdin.write("hold\n")
        run.stdin.close()
        served.wait_until_launched("hold")
        with frozen(served.workers[0]):
            served.client.cancel_job(checkpoint(out)["job"])
        served.wait_until_heard()
        served.release()
        assert "the job was cancelled" in run.stderr.read()
        assert (run.wait(), out.exists()) == (1, False)
    eventually(lambda: not served.redis.exists("test:release"))


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.slow
def test_a_cancel_stops_it_even_if_none_of_its_requests_is_open(idle, tmp_path, is_resumed):
    out = tmp_path / "out.npy"
    if is_resumed:
        killed_partway(idle, out, corpus(30_000))
    done = checkpoint(out)["rows"]
    with piped(idle, out, "--model", "some/owner/idle@main") as run:
        run.stdin.write(corpus(done + 40_000))
        run.stdin.flush()
        eventually(lambda: checkpoint(out)["rows"] > done)
        idle.wait_until_drained()
        idle.client.cancel_job(checkpoint(out)["job"])
        idle.let_pass(300)
        assert "the job was cancelled" in run.communicate(corpus())[1]
    assert (run.returncode, out.exists()) == (1, False)


def test_a_guess_about_the_file_is_told_before_the_work_starts(idle, tmp_path):
    (tmp_path / "in.txt").write_bytes("café\n".encode("cp1252"))
    said = embed(idle, tmp_path / "in.txt", tmp_path / "out.npy").stderr
    assert said.count("Windows-1252") == 1
    assert said.index("Windows-1252") < said.index("Embedding with")


def test_two_runs_cannot_share_an_output(idle, tmp_path):
    (tmp_path / "in.csv").write_text(corpus(30_000))
    with piped(idle, tmp_path / "out.npy") as run:
        run.stdin.write(corpus(30_000))
        run.stdin.flush()
        eventually(lambda: checkpoint(tmp_path / "out.npy")["rows"])
        finished = embed(idle, tmp_path / "in.csv", tmp_path / "out.npy", "--restart")
        assert "another run is writing" in finished.stderr
        run.communicate()
    assert len(np.load(tmp_path / "out.npy")) == 30_000


def test_an_output_is_replaced_only_when_asked_and_with_its_side_files(idle, tmp_path):
    file, out = tmp_path / "in.csv", tmp_path / "out.npy"
    file.write_text(corpus(2))
    embed(idle, file, out, "--id-column", "id")
    file.write_text("text\na\n")
    assert "--overwrite" in embed(idle, file, out).stderr
    assert len(np.load(out)) == 2
    assert embed(idle, file, out, "--overwrite").returncode == 0
    assert set(tmp_path.iterdir()) == {file, out}


@pytest.mark.parametrize(
    ("out", "arguments", "message"),
    [
        ("out.csv", [], ".npy, .parquet or .jsonl"),
        ("absent/out.npy", [], "no folder"),
        ("in.jsonl", ["--overwrite"], "is the input"),
        ("out.npy", ["--model", "a/b"], "no live worker serves 'b'; choose among idle"),
        ("out.npy", ["--column", "body"], "there are 'text'"),
        ("out.npy", ["--dimensions", 999], "from 1 to 64"),
        ("out.npy", ["--encoding", "hex"], "utf-8"),
        ("out.npy", ["--id-column", ""], "name is empty"),
    ],
)
@pytest.mark.slow_variants
def test_a_mistake_is_explained_and_leaves_nothing(idle, tmp_path, out, arguments, message):
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n')
    finished = embed(idle, tmp_path / "in.jsonl", tmp_path / out, *arguments)
    assert finished.returncode in (1, 2)
    assert message in finished.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_progress_has_the_rate_and_the_time_left(monkeypatch, capsys):
    clock = iter([0, 1, 20])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    shown = progress.Progress(1000, is_quiet=False)
    shown.update(1100, 0, 0.1)
    shown.update(3000, 2, 0.25)
    assert capsys.readouterr().err == "3,000 rows   100 rows/s   25%   0:01:30 left   2 failed\n"


@pytest.mark.parametrize("change", ["cut short", "rewritten"])
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
@pytest.mark.slow_variants
def test_an_input_that_changes_during_the_run_is_an_error(idle, tmp_path, suffix, change):
    def content(word):
        texts = [f"{word} {number:x}" for number in range(0, 7919 * 150_000, 7919)]
        if suffix == "parquet":
            pq.write_table(pa.table({"text": texts}), file := io.BytesIO(), row_group_size=9000)
            return file.getvalue()
        lines = "\n".join(["text", *texts, ""]).encode()
        return gzip.compress(lines, 1) if suffix == "csv.gz" else lines

    (file := tmp_path / f"in.{suffix}").write_bytes(first := content("old"))
    new = content("new") if change == "rewritten" else first[: first.rindex(b"\n", 0, 400_000) + 1]
    out, before = tmp_path / "out.npy", idle.requests_ever()
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(embed, idle, file, out, "--window", 1, "--batch-size", 16)
        eventually(lambda: idle.requests_ever() > before + 2)
        with frozen(idle.workers[0]):
            file.write_bytes(new)
    assert (run.result().returncode, out.exists()) == (1, False)
    assert "changed during the run" in run.result().stderr


@pytest.mark.parametrize("flag", ["--id-column", "--column", "--model", "--prompt"])
@pytest.mark.slow_variants
def test_two_values_for_one_flag_are_refused(idle, tmp_path, flag):
    (tmp_path / "in.csv").write_text("a,b,text\n1,2,three\n")
    finished = embed(idle, tmp_path / "in.csv", tmp_path / "out.npy", flag, "a", flag, "b")
    assert (finished.returncode, f"{flag}': it takes one value" in finished.stderr) == (2, True)


@pytest.mark.parametrize(
    ("models", "status"), [("a/other b/idle", 2), ("owner/idle@refs/pr/130", 0)]
)
def test_a_workers_variable_names_one_model_or_is_refused(idle, tmp_path, models, status):
    (tmp_path / "in.txt").write_text("a\n")
    flags = ["--out", tmp_path / "out.npy", "--redis", idle.url]
    finished = encoderq("embed", tmp_path / "in.txt", *flags, ENCODERQ_MODEL=models)
    assert finished.returncode == status
    assert ("names 2 models" in finished.stderr) == bool(status)
