"""What was sent, against what was answered.

Answers are read from Redis's append-only file, which has every write that Redis ever kept. So a
second answer shows even if it replaced the first.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import hiredis
import msgpack
import numpy as np

from encoderq_worker.backends.check import cosines
from tests.support.models import expected_vectors
from tests.support.site import vectors_in

REPLIES, RESULTS = b"encoderq:replies:", b"celery-task-meta-"
_STAGED = b"encoderq:staged:"
_STATUSES = {"SUCCESS": "ok", "REVOKED": "cancelled", "TimeLimitExceeded": "timed_out"}
_CHECKED_AT_ONCE = 256


@dataclass
class Sent:
    key: bytes
    texts: list[str]
    #: The statuses that would be right.
    may: set[str]
    #: In a workflow, the requests that it waits for. It must fail if any of them does.
    after: list["Sent"] = field(default_factory=list)
    status: str | None = None


def answers_in(folder):
    """Every reply and result that was written, by its key."""
    answers, reader, staged = defaultdict(list), hiredis.Reader(), {}
    for path in sorted(folder.glob("appendonlydir/*.incr.aof")):
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                reader.feed(chunk)
                while command := reader.gets():
                    name = command[0].upper()
                    if name in (b"RPUSH", b"SET") and command[1].startswith((REPLIES, RESULTS)):
                        answers[command[1]] += command[2 : None if name == b"RPUSH" else 3]
                    elif name == b"RPUSH" and command[1].startswith(_STAGED):
                        staged[command[1]] = command[2:]
                    elif name == b"RENAMENX":
                        answers[command[2]] += staged.pop(command[1])
    return answers


def audit(sent, answers, model_folder):
    """Counts of statuses, and of what is wrong."""
    wrong, texts, vectors = Counter(), [], []
    for request in sent:
        given = answers.get(request.key, [])
        if len(given) != 1:
            wrong["answered twice" if given else "lost"] += 1
            continue
        request.status, rows = _read(request.key, given[0])
        is_stopped = any(earlier.status != "ok" for earlier in request.after)
        if request.status not in ({"cancelled", "error"} if is_stopped else request.may):
            wrong[f"{request.status} without cause"] += 1
        elif request.status == "ok" and len(rows) != len(request.texts):
            wrong["wrong vector"] += 1
        elif request.status == "ok":
            texts += request.texts
            vectors += list(rows)
    wrong["answered but never sent"] = len(answers.keys() - {request.key for request in sent})
    for first in range(0, len(texts), _CHECKED_AT_ONCE):
        some = slice(first, first + _CHECKED_AT_ONCE)
        agreement = cosines(np.array(vectors[some]), expected_vectors(model_folder, texts[some]))
        wrong["wrong vector"] += int((~(agreement > 0.9999)).sum())
    return dict(Counter(request.status for request in sent)), dict(+wrong)


def _read(key, answer):
    if key.startswith(REPLIES):
        reply = msgpack.unpackb(answer)
        return reply["status"], vectors_in(reply) if reply["status"] == "ok" else None
    meta = json.loads(answer)
    kind = meta["result"]["exc_type"] if meta["status"] == "FAILURE" else meta["status"]
    return _STATUSES.get(kind, "error"), meta["result"].get("vectors")
