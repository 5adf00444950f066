"""The time from a worker's start to its first reply, and the rate at which it loads its weights.

    python -m benchmarks.cold_start MODEL [--starts 3] [FLAG_OF_WORKER...]

The first start fills a new engine cache and the page cache, and the others find both warm.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from encoderq import Client
from encoderq_ops.processes import LocalWorker, PrivateRedis
from tests.support.site import log_of

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("model")
parser.add_argument("--starts", type=int, default=3)
given, flags = parser.parse_known_args()

with (
    tempfile.TemporaryDirectory() as folder,
    PrivateRedis(Path(folder)) as server,
    Client(server.url, model=given.model) as client,
):
    flags = ["--model", given.model, "--engine-cache", f"{folder}/cache", *flags]
    for number in range(given.starts):
        waiting, began = client.submit("embed", texts="a cat"), time.monotonic()
        with LocalWorker(server.url, Path(folder, f"{number}.log"), *flags) as worker:
            waiting.get()
            figures = {"warm": number > 0, "first_reply_s": round(time.monotonic() - began, 1)}
        loads = [line for line in log_of(worker) if line["event"] == "loaded weights"]
        figures["loads"] = [{name: x[name] for name in ("bytes", "gb_per_s")} for x in loads]
        sys.stdout.write(json.dumps(figures) + "\n")
        sys.stdout.flush()
