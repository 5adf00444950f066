"""One run: bursts of traffic, with kills and restarts at seeded places among them."""

import random
import time
from collections import Counter
from dataclasses import dataclass

import redis

from encoderq import keys
from encoderq.queues import active, depths
from tests.harness.ledger import answers_in, audit
from tests.harness.traffic import Traffic
from tests.support.site import Site, eventually, processes_of, survivors

# With no rewrite, the append-only file keeps every write for the ledger.
DURABLE = ("--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0")
_BURST = 400
_MOST_WAITING = 5000
_LOOK_FOR_HOLDER_S = 0.2


@dataclass
class Plan:
    requests: int = 100_000
    workers: int = 3
    kills: int = 20
    restarts: int = 5
    cancel_share: float = 0.05
    seed: int = 1


def run(plan, folder, model_folder, *worker_flags):
    chance, started = random.Random(plan.seed), time.monotonic()
    bursts = -(-plan.requests // _BURST)
    faults = ["kill"] * plan.kills + ["restart"] * plan.restarts
    schedule = dict(zip(chance.sample(range(bursts), len(faults)), faults, strict=True))
    done, kills, orphans = Counter(), Counter(), 0
    with Site(folder, model_folder, *DURABLE) as site:
        crew = [launch(site, worker_flags) for _ in range(plan.workers)]
        traffic = Traffic(site, chance, plan.cancel_share)
        for number in range(bursts):
            fault = schedule.get(number)
            for worker in crew if fault or number == 0 else []:
                worker.wait_until_ready()
            eventually(lambda: _waiting(site) < _MOST_WAITING)
            traffic.burst(_BURST)
            if fault:
                holder = a_holder(site, crew) or chance.choice(crew)
            if fault == "kill":
                processes = processes_of(holder)
                kind, victim = _a_victim(processes, kills.total(), chance)
                victim.kill()
                kills[kind] += 1
                done.update(held_by_their_workers=held(site)[holder.name])
                if kind != "front end":
                    holder.process.wait()
                    orphans += len(survivors(processes))
                    crew[crew.index(holder)] = launch(site, worker_flags)
            elif fault == "restart":
                site.restart_redis()
                done.update(restarts=1)
        site.wait_until_drained()
        exited = sum(worker.process.poll() is not None for worker in crew)
        dead = site.redis.xlen(keys.DEAD)
    statuses, wrong = audit(traffic.sent, answers_in(folder), model_folder)
    others = {"workers exited": exited, "dead-lettered": dead, "orphans": orphans}
    return {
        "requests": len(traffic.sent),
        "workflows": traffic.workflows,
        "kills": kills,
        **done,
        "statuses": statuses,
        "wrong": wrong | {what: count for what, count in others.items() if count},
        "seconds": round(time.monotonic() - started),
    }


def _a_victim(processes, number, chance):
    """Each kind of process in turn."""
    if len(processes) < 3:
        return "engine", processes[0]
    kinds = {"front end": processes[2:], "engine": processes[:1], "fork server": processes[1:2]}
    kind = list(kinds)[number % len(kinds)]
    return kind, chance.choice(kinds[kind])


def launch(site, flags):
    worker = site.new_worker(*flags)
    worker.start()
    site.callback(worker.stop)
    return worker


def _waiting(site):
    return sum(depth.waiting for depth in depths(site.redis, [site.model]).values())


def held(site):
    reads = site.redis.pipeline(transaction=False)
    for queue in active(site.redis, [site.model]):
        for stream in queue.streams:
            reads.xinfo_consumers(stream, keys.GROUP)
    counts = Counter()
    for consumers in reads.execute(raise_on_error=False):
        for consumer in [] if isinstance(consumers, redis.ResponseError) else consumers:
            counts[consumer["name"].decode().rpartition(":")[0]] += consumer["pending"]
    return counts


def a_holder(site, crew):
    """The worker whose death would hurt most."""
    give_up = time.monotonic() + _LOOK_FOR_HOLDER_S
    while time.monotonic() < give_up:
        counts = held(site)
        if counts[(busiest := max(crew, key=lambda worker: counts[worker.name])).name]:
            return busiest
    return None
