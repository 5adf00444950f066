"""Runs examples/ as examples/README.md says to, against real workers."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from encoderq_ops.processes import Child
from tests.support.models import MINILM, source
from tests.support.proxy import Proxy
from tests.support.site import ROOT, Site, environment

EXAMPLES = ROOT / "examples"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEBIANS_GO_LIBRARIES = Path("/usr/share/gocode")

on_the_cpu = pytest.mark.parametrize("minilm", ["cpu"], indirect=True)


def run(folder, *command, **variables):
    finished = subprocess.run(
        command,
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def build_node(folder):
    run(folder, "npm", "ci", "--no-audit", "--no-fund", "--prefer-offline")
    return ["node", "main.js"]


def build_go(folder):
    variables = {"GO111MODULE": "off", "GOPATH": str(DEBIANS_GO_LIBRARIES)}
    if not (DEBIANS_GO_LIBRARIES / "src/github.com/gomodule/redigo").exists():
        variables = {}
        run(folder, "go", "mod", "tidy")
    run(folder, "go", "build", "-o", "main", ".", **variables)
    return ["./main"]


@on_the_cpu
@pytest.mark.parametrize(("language", "build"), [("node", build_node), ("go", build_go)])
@pytest.mark.slow_variants
def test_a_producer_embeds_times_out_and_cancels(minilm, tmp_path, language, build):
    folder = shutil.copytree(EXAMPLES / language, tmp_path / language, symlinks=True)
    with Proxy(minilm.server.port) as proxy:
        embed, *ends = run(folder, *build(folder), ENCODERQ_REDIS=proxy.url).splitlines()
    texts = ["My internet is down", "The router has no connection"]
    first, second = minilm.client.embed(texts).vectors
    cosine = float(embed.removeprefix("embed: 384 dimensions, cosine "))
    assert cosine == pytest.approx(first @ second, abs=2e-4)
    assert ends == ["deadline: timed_out", "cancel: cancelled"]
    # Their own timers would say timed_out even if the worker were never told.
    assert b"".join(proxy.sent).count(b"allotted_ms") == 2
    minilm.wait_until_drained()


@on_the_cpu
def test_the_chord_finds_the_closest_pair(minilm, tmp_path):
    command = [sys.executable, "-m", "celery", "--workdir", EXAMPLES, "-A", "chord", "worker"]
    variables = {"ENCODERQ_REDIS": minilm.url}
    with Child([*command, "--pool", "solo"], tmp_path / "celery.log", environment(**variables)):
        printed = run(EXAMPLES, sys.executable, "chord.py", **variables)
    assert printed == "The parcel never arrived.\nMy package has not been delivered.\n"


@pytest.mark.slow
def test_documents_finds_a_passage_deep_in_a_long_one(tmp_path):
    filler = "The committee met again and approved the minutes of its last meeting.\n\n" * 60
    (tmp_path / "a.md").write_text(filler)
    (tmp_path / "b.md").write_text(f"{filler}The spare key is under the blue flowerpot.\n")
    with Site(tmp_path, source(MINILM)) as site:
        site.start_worker("--model", source(RERANKER), "--backend", "cpu")
        command = sys.executable, "documents.py", tmp_path, "Where is the spare key?"
        best, *others = run(EXAMPLES, *command, ENCODERQ_REDIS=site.url).splitlines()
    name, start = re.search(r"(\w+.md), from character (\d+)", best).groups()
    assert (name, len(others)) == ("b.md", 2)
    assert len(filler) - 700 < int(start) <= len(filler)


@pytest.mark.slow
def test_search_puts_the_answer_first(tmp_path):
    with Site(tmp_path, source(MINILM)) as site:
        site.start_worker("--model", source(RERANKER), "--backend", "cpu")
        best, *others = run(
            EXAMPLES, sys.executable, "search.py", ENCODERQ_REDIS=site.url
        ).splitlines()
    assert "Seven minutes" in best
    assert "(by vector: 1)" not in best, "the example should show what reranking is for"
    assert len(others) == 3
