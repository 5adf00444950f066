"""A worker at its defaults beside one of an earlier commit, in turns, with all-MiniLM-L6-v2.

    git worktree add ../earlier COMMIT
    python -m benchmarks.frontends LONG.jsonl SHORT.jsonl ../earlier [REDIS_OPTION...]

Each worker has a Redis of its own, with the same options, such as `--io-threads 4`. Both get their
load from this checkout's producers. Figures are medians of the rounds.
"""

import argparse
import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from encoderq_ops.bench import load
from encoderq_ops.bench.measurements import run_peer
from encoderq_ops.bench.producer import LoadPlan
from encoderq_ops.processes import LocalWorker, PrivateRedis
from encoderq_ops.reading.reader import read_texts
from encoderq_ops.status import table
from tests.support.models import MINILM, source
from tests.support.site import processes_of

_IDLE_S = 5


def start(stack: ExitStack, checkout: Path) -> LocalWorker:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    server = stack.enter_context(PrivateRedis(folder, *redis_options))
    paths = [str(checkout.resolve() / each) for each in ("producer", "kernels", "worker", "ops")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([*paths, *sys.path[1:]])}
    flags = "--model", f"model={source(MINILM)}"
    worker = LocalWorker(server.url, folder / "worker.log", *flags, environment=variables)
    worker.start()
    stack.callback(worker.stop)
    return worker


def measure(worker: LocalWorker) -> dict[str, float]:
    query = LoadPlan(url=worker.url, model="model", texts=short, seconds=given.seconds)
    (idle,) = load.run((replace(query, seconds=1), 1))
    (singles,) = load.run((replace(query, pattern="pipelined", window=512), given.producers))
    figures = {"idle p50, ms": idle["p50_ms"], "singles/s": singles["texts_per_s"]}
    for name, texts in (("sentences", short), ("abstracts", long)):
        bulk = replace(query, texts=texts, lane="bulk", texts_per_request=64, window=given.window)
        (alone,) = load.run((bulk, given.producers))
        live = replace(query, pattern="arrivals", rate=200)
        queries, beside = load.run((live, 1), (bulk, given.producers))
        figures |= {
            f"{name}/s": alone["texts_per_s"],
            f"live p50 beside {name}, ms": queries["p50_ms"],
            f"live p99 beside {name}, ms": queries["p99_ms"],
            f"{name} beside live, %": 100 * beside["texts_per_s"] / alone["texts_per_s"],
        }
    return figures


def at_rest(worker: LocalWorker) -> dict[str, float]:
    processes = processes_of(worker)

    def cpu_s() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    before = cpu_s()
    time.sleep(_IDLE_S)
    return {
        "idle CPU, % of a core": 100 * (cpu_s() - before) / _IDLE_S,
        "host memory (PSS), MiB": sum(each.memory_full_info().pss for each in processes) / 2**20,
        "processes": len(processes),
    }


parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
)
parser.add_argument("long", type=Path)
parser.add_argument("short", type=Path)
parser.add_argument("earlier", type=Path, help="a checkout")
parser.add_argument("--seconds", type=float, default=3.0, help="for each measurement")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--producers", type=int, default=4)
parser.add_argument("--window", type=int, default=16, help="bulk requests that each keeps open")
given, redis_options = parser.parse_known_args()
long, short = read_texts(given.long), read_texts(given.short)

seen: dict[str, dict[str, list[float]]] = defaultdict(lambda: {"earlier": [], "now": []})
with ExitStack() as stack:
    workers = {"earlier": start(stack, given.earlier), "now": start(stack, Path())}
    for worker in workers.values():
        worker.wait_until_ready()
    for number, take in enumerate([*[measure] * given.rounds, at_rest]):
        for side in sorted(workers, reverse=bool(number % 2)):
            for name, value in take(workers[side]).items():
                seen[name][side].append(value)

rows = []
for name, sides in seen.items():
    earlier, now = map(statistics.median, sides.values())
    rounds = ", ".join(f"{each:,.2f}" for each in sides["now"])
    rows.append([name, f"{earlier:,.2f}", f"{now:,.2f}", f"{now / (earlier or 1):.2f}", rounds])
sys.stdout.write(table(["", "earlier", "now", "ratio", "each round now"], rows) + "\n")
profile = ["profile", source(MINILM), str(given.long), "--seconds", str(given.seconds), "--json"]
alone = run_peer("engine alone", [sys.executable, "-m", "encoderq_ops", *profile])
sys.stdout.write(f"The engine alone does {alone['texts_per_s']:,.0f} abstracts/s.\n")
