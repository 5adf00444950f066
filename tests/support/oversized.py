"""A request past each default limit, in each protocol, with the words its refusal must have."""

import json
import resource
import zlib

import msgpack

from tests.support.celery_side import message, push, state

MIB = 1 << 20
MEMORY_CAP = 1536 * MIB
_NESTED = "nested"


def cases():
    """A name, the fields, and the words."""
    yield "request bytes", {"texts": ["a" * MIB] * 33}, "--max-request-bytes"
    yield "texts", {"texts": ["a"] * 8193}, "--max-texts"
    yield "millions of texts", {"texts": [""] * 5_000_000}, ""
    yield "millions of lists", {"texts": [[[]] * 2000] * 2000}, "values"
    yield "text length", {"texts": ["a", "!" * 4_000_001]}, "--max-text-chars"
    yield "nesting", {"texts": _NESTED}, "nested"
    yield "reply size", {"task": "encode", "texts": ["a " * 256] * 4096}, "--max-reply-bytes"


def cap_memory(worker):
    resource.prlimit(worker.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def plain(name, fields):
    packed = msgpack.packb({"id": name, "task": "embed", **fields})
    return packed.replace(msgpack.packb(_NESTED), b"\x91" * 1_000_000 + b"\x90")


def envelope(name, fields):
    kwargs = fields.copy()
    headers = {"task": f"encoderq.{kwargs.pop('task', 'embed')}"}
    body = json.dumps([[], kwargs, {}]).replace(f'"{_NESTED}"', "[" * 100_000 + "]" * 100_000)
    return json.dumps(message(name, body=body.encode(), headers=headers)).encode()


def refusal_at_native_protocol(site, name, payload):
    site.send_bytes(payload)
    error = site.reply(name)["error"]
    return error["code"], error["message"]


def refusal_at_celery_protocol(site, name, payload):
    push(site, payload)
    text, code, _ = state(site, name)["result"]["exc_message"]
    return code, text


def inflating(name):
    """A small message whose body would be 512 MiB."""
    packer = zlib.compressobj(1)
    body = b"".join(packer.compress(bytes(MIB)) for _ in range(512)) + packer.flush()
    headers = {"compression": "application/x-gzip"}
    return json.dumps(message(name, body=body, headers=headers)).encode()


PROTOCOLS = {
    "plain": (plain, refusal_at_native_protocol),
    "celery": (envelope, refusal_at_celery_protocol),
}
