"""Stock Celery workers with one task for each request, which runs sentence-transformers.

With `nothing` for the model, the task returns at once. The queue is filled beforehand, so no
producer holds the workers back. It needs celery and redis, and a Redis that nothing else uses.
"""

import os
import subprocess
import sys
import time
import uuid
import warnings
from contextlib import ExitStack
from itertools import cycle
from typing import Any

import redis
from celery import Celery
from celery.exceptions import SecurityWarning
from common import arguments, report

TASK = "encoderq.embed"
_MARK = "00000000-mark-0000-0000-000000000000"
_STAGED = "staged"
_SETTLE_S = 0.5


def make_app(url: str) -> Celery:
    return Celery("stock", broker=url, backend=url)


def serve(url: str, model_id: str, queue: str, pool: str, concurrency: str, prefetch: str) -> None:
    app, model = make_app(url), None
    if model_id != "nothing":
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(model_id)
        model = model.half() if model.device.type == "cuda" else model

    @app.task(name=TASK)
    def embed(texts: list[str]) -> dict[str, Any]:
        return {"vectors": model.encode(texts).tolist() if model else []}

    warnings.simplefilter("ignore", SecurityWarning)  # about running as root
    options = {"pool": pool, "concurrency": int(concurrency), "prefetch_multiplier": int(prefetch)}
    app.Worker(queues=[queue], hostname=queue, quiet=True, without_mingle=True, **options).start()


def messages(url: str, texts: list[str]) -> list[bytes]:
    """Celery's own, one for each text."""
    app, store = make_app(url), redis.Redis.from_url(url)
    app.backend.on_task_call = lambda *_: None
    for text in texts:
        app.send_task(TASK, kwargs={"texts": [text]}, queue=_STAGED, task_id=_MARK)
    return store.lpop(_STAGED, len(texts))


def requests_per_s(
    url: str, queues: list[str], samples: list[bytes], most_per_s: int, seconds: float
) -> float:
    """Results stored in a second, while every queue is full. Each result is one key."""
    store, sample = redis.Redis.from_url(url), cycle(samples)
    for queue in queues:
        for _ in range(1 + int(most_per_s * (seconds + _SETTLE_S)) // 1000):
            batch = [next(sample).replace(_MARK.encode(), _new_id()) for _ in range(1000)]
            store.lpush(f"{_STAGED}:{queue}", *batch)
    for queue in queues:
        store.rename(f"{_STAGED}:{queue}", queue)
    time.sleep(_SETTLE_S)
    before, start = store.dbsize(), time.perf_counter()
    time.sleep(seconds)
    rate = (store.dbsize() - before) / (time.perf_counter() - start)
    if store.delete(*queues) < len(queues):
        raise SystemExit("a queue ran dry, so the rate is too low")
    return rate


def start_workers(
    stack: ExitStack, url: str, model: str, count: int, setting: list[str]
) -> list[str]:
    """Gives their queues, once each has answered a request."""
    queues, app = [f"stock-{uuid.uuid4()}" for _ in range(count)], make_app(url)
    for queue in queues:
        command = [sys.executable, __file__, "serve", url, model, queue, *setting]
        worker = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, env=os.environ | {"C_FORCE_ROOT": "1"}
        )
        stack.enter_context(worker)
        stack.callback(worker.terminate)
    for result in [app.send_task(TASK, kwargs={"texts": ["a"]}, queue=q) for q in queues]:
        result.get(timeout=300)
    return queues


def _new_id() -> bytes:
    return str(uuid.uuid4()).encode()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--redis", required=True)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4, 8], help="on the one GPU")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each setting")
    given = parser.parse_args()
    with ExitStack() as stack:
        samples = messages(given.redis, given.texts[:200])
        setting = ["solo", "1", "16"]
        queues = start_workers(stack, given.redis, given.model, max(given.workers), setting)
        rates = {
            count: requests_per_s(given.redis, queues[:count], samples, 1000, given.seconds)
            for count in given.workers
        }
    report(requests_per_s=max(rates.values()), by_workers=rates)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main()
