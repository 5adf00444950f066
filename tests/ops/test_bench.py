import json
import sys

import pytest

from tests.support.site import encoderq


@pytest.fixture
def bench(served, tmp_path):
    (tmp_path / "texts.txt").write_text("ab\ncd\n")
    (tmp_path / "queries.txt").write_text("a\n")
    common = ["--redis", served.url, "--seconds", 0.2, "--producers", 1, "--texts-per-request", 4]
    return lambda *more: encoderq("bench", tmp_path / "texts.txt", *common, *more)


@pytest.mark.slow
def test_every_measurement_counts_what_it_sent(bench, tmp_path, tiny):
    peer = f"other={sys.executable} -c 'print(chr(123), chr(125))'"
    flags = ["--queries", tmp_path / "queries.txt", "--engine", tiny, "--peer", peer, "--json"]
    finished = bench(*flags, "--plot", tmp_path / "plot.png")
    rows = {row["name"]: row for row in json.loads(finished.stdout)["rows"]}

    ours = {"throughput": 16, "singles": 3, "idle": 3, "arrivals": 3, "live": 3, "bulk": 16}
    assert list(rows) == [*ours, "other", "engine alone"]
    for name, tokens in ours.items():
        assert rows[name]["tokens_per_s"] == pytest.approx(tokens * rows[name]["requests_per_s"])
        assert 0 < rows[name]["p50_ms"] <= rows[name]["p99_ms"]
    assert rows["idle"]["tokens_a_batch"] == 3
    assert rows["idle"]["stage_ms"]["compute"] > 0
    assert rows["engine alone"]["tokens_per_s"] > 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_table_by_default(bench):
    lines = bench("--measure", "idle").stdout.splitlines()
    assert lines[0].startswith("tiny on ")
    assert [line.split()[0] for line in lines[2:] if line] == ["REQUESTS/S", "idle", "MEAN", "idle"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--peer", "no command"], "NAME=COMMAND"),
        (["--plot", "plot.bmp"], ".png"),
    ],
)
def test_a_bad_flag_is_named(bench, flags, words):
    finished = bench("--measure", "idle", *flags)
    assert finished.returncode
    assert words in finished.stderr


@pytest.mark.slow
def test_a_peer_that_fails_costs_no_other_figure(bench):
    finished = bench("--measure", "idle", "--peer", "quiet=true", "--json")
    assert (finished.returncode, "not a JSON object" in finished.stderr) == (1, True)
    assert [row["name"] for row in json.loads(finished.stdout)["rows"]] == ["idle"]
