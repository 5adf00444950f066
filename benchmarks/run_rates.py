"""The rate of `encoderq run`, from its start to its exit, beside the worker's own.

    python -m benchmarks.run_rates TASK MODEL TEXTS.jsonl [--seconds 20] [FLAG_OF_RUN...]

It needs a running worker that serves MODEL. The worker's own rate is that at which it answers
producers that only send requests and count the replies, before the run and after it. The run's
input is the same texts, over and over, in Parquet shards.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq

from encoderq import keys
from encoderq.connection import connect
from encoderq.redis_url import default_url
from encoderq_ops.reading.reader import read_texts
from tests.support.runs import COMMAND

PRODUCERS, OPEN, TEXTS_A_REQUEST, SHARDS = 4, 16, 128, 200
WARM_UP_S, MEASURED_S = 1.0, 4.0


def produce(task: str, model: str, texts: list[str], name: str) -> float:
    """Texts a second."""
    redis, source, answered = connect(default_url()), cycle(texts), []

    def send(number: int) -> None:
        request = {"id": f"{name}-{number}", "task": task, "reply_to": name}
        request["texts"] = [*islice(source, TEXTS_A_REQUEST)]
        redis.xadd(keys.requests(model, "bulk"), {"request": msgpack.packb(request)})

    def receive() -> float:
        while not (popped := redis.blpop(keys.REPLIES + name, 1)):
            pass
        if (reply := msgpack.unpackb(popped[1]))["status"] != "ok":
            raise RuntimeError(reply["error"])
        return time.monotonic()

    start = time.monotonic() + WARM_UP_S
    for number in range(OPEN):
        send(number)
    while (now := receive()) < start + MEASURED_S:
        answered.append(now)
        send(OPEN + len(answered))
    for _ in range(OPEN - 1):
        receive()
    return TEXTS_A_REQUEST * sum(at >= start for at in answered) / MEASURED_S


def own_rate(task: str, model: str, texts: list[str]) -> float:
    with ProcessPoolExecutor(PRODUCERS) as pool:
        names = (f"rates-{time.time_ns()}-{number}" for number in range(PRODUCERS))
        return sum(x.result() for x in [pool.submit(produce, task, model, texts, n) for n in names])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task")
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    parser.add_argument("--seconds", type=float, default=20, help="of the worker's time")
    given, flags = parser.parse_known_args()
    texts = read_texts(given.texts)
    before = own_rate(given.task, given.model, texts)
    rows, source = round(before * given.seconds / SHARDS), cycle(texts)
    with tempfile.TemporaryDirectory() as folder:
        for shard in range(SHARDS):
            table = pa.table({"id": range(rows), "text": [*islice(source, rows)]})
            pq.write_table(table, f"{folder}/{shard}.parquet")
        flags = ["--out", f"{folder}/out", "--model", given.model, "--keep", "id", *flags]
        start = time.monotonic()
        subprocess.run([*COMMAND, given.task, folder, *flags], check=True)
        rate = SHARDS * rows / (time.monotonic() - start)
    own = max(before, own_rate(given.task, given.model, texts))
    figures = {"rows": SHARDS * rows, "worker": round(own), "run": round(rate)}
    sys.stdout.write(json.dumps(figures | {"share": round(rate / own, 3)}) + "\n")


if __name__ == "__main__":
    main()
