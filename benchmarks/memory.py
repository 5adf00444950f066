"""A worker's resident memory after many requests, and beside a long backlog.

    python -m benchmarks.memory [WORDS]

The model has no layers. Requests come by both protocols, and some have deadlines or are invalid.
WORDS is how many different words their texts hold, since the tokenizer keeps a cache of them.
"""

import json
import signal
import sys
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import msgpack
import psutil

from tests.support.celery_side import message
from tests.support.models import write_tiny_model
from tests.support.site import Site

_AT_ONCE = 5000
_NUMBERS = count()
_WORDS = int(sys.argv[1]) if sys.argv[1:] else 50_000


def send(site: Site, requests: int) -> None:
    for _ in range(requests // _AT_ONCE):
        writes = site.redis.pipeline(transaction=False)
        for _ in range(_AT_ONCE):
            number = next(_NUMBERS)
            text = f"text {number % _WORDS}"
            fields = {"texts": [text] if number % 101 else 0, "job": f"job {number}"}
            if number % 7 == 0:
                fields["allotted_ms"] = 3_600_000
            if number % 4 == 0:
                writes.lpush(f"encoderq.{site.model}", json.dumps(message(None, fields)))
            else:
                packed = msgpack.packb({"id": str(number), "task": "embed", **fields})
                writes.xadd(site.stream("live" if number % 2 else "bulk"), {"request": packed})
        writes.execute()


def drain(site: Site, worker: psutil.Process) -> float:
    """Gives the worker's most memory meanwhile, in MiB."""
    most = worker.memory_info().rss
    while any(site.depth("live")) or any(site.depth("bulk")):
        time.sleep(0.02)
        most = max(most, worker.memory_info().rss)
    return most / (1 << 20)


with TemporaryDirectory() as temporary:
    folder = Path(temporary)
    with Site(folder, write_tiny_model(folder / "nothing", layers=0)) as site:
        flags = ("--backend", "cpu", "--result-ttl", 1, "--result-expires", 1)
        worker = psutil.Process(site.start_worker(*flags).process.pid)
        for sent in range(20_000, 1_000_001, 20_000):
            send(site, 20_000)
            mib = drain(site, worker)
            if sent in (100_000, 500_000, 1_000_000):
                sys.stdout.write(f"after {sent:,} requests: {mib:.0f} MiB\n")
        for backlog in (20_000, 500_000):
            worker.send_signal(signal.SIGSTOP)
            send(site, backlog)
            worker.send_signal(signal.SIGCONT)
            sys.stdout.write(
                f"at most, in a backlog of {backlog:,}: {drain(site, worker):.0f} MiB\n"
            )
