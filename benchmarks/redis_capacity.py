"""The most that one Redis carries, with workers whose model does nothing.

    python -m benchmarks.redis_capacity LONG.jsonl SHORT.jsonl [REDIS_OPTION...]

The workers tokenise as all-MiniLM-L6-v2 does, and answer with vectors of its width. A rate is
Redis's limit only if its main thread was busy all the time, so that share is shown too.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from encoderq.connection import connect
from encoderq_ops import cli
from encoderq_ops.bench import load
from encoderq_ops.bench.producer import LoadPlan
from encoderq_ops.processes import LocalWorker, PrivateRedis
from encoderq_ops.reading.reader import read_texts
from encoderq_ops.status import table
from encoderq_worker.app import model_manager
from encoderq_worker.backends.base import BatchOutput, PackedBatch
from tests.support.models import MINILM, source


class NullBackend:
    name, device, precision = "cpu", "nothing", "fp32"
    max_batch_size, priority_num_tokens, buckets, shares_prefixes = 1024, 0, (), False
    max_num_tokens = capped_num_tokens = overtaken_num_tokens = 32768

    def __init__(self, *_arguments: object) -> None:
        self._rows = np.ones((self.max_batch_size, 384), np.float32)
        self._texts: dict[int, int] = {}

    def forward_async(self, slot: int, batch: PackedBatch) -> None:
        self._texts[slot] = len(batch.normalize)

    def is_done(self, _slot: int) -> bool:
        return True

    def when_done(self, _slot: int, callback: Callable[[], None]) -> None:
        callback()

    def forward_sync(self, slot: int) -> BatchOutput:
        return BatchOutput(self._rows[: self._texts[slot]], None)

    def memory_bytes(self) -> int:
        return 0


def measure(plan: LoadPlan) -> list[str]:
    def counters() -> np.ndarray:
        with connect(plan.url) as redis:
            info = redis.info()
        busy_s = info["used_cpu_sys_main_thread"] + info["used_cpu_user_main_thread"]
        return np.array([info["total_net_input_bytes"] + info["total_net_output_bytes"], busy_s])

    before = counters()
    (figures,) = load.run((plan, given.producers))
    traffic, busy = (counters() - before) / figures["seconds"]
    rates = figures["requests_per_s"], figures["texts_per_s"], traffic / 1e6
    return [*(f"{each:,.0f}" for each in rates), f"{busy:.0%}"]


if sys.argv[1:2] == ["worker"]:
    with patch.object(model_manager, "open_backend", NullBackend):
        cli.main()

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
)
parser.add_argument("long", type=Path)
parser.add_argument("short", type=Path)
parser.add_argument("--seconds", type=float, default=3.0, help="for each measurement")
parser.add_argument("--producers", type=int, default=6)
parser.add_argument("--frontends", default="16", help="of the worker")
given, redis_options = parser.parse_known_args()

with ExitStack() as stack:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    url = stack.enter_context(PrivateRedis(folder, *redis_options)).url
    flags = "--model", f"null={source(MINILM)}", "--backend", "cpu", "--frontends", given.frontends
    program = sys.executable, "-m", "benchmarks.redis_capacity"
    stack.enter_context(LocalWorker(url, folder / "worker.log", *flags, program=program))
    one = LoadPlan(url=url, model="null", texts=read_texts(given.short), seconds=given.seconds)
    many = replace(one, lane="bulk", texts_per_request=64, window=16)
    plans = {
        "one sentence, through reply_to": replace(one, pattern="pipelined", window=512),
        "one sentence, through Client": replace(one, window=64),
        "64 sentences": many,
        "64 sentences, as float16": replace(many, dtype="float16"),
        "64 abstracts": replace(many, texts=read_texts(given.long)),
    }
    rows = [[name, *measure(plan)] for name, plan in plans.items()]
heads = ["a request has", "requests/s", "texts/s", "MB/s, in and out", "main thread"]
sys.stdout.write(table(heads, rows) + "\n")
