"""The other side of the Celery protocol: a stock worker, and messages written by hand."""

import base64
import json
import sys
import uuid

from encoderq_ops.processes import Child
from tests.support.site import PATIENCE_S, environment, eventually
from tests.support.their_app import make_app


class TheirWorker(Child):
    def __init__(self, site):
        command = [sys.executable, "-m", "tests.support.their_app"]
        super().__init__(command, site.folder / "theirs.log", environment(BROKER=site.url))

    def is_ready(self):
        return "theirs@local ready" in self.log.read_text()


class Theirs:
    """A stock app that sends to a site."""

    def __init__(self, site, backend=None):
        self.app = make_app(site.url, backend)
        self.queue = f"encoderq.{site.model}"

    def embed(self, *args, **kwargs):
        return self.app.signature("encoderq.embed", args, kwargs, queue=self.queue)

    def task(self, name, *args, **options):
        return self.app.signature(f"theirs.{name}", args, **options)

    def close(self):
        """Results that outlive their Redis would try to reconnect, for long, when collected."""
        self.app.backend.result_consumer.stop()
        self.app.backend.remove_pending_result = lambda result: result
        self.app.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def value(result, **options):
    return result.get(timeout=PATIENCE_S, **options)


def message(task_id=None, kwargs=None, *, body=None, workflow=None, headers=None, **outer):
    """A task message as kombu writes it, many times faster."""
    task_id = task_id or uuid.uuid4().hex
    body = json.dumps([[], kwargs, workflow or {}]).encode() if body is None else body
    return {
        "body": base64.b64encode(body).decode(),
        "content-encoding": "utf-8",
        "content-type": "application/json",
        "headers": {"task": "encoderq.embed", "id": task_id, **(headers or {})},
        "properties": {"correlation_id": task_id, "body_encoding": "base64"},
        **outer,
    }


def push(site, *messages):
    packed = [each if isinstance(each, bytes) else json.dumps(each) for each in messages]
    site.redis.lpush(f"encoderq.{site.model}", *packed)


def state(site, task_id):
    return json.loads(eventually(lambda: site.redis.get(f"celery-task-meta-{task_id}")))
