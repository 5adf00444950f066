"""Requests a second through the Celery door, beside a stock Celery worker at its best setting.

    python -m benchmarks.celery_door

Both get Celery's own messages from a full queue, and store JSON results. The stock task returns at
once. Ours tokenises, and runs a model with no layers.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from encoderq_ops.processes import LocalWorker, PrivateRedis
from tests.support.models import write_tiny_model

sys.path.append(str(Path(__file__).parent / "peers"))
from stock_celery import messages, requests_per_s, start_workers

SECONDS = 4
# A pool, its size, and the prefetch multiplier.
SETTINGS = ["solo 1 4", "solo 1 128", "prefork 2 128"]

with TemporaryDirectory() as temporary, PrivateRedis(folder := Path(temporary)) as server:
    samples, stock = messages(server.url, [f"text {number}" for number in range(200)]), {}
    for setting in SETTINGS:
        with ExitStack() as stack:
            queues = start_workers(stack, server.url, "nothing", 1, setting.split())
            stock[setting] = requests_per_s(server.url, queues, samples, 5000, SECONDS)
        sys.stdout.write(f"stock Celery, {setting}: {stock[setting]:,.0f} requests/s\n")
    model = str(write_tiny_model(folder / "nothing", layers=0))
    with LocalWorker(server.url, folder / "worker.log", "--model", model, "--backend", "cpu"):
        ours = requests_per_s(server.url, ["encoderq.nothing"], samples, 40_000, SECONDS)
sys.stdout.write(f"encoderq: {ours:,.0f} requests/s, {ours / max(stock.values()):.1f} times\n")
