"""One producer of load, as a process of its own so that producers share no GIL.

It reads a `LoadPlan` from standard input, says that it is ready, reads the time to start at, and
writes a `Tally`. All of these are msgpack.
"""

import gc
import io
import os
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, cycle, islice
from typing import Literal

import msgpack

from encoderq import Client, EmbedResult, EncoderqError, Handle, keys, wire
from encoderq.connection import connect
from encoderq.keys import Lane
from encoderq.tasks import read_reply

_PATIENCE_S = 300
_OPEN_LOOP_THREADS = 64


@dataclass(frozen=True, kw_only=True)
class LoadPlan:
    """A producer's load: `window` keeps that many requests open; `arrivals` sends `rate` a second.

    `pipelined` is `window` without `Client`, as any language can do it: XADDs sent together, and
    replies popped together from one `reply_to` list.
    """

    url: str
    model: str
    texts: list[str]
    seconds: float
    pattern: Literal["window", "pipelined", "arrivals"] = "window"
    lane: Lane = "live"
    texts_per_request: int = 1
    #: Of the vectors, for the pattern `window`.
    dtype: str | None = None
    window: int = 1
    rate: float = 0
    seed: int = 0


@dataclass
class Tally:
    requests: int = 0
    texts: int = 0
    tokens: int = 0
    #: On the wall clock, which the processes share.
    finished_at: float = 0
    latencies_s: list[float] = field(default_factory=list)
    error: str = ""

    def count(self, result: EmbedResult, latency_s: float) -> None:
        self.requests += 1
        self.latencies_s.append(latency_s)
        self.texts += len(result.vectors)
        self.tokens += sum(result.tokens)


def _requests(plan: LoadPlan) -> Iterator[list[str]]:
    first = random.Random(plan.seed).randrange(len(plan.texts))  # noqa: S311
    texts = cycle(plan.texts[first:] + plan.texts[:first])
    while True:
        yield list(islice(texts, plan.texts_per_request))


def _window(plan: LoadPlan, client: Client, tally: Tally) -> None:
    requests, end = _requests(plan), time.perf_counter() + plan.seconds
    pending: deque[tuple[Handle[EmbedResult], float]] = deque()
    while True:
        while len(pending) < plan.window and (now := time.perf_counter()) < end:
            handle = client.submit("embed", texts=next(requests), lane=plan.lane, dtype=plan.dtype)
            pending.append((handle, now))
        if not pending:
            return
        handle, sent_at = pending.popleft()
        tally.count(handle.get(_PATIENCE_S), time.perf_counter() - sent_at)


def _pipelined(plan: LoadPlan, _client: Client, tally: Tally) -> None:
    requests, end = _requests(plan), time.perf_counter() + plan.seconds
    redis, inbox, numbers = connect(plan.url), os.urandom(8).hex(), count()
    stream = keys.requests(plan.model, plan.lane)
    pending: dict[str, float] = {}
    while (now := time.perf_counter()) < end or pending:
        if now > end + _PATIENCE_S:
            raise TimeoutError(f"{len(pending)} requests had no reply")
        pipeline = redis.pipeline(transaction=False)
        for _ in range(plan.window - len(pending) if now < end else 0):
            request_id = f"{inbox}-{next(numbers)}"
            request = {
                "id": request_id,
                "task": "embed",
                "texts": next(requests),
                "reply_to": inbox,
            }
            pipeline.xadd(stream, {"request": wire.pack_request(request)})
            pending[request_id] = now
        pipeline.blmpop(2, 1, keys.REPLIES + inbox, direction="LEFT", count=plan.window)
        for packed in (pipeline.execute()[-1] or [None, []])[1]:
            reply = msgpack.unpackb(packed)
            result = read_reply("embed", reply)
            tally.count(result, time.perf_counter() - pending.pop(reply["id"]))


def _arrivals(plan: LoadPlan, client: Client, tally: Tally) -> None:
    """Poisson arrivals. Latency counts from when a request was due, so a stall cannot hide.

    The first fifth have no latency taken: they start the threads, and open their connections.
    """

    def send(texts: list[str], due: float) -> tuple[EmbedResult, float]:
        result = client.embed(texts, lane=plan.lane, timeout=_PATIENCE_S)
        return result, time.perf_counter() - due

    requests, chance = _requests(plan), random.Random(plan.seed)  # noqa: S311
    gc.disable()  # a full collection would add 30 ms to the latency of all that is due meanwhile
    due = time.perf_counter()
    end, sent = due + plan.seconds, []
    with ThreadPoolExecutor(_OPEN_LOOP_THREADS) as threads:
        while due < end:
            time.sleep(max(due - time.perf_counter(), 0))
            sent.append(threads.submit(send, next(requests), due))
            due += chance.expovariate(plan.rate)
    for future in sent:
        tally.count(*future.result())
    del tally.latencies_s[: len(sent) // 5]


def main() -> None:
    inbox = msgpack.Unpacker(io.FileIO(sys.stdin.fileno()), max_buffer_size=0)
    plan, tally = LoadPlan(**next(inbox)), Tally()
    produce = {"window": _window, "pipelined": _pipelined, "arrivals": _arrivals}[plan.pattern]
    with Client(plan.url, model=plan.model) as client:
        client.models()
        os.write(sys.stdout.fileno(), b".")
        time.sleep(max(next(inbox) - time.time(), 0))
        try:
            produce(plan, client, tally)
        except (EncoderqError, TimeoutError) as error:
            tally.error = str(error)
    tally.finished_at = time.time()
    sys.stdout.buffer.write(msgpack.packb(vars(tally)))


if __name__ == "__main__":
    main()
