"""Another team's Celery app: default settings, JSON only, and no import of encoderq."""

import os
import sys

import redis
from celery import Celery


def make_app(broker, backend=None):
    app = Celery("theirs", broker=broker, backend=backend or broker, set_as_current=False)
    notes = redis.Redis.from_url(broker)

    @app.task(name="theirs.echo", shared=False)
    def echo(value):
        return value

    @app.task(name="theirs.split", shared=False)
    def split(sentence):
        return sentence.split()

    @app.task(name="theirs.note", shared=False)
    def note(value, key):
        notes.rpush(key, value if isinstance(value, str) else len(value["vectors"]))

    @app.task(name="theirs.imports_encoderq", shared=False)
    def imports_encoderq():
        return any(name.startswith("encoderq") for name in sys.modules)

    return app


if __name__ == "__main__":
    # Not by the `celery` command, which would load our `revoke`, since we are installed here.
    options = {"pool": "solo", "hostname": "theirs@local", "loglevel": "INFO"}
    make_app(os.environ["BROKER"]).Worker(queues=["celery", "side"], **options).start()
