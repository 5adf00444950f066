"""A Redis with workers on it, and the native protocol as a program in any language would use it."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgpack
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from encoderq import Client, keys
from encoderq.connection import RedisTarget, connect
from encoderq.queues import depths
from encoderq_ops.processes import LocalWorker, PrivateRedis
from tests.support.models import WORKER_PYTHON

ROOT = Path(__file__).parents[2]
# Only a failing test ever waits this long.
PATIENCE_S = 60
WORKER_PROGRAM = (WORKER_PYTHON, "-m", "encoderq_ops")
FAULTY_PROGRAM = (WORKER_PYTHON, "-m", "tests.support.faulty_worker")


def eventually(condition):
    give_up = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01)
    return value


def environment(**more):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **more}


def run_module(module, *arguments, python=sys.executable, **variables):
    command = [python, "-m", module, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment(**variables), check=False
    )


def encoderq(*arguments, **variables):
    python = WORKER_PYTHON if "worker" in arguments[:1] else sys.executable
    return run_module("encoderq_ops", *arguments, python=python, **variables)


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def vectors_in(reply):
    assert reply["status"] == "ok", reply
    tensor = reply["result"]["vectors"]
    return np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def http_get(port, path, **headers):
    """The status and the text, from this machine's own port. The status is 0 if none listens."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return 0, ""
    finally:
        connection.close()


def metrics_of(port):
    """Each of our samples' name, and its labels' names."""
    families = text_string_to_metric_families(http_get(port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return [(x.name, set(x.labels)) for x in samples if x.name.startswith("encoderq_")]


def log_of(worker):
    lines = worker.log.read_text().splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def _is_claiming(client):
    return client["cmd"] == "xreadgroup" and "b" in client["flags"]


def processes_of(worker):
    """The engine's process, and then the fork server's and the front ends', if it has them."""
    import psutil  # the clients' environments lack it

    engine = psutil.Process(worker.process.pid)
    return [engine, *engine.children(recursive=True)]


def survivors(processes):
    """Those that have not ended within the patience. One that nobody has reaped has ended."""
    import psutil

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    with suppress(AssertionError):
        eventually(lambda: not any(map(is_running, processes)))
    return list(filter(is_running, processes))


@contextmanager
def frozen(worker):
    """Whatever is sent meanwhile is still unread at the end. It must be its Redis's only worker."""
    processes = processes_of(worker)
    for process in processes:
        process.suspend()
    try:
        with connect(worker.url) as redis:
            eventually(lambda: not any(map(_is_claiming, redis.client_list())))
        yield
    finally:
        for process in processes:
            process.resume()


class Site(ExitStack):
    def __init__(self, folder, model_folder, *redis_options):
        super().__init__()
        self.folder = folder
        self.model_folder = model_folder
        self.model = Path(model_folder).name
        self.server = self.enter_context(PrivateRedis(folder, *redis_options))
        self.url = self.server.url
        self.redis = self.enter_context(connect(self.url))
        self.client = self.enter_context(Client(self.url, model=self.model))
        self.workers = []

    def new_worker(self, *arguments, faulty=False, model=None, **variables):
        options = {"program": FAULTY_PROGRAM if faulty else WORKER_PROGRAM}
        log = self.folder / f"worker{len(self.workers)}.log"
        served = () if model is False else ("--model", model or self.model_folder)
        arguments = map(str, (*served, *arguments))
        self.workers.append(
            LocalWorker(self.url, log, *arguments, environment=environment(**variables), **options)
        )
        return self.workers[-1]

    def start_worker(self, *arguments, **options):
        worker = self.enter_context(self.new_worker(*arguments, **options))
        # An orderly stop takes seconds. The tests that are about it stop the worker themselves.
        self.callback(lambda: worker.stop(signal.SIGKILL))
        return worker

    def connection(self):
        """An open connection, on which a command can be sent and not waited for."""
        connection = RedisTarget(self.url).connection()
        connection.connect()
        self.callback(connection.disconnect)
        return connection

    def celery(self, *arguments):
        return run_module("celery", "-A", "encoderq.celery", *arguments, ENCODERQ_REDIS=self.url)

    def command(self, *arguments):
        """What a command prints, which must succeed."""
        finished = encoderq(*arguments, "--redis", self.url)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    def stream(self, lane="live"):
        return f"encoderq:requests:{self.model}:{lane}"

    def send_bytes(self, payload, lane="live"):
        return self.redis.xadd(self.stream(lane), {"request": payload})

    def add(self, writes, payload, lane="live", tenant=None):
        """Add a request to a transaction."""
        writes.xadd(self.stream(lane) + (f":{tenant}" if tenant else ""), {"request": payload})
        if tenant:
            writes.sadd(f"encoderq:tenants:{self.model}", tenant)

    def send(self, lane="live", **fields):
        return self.send_many(1, lane, **fields)[0]

    def send_many(self, count, lane="live", tenant=None, within=None, **fields):
        """They are sent at once, or with the transaction `within`."""
        writes = self.redis.pipeline(bool(tenant)) if within is None else within
        names = []
        for _ in range(count):
            request = {"id": uuid.uuid4().hex, "task": "embed", **fields}
            self.add(writes, msgpack.packb(request, unicode_errors="surrogatepass"), lane, tenant)
            names.append(request["id"])
        if within is None:
            writes.execute()
        return names

    def reply(self, name):
        popped = eventually(lambda: self.redis.blpop(f"encoderq:replies:{name}", 1))
        return msgpack.unpackb(popped[1])

    def only_reply(self, name):
        """Also waits for the queues to empty, after which no second reply can come."""
        reply = self.reply(name)
        self.wait_until_drained()
        assert not self.redis.exists(f"encoderq:replies:{name}")
        return reply

    def ask(self, **fields):
        return self.reply(self.send(**fields))

    def cancel(self, **which):
        self.redis.xadd("encoderq:cancels", which)

    def wait_until_heard(self, lane="live"):
        """An invalid request skips the engine, and is answered after all before it was read."""
        assert self.ask(lane=lane, texts=1)["status"] == "error"

    def depth(self, lane="live"):
        return depths(self.redis, [self.model])[self.model, lane]

    def is_claiming(self):
        return any(map(_is_claiming, self.redis.client_list()))

    def wait_until_drained(self):
        eventually(lambda: not any(map(any, depths(self.redis, [self.model]).values())))

    def restart_redis(self, how=signal.SIGKILL):
        self.server.stop(how)
        self.server.start()
        self.server.wait_until_ready()

    def requests_ever(self):
        names = [stream for lane in keys.LANES for stream in keys.streams(self.model, lane)]
        streams = filter(self.redis.exists, names)
        return sum(self.redis.xinfo_stream(stream)["entries-added"] for stream in streams)

    def now_ms(self):
        seconds, micros = self.redis.time()
        return seconds * 1000 + micros / 1000

    def let_pass(self, milliseconds):
        until = self.now_ms() + milliseconds
        eventually(lambda: self.now_ms() > until)

    def launched(self):
        return [text.decode() for text in self.redis.lrange("test:launched", 0, -1)]

    def wait_until_launched(self, text):
        eventually(lambda: text in self.launched())

    def release(self):
        self.redis.rpush("test:release", 1)
