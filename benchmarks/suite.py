"""The end-to-end figures of docs/performance.md, with their peers, in one run.

    python -m benchmarks.suite LONG.jsonl SHORT.jsonl --peer-python /path/to/python --out FOLDER

The files have a `text` on each line. The peers' Python needs sentence-transformers, celery and
redis. Each part leaves its rows in FOLDER as JSON, and one that fails does not stop the rest. Any
other flags, such as `--io-threads 4`, go to Redis.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from encoderq import Client, EncoderqError
from encoderq_ops.bench.report import as_text
from encoderq_ops.processes import LocalWorker, PrivateRedis
from encoderq_ops.reading.reader import read_texts
from tests.support.models import MINILM, source

BERT = "google-bert/bert-base-uncased"
PEERS = Path(__file__).parent / "peers"
# On the CPU, PyTorch is a quarter faster if glibc does not give its freed memory back.
KEEP_MEMORY = "MALLOC_MMAP_THRESHOLD_=2000000000 MALLOC_TRIM_THRESHOLD_=4000000000"


@contextmanager
def serving(model: str, *flags: str) -> Iterator[str]:
    """Gives the URL of a new Redis, with one worker."""
    with TemporaryDirectory() as folder, PrivateRedis(Path(folder), *redis_options) as server:
        url, start = server.url, time.perf_counter()
        worker = LocalWorker(url, Path(folder) / "worker.log", "--model", source(model), *flags)
        with worker, Client(url) as client:
            client.embed("the first")
            say(f"{model} {flags}: first reply {time.perf_counter() - start:.1f} s")
            yield url


def say(text: str) -> None:
    sys.stdout.write(f"\n{text}\n")
    sys.stdout.flush()


def bench(name: str, url: str, texts: str, measures: str, *flags: object) -> None:
    command = [sys.executable, "-m", "encoderq_ops", "bench", texts, "--redis", url, "--json"]
    command += ["--queries", given.short, "--seconds", given.seconds, *flags]
    command += [f"--measure={each}" for each in measures.split()]
    finished = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=False)
    if finished.stdout:
        (given.out / f"{name}.json").write_bytes(finished.stdout)
        say(f"{name}\n{as_text(json.loads(finished.stdout)['rows'])}")


def embed(url: str, texts: str, rows: int) -> None:
    """`encoderq embed`, on a file that repeats the texts."""
    lines = [json.dumps({"text": text}) + "\n" for text in read_texts(Path(texts))]
    with TemporaryDirectory() as folder:
        with (file := Path(folder) / "texts.jsonl").open("w") as output:
            output.writelines(islice(cycle(lines), rows))
        flags = ["--redis", url, "--out", f"{folder}/vectors.npy", "--quiet"]
        start = time.perf_counter()
        command = [sys.executable, "-m", "encoderq_ops", "embed", file, *flags]
        if not subprocess.run(command, check=False).returncode:
            say(f"embed, from start to exit: {rows / (time.perf_counter() - start):,.0f} rows/s")


def peer(name: str, script: str, texts: str, *flags: object) -> list[str]:
    if not given.peer_python:
        return []
    words = shlex.join(map(str, [PEERS / script, source(MINILM), texts, *flags]))
    return ["--peer", f"{name}=env {KEEP_MEMORY} {given.peer_python} {words}"]


def minilm() -> None:
    with serving(MINILM, "--backend", "tensorrt") as url:
        reference = peer("sentence-transformers", "in_process.py", given.long)
        bench("minilm-long", url, given.long, "throughput", *reference)
        flags = [f"--rate={rate}" for rate in (200, 1000, 4000)]
        flags += ["--plot", given.out / "performance.png"]
        flags += peer("sentence-transformers", "in_process.py", given.short)
        stock = ["--redis", url.removesuffix("0") + "1", "--seconds", given.seconds]
        flags += peer("stock Celery", "stock_celery.py", given.short, *stock)
        bench("minilm-short", url, given.short, "throughput singles idle arrivals", *flags)
        embed(url, given.long, 200_000)
        embed(url, given.short, 1_000_000)


def bert(matmul: str) -> None:
    with serving(BERT, "--matmul", matmul) as url:
        bench(f"bert-{matmul}", url, given.long, "throughput mixed", "--window=4", "--seconds=8")


def cpu(precision: str = "auto") -> None:
    """Hide any GPU from the peer, with CUDA_VISIBLE_DEVICES."""
    works = ("long", given.long, 128, (4, 8, 32)), ("short", given.short, 2048, (32, 64, 128))
    with serving(MINILM, "--backend", "cpu", "--precision", precision) as url:
        for name, texts, most, batch_sizes in works:
            sizes = ["--batch-sizes", *batch_sizes, "--most-texts", most]
            reference = peer("sentence-transformers", "in_process.py", texts, *sizes)
            load = "--producers=1", "--window=3", *reference
            bench(f"cpu-{precision}-{name}", url, texts, "throughput", *load)


ON_A_GPU = {
    "minilm": minilm,
    "bert-auto": partial(bert, "auto"),
    "bert-tensorrt": partial(bert, "tensorrt"),
    "bert-cublaslt": partial(bert, "cublaslt"),
}
PARTS = {**ON_A_GPU, "cpu": cpu, "cpu-int8": partial(cpu, "int8")}

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("long")
parser.add_argument("short")
parser.add_argument("--peer-python", help="a command; without it, no peer runs")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(ON_A_GPU))
parser.add_argument("--seconds", type=float, default=3.0, help="for each measurement")
given, redis_options = parser.parse_known_args()
given.out.mkdir(parents=True, exist_ok=True)
for part in given.parts:
    try:
        PARTS[part]()
    except EncoderqError as error:
        sys.stderr.write(f"{part} failed: {error}\n")
