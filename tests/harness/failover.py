"""Clients with `wait_replicas=1` send requests while workers die, Redis fails over, and it fills.

    python -m tests.harness.failover --help

A failover drops the end of the append-only file, so here the clients keep the ledger: every request
that `submit` accepted must give its own vectors, and is never sent again.
"""

import multiprocessing
import random
import signal
import string
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np

from encoderq import Cancelled, Client, EncoderqError, keys
from encoderq.connection import connect
from encoderq.retries import retry_outages
from encoderq_worker.backends.check import cosines
from tests.harness import command_line
from tests.harness.run import a_holder, held, launch
from tests.support.models import expected_vectors
from tests.support.replicated import SentinelSite
from tests.support.site import PATIENCE_S, eventually

_BURST = 250
_FULL_S = 5
# How many requests have been accepted. Each producer's process gets it at its start.
_accepted = None


@dataclass
class Plan:
    requests: int = 1_000_000
    producers: int = 2
    workers: int = 2
    kills: int = 20
    #: In turn by SENTINEL FAILOVER, and by kill -9 of the primary.
    failovers: int = 10
    full_spells: int = 1
    cancel_share: float = 0.01
    seed: int = 1


def run(plan, folder, model_folder, *worker_flags):
    chance, started, done = random.Random(plan.seed), time.monotonic(), Counter()
    faults = ["kill"] * plan.kills + ["failover"] * plan.failovers + ["full"] * plan.full_spells
    chance.shuffle(faults)
    spawn = multiprocessing.get_context("spawn")
    accepted = spawn.Value("q")
    with (
        SentinelSite(folder, model_folder) as site,
        ProcessPoolExecutor(plan.producers, spawn, _share, [accepted]) as processes,
    ):
        crew = [launch(site, worker_flags) for _ in range(plan.workers)]
        producers = [
            processes.submit(_produce, site.url, model_folder, plan, number)
            for number in range(plan.producers)
        ]
        for number, fault in enumerate(faults):
            for worker in crew:
                worker.wait_until_ready()
            due = plan.requests * (number + 1) // (len(faults) + 2)
            while accepted.value < due and not all(each.done() for each in producers):
                time.sleep(0.01)
            done.update(faults_under_traffic=not all(each.done() for each in producers))
            if fault == "kill":
                holder = retry_outages(lambda: a_holder(site, crew), PATIENCE_S) or chance.choice(
                    crew
                )
                holder.stop(signal.SIGKILL)
                its = retry_outages(lambda: held(site), PATIENCE_S)[holder.name]
                done.update(kills=1, held_by_the_killed=its)
                crew[crew.index(holder)] = launch(site, worker_flags)
            elif fault == "failover":
                (site.kill_primary if done["failovers"] % 2 else site.fail_over)()
                done.update(failovers=1)
                site.wait_until_watched()
            else:
                done.update(full_spells=1, refused_while_full=_fill(site))
        outcomes = sum((each.result() for each in producers), Counter())
        with connect(site.url) as site.redis:
            site.wait_until_drained()
            # Each is a second answer, or a first one whose removal a failover undid.
            left_over = sum(1 for _ in site.redis.scan_iter(f"{keys.REPLIES}*", 10_000))
            outcomes["dead-lettered"] = site.redis.xlen(keys.DEAD)
        outcomes["workers exited"] = sum(worker.process.poll() is not None for worker in crew)
    statuses = {name: outcomes.pop(name, 0) for name in ("ok", "cancelled")}
    return {
        "requests": accepted.value,
        **done,
        "statuses": statuses,
        "replies_left_over": left_over,
        "wrong": dict(+outcomes),
        "seconds": round(time.monotonic() - started),
    }


def _fill(site):
    """Gives how many commands Redis refused."""

    def refusals():
        return primary.info("errorstats").get("errorstat_OOM", {"count": 0})["count"]

    primary = site.on(site.server)
    before = refusals()
    primary.config_set("maxmemory", primary.info("memory")["used_memory"] // 2)
    eventually(lambda: refusals() > before)
    time.sleep(_FULL_S)
    primary.config_set("maxmemory", 0)
    return refusals() - before


def _share(accepted):
    global _accepted  # noqa: PLW0603
    _accepted = accepted


def _produce(url, model_folder, plan, number):
    chance, outcomes = random.Random(f"{plan.seed} {number}"), Counter()
    left = len(range(number, plan.requests, plan.producers))
    with Client(url, model=model_folder.name, wait_replicas=1, reconnect_s=PATIENCE_S) as client:
        while count := min(left, _BURST):
            sent = [_send(client, chance, plan.cancel_share) for _ in range(count)]
            left -= count
            with _accepted.get_lock():
                _accepted.value += count
            outcomes += _check(sent, model_folder)
    return outcomes


def _send(client, chance, cancel_share):
    words = ("".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(8))
    texts = [f"{next(words)} {next(words)}" for _ in range(chance.choice([1, 1, 1, 4]))]
    handle = client.submit("embed", texts=texts, lane=chance.choice(keys.LANES))
    if is_cancelled := chance.random() < cancel_share:
        handle.cancel()
    return handle, texts, is_cancelled


def _check(sent, model_folder):
    outcomes, all_texts, vectors = Counter(), [], []
    for handle, texts, is_cancelled in sent:
        try:
            vectors += list(handle.get(2 * PATIENCE_S).vectors)
        except Cancelled:
            outcomes["cancelled" if is_cancelled else "cancelled without cause"] += 1
        except (EncoderqError, TimeoutError) as error:
            outcomes[getattr(error, "code", type(error).__name__)] += 1
        else:
            outcomes["ok"] += 1
            all_texts += texts
    if all_texts:
        agreement = cosines(np.array(vectors), expected_vectors(model_folder, all_texts))
        outcomes["wrong vector"] = int((~(agreement > 0.9999)).sum())
    return outcomes


if __name__ == "__main__":
    command_line.main(__doc__, Plan, run)
