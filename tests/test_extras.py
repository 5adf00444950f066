"""Installs each extra alone, in a new environment with no lock file, and runs its main command."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from encoderq_ops.processes import Child, LocalWorker, free_port
from tests.reference.generation import WHISPER
from tests.support.gateway import LocalGateway, form
from tests.support.models import source
from tests.support.site import PATIENCE_S, ROOT, eventually, http_get
from tests.support.speech import RIVER, file_of, spoken

pytestmark = [pytest.mark.extras, pytest.mark.timeout(1800)]
PIP = (sys.executable, "-m", "pip", "--quiet")


class Environment:
    def __init__(self, folder, site):
        self.folder, self.site = folder, site
        self.bin = folder / "environment" / "bin"
        self.variables = {**os.environ, "PYTHONPATH": "", "ENCODERQ_REDIS": site.url}
        (folder / "texts.txt").write_text("a cat\na dog\n")

    def run(self, program, *arguments):
        command = [self.bin / program, *arguments]
        subprocess.run(command, cwd=self.folder, env=self.variables, check=True)


def bare(new):
    new.run("celery", "-A", "encoderq.celery", "revoke", "unwanted")
    assert new.site.ask(id="unwanted", texts="a")["status"] == "cancelled"
    new.run("encoderq", "status")
    new.run("encoderq", "embed", "texts.txt", "--out", "vectors.npy")
    new.run("encoderq", "run", "embed", "texts.txt", "--out", "vectors", "--format", "jsonl")


def worker(new):
    flags = ("--model", f"own={new.site.model_folder}", "--max-num-tokens", "64")
    options = {"program": [new.bin / "encoderq"], "environment": new.variables}
    with LocalWorker(new.site.url, new.folder / "worker.log", *flags, **options):
        assert new.site.client.embed("a", model="own", timeout=PATIENCE_S).tokens == [3]
    new.run("python", "-c", "import encoderq.audio.decode")


def gpu(new):
    new.run("python", "-c", "import tensorrt_rtx, nvmath, encoderq_worker.backends.cuda.backend")
    worker(new)


def tensor_parallel(new):
    new.run("python", "-c", "from cupy.cuda import nccl; assert nccl.get_version() >= 23_000")


def direct_storage(new):
    code = "import kvikio.cufile_driver, kvikio.defaults; kvikio.CuFile, kvikio.CompatMode.OFF"
    new.run("python", "-c", code)


def gateway(new):
    with LocalGateway(new.site, program=[new.bin / "encoderq"]) as http:
        assert http.post("/v1/embeddings", {"input": "a"}).ok["usage"]["total_tokens"] == 3
        assert http.post("/v1/audio/transcriptions", **form(b"RIFF")).error[1] == "model_not_found"


def flower(new):
    port = free_port()
    command = [new.bin / "celery", "-A", "encoderq.celery", "flower", "--address=127.0.0.1"]
    with Child([*command, f"--port={port}"], new.folder / "flower.log", new.variables):
        eventually(lambda: new.site.workers[0].name in http_get(port, "/workers?json=1")[1])


def langchain(new):
    code = "from encoderq.langchain import *; assert EncoderqEmbeddings().embed_query('a')"
    new.run("python", "-c", code)


def audio(new):
    new.site.start_worker(model=source(WHISPER))
    (new.folder / "river.mp3").write_bytes(file_of(spoken(RIVER), "mp3", "libmp3lame"))
    flags = ["--out", "subtitles", "--format", "srt", "--model", "whisper-tiny"]
    new.run("encoderq", "run", "transcribe", "river.mp3", *flags)
    assert RIVER in (new.folder / "subtitles" / "river.srt").read_text()


def parquet(new):
    new.run("encoderq", "run", "embed", "texts.txt", "--out", "vectors")
    new.run("encoderq", "embed", "texts.txt", "--out", "vectors.parquet")
    assert (new.folder / "vectors.parquet").read_bytes().startswith(b"PAR1")


def plot(new):
    new.run("encoderq", "bench", "texts.txt", "--seconds=0.2", "--producers=1", "--plot=rates.png")
    assert (new.folder / "rates.png").read_bytes().startswith(b"\x89PNG")


def tracing(new):
    """It has no command of its own: a worker imports these."""
    modules = "opentelemetry.sdk.trace, opentelemetry.exporter.otlp.proto.http.trace_exporter"
    new.run("python", "-c", f"import {modules}")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [name for name in project["optional-dependencies"] if name != "dev"]


@pytest.mark.parametrize("extra", ["bare", *extras()])
def test_an_extra_works_alone(wheel, tmp_path, site, extra):
    (tmp_path / "new").mkdir()
    new = Environment(tmp_path / "new", site)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", new.bin.parent], check=True)
    wanted = wheel if extra == "bare" else f"{wheel}[{extra}]"
    try:
        subprocess.run(
            [*PIP, "--python", new.bin / "python", "install", "--no-compile", wanted], check=True
        )
        site.start_worker()
        globals()[extra.replace("-", "_")](new)
    finally:
        shutil.rmtree(new.bin.parent)
