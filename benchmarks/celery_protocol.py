"""Requests a second through the Celery protocol, beside a stock Celery worker at its best setting.

    python -m benchmarks.celery_protocol

Both get Celery's own messages from a full queue, and store JSON results. The stock task returns at
once. Ours tokenises, and runs a model with no layers. They take turns, since a machine's speed
drifts, and the medians are compared.
"""

import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from encoderq_ops.processes import LocalWorker, PrivateRedis
from tests.support.models import write_tiny_model

sys.path.append(str(Path(__file__).parent / "peers"))
from stock_celery import messages, requests_per_s, start_workers

ROUNDS, SECONDS = 7, 2
# A pool, its size, and the prefetch multiplier.
SETTINGS = ["solo 1 4", "solo 1 128", "prefork 2 128"]

with ExitStack() as stack:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    url = stack.enter_context(PrivateRedis(folder)).url
    samples = messages(url, [f"text {number}" for number in range(200)])
    # Each one's queue, and a rate that it will not reach.
    loads = {
        f"stock Celery, {setting}": (start_workers(stack, url, "nothing", 1, setting.split()), 4000)
        for setting in SETTINGS
    }
    model = str(write_tiny_model(folder / "nothing", layers=0))
    stack.enter_context(LocalWorker(url, folder / "log", "--model", model, "--backend", "cpu"))
    loads["encoderq"] = (["encoderq.nothing"], 40_000)

    rates = {name: [] for name in loads}
    for _, (name, (queues, most)) in product(range(ROUNDS), loads.items()):
        rates[name].append(requests_per_s(url, queues, samples, most, SECONDS))

for name, each in rates.items():
    sys.stdout.write(
        f"{name}: {median(each):,.0f} requests/s ({min(each):,.0f} to {max(each):,.0f})\n"
    )
*stock, ours = map(median, rates.values())
sys.stdout.write(f"{ours / max(stock):.1f} times\n")
