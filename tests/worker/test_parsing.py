"""Whatever comes in by either protocol, it is read or refused, and the refusal can be written."""

import base64
import json

import msgpack
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from encoderq_worker.broker.streams import Origin
from encoderq_worker.core.config import WorkerConfig
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.frontend.protocols.celery.protocol import CeleryProtocol
from encoderq_worker.frontend.protocols.native import NativeProtocol
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.spec import ModelSpec
from tests.support.celery_side import message

TEXT = st.text(st.characters(), max_size=8)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | TEXT
FIELDS = """texts input_ids prompt prompt_name normalize dimensions dtype overflow allotted_ms job
reply_to traceparent v id task query top_k"""
HEADERS = """task id eta expires timelimit group group_index root_id parent_id stamps ignore_result
compression traceparent"""
WORDS = """embed encode int8 chunk 2030-01-01T00:00:00 0001-01-01T00:00:00+23:59 base64
application/x-gzip application/x-msgpack encoderq.encode datetime bytes decimal uuid"""
KEYS = st.sampled_from(["task", "options", "__type__", "__value__", "body_encoding"]) | TEXT


def values(leaves):
    leaves |= st.sampled_from(WORDS.split())
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
    )


def changes(names, leaves=SCALARS):
    return st.dictionaries(st.sampled_from(names.split()), values(leaves), max_size=2)


@st.composite
def damaged(draw, whole):
    payload = draw(whole)
    start = draw(st.integers(0, len(payload)))
    end = draw(st.sampled_from([start, start + 1, len(payload)]))
    return payload[:start] + draw(st.binary(max_size=3)) + payload[end:]


def packed(value):
    return msgpack.packb(value, unicode_errors="surrogatepass")


@st.composite
def envelopes(draw):
    part = draw(st.sampled_from(["kwargs", "workflow", "headers", "outer", "body"]))

    def changed(name, names):
        return draw(changes(names)) if part == name else {}

    kwargs = {"texts": ["a"], **changed("kwargs", FIELDS)}
    body = [[], kwargs, changed("workflow", "callbacks errbacks chain chord")]
    body = draw(values(SCALARS)) if part == "body" else body
    made = message("a", body=json.dumps(body).encode(), headers=changed("headers", HEADERS))
    if draw(st.booleans()):
        made["content-type"] = "application/x-msgpack"
        made["body"] = base64.b64encode(packed(body)).decode()
    return json.dumps(made | changed("outer", "body content-type headers properties")).encode()


REQUESTS = changes(FIELDS, SCALARS | st.binary(max_size=4)).map(
    lambda changed: packed({"id": "a", "task": "embed", "texts": ["a"], **changed})
)


@pytest.fixture(scope="module")
def spec(tiny):
    return ModelSpec.load(tiny)


def check(protocol, entry):
    request = Request(Origin("stream", "1-0"), "tiny", "live", 0, 1_800_000_000_000)
    try:
        protocol.read(request, entry)
    except RequestFailure as fault:
        request.end(fault)
    if request.failure:
        assert request.failure.code in ("invalid_request", "unsupported", "too_large")
        assert len(request.failure.message) < 400
    if request.has_ended:
        if request.id:
            outcome = protocol.outcome(request)
            assert outcome.body or outcome.key == ""
            msgspec.msgpack.encode(outcome)
    else:
        assert request.id
        assert request.params
        assert request.deadline_ms > 0
        request.id.encode()
    protocol.identify(Request(request.origin, "tiny", "live", 0, 0), entry)


@given(REQUESTS | damaged(REQUESTS) | st.binary())
def test_the_native_protocol(spec, payload):
    check(NativeProtocol(spec, WorkerConfig()), {b"request": payload})


@given(envelopes() | damaged(envelopes()) | st.binary(), st.sampled_from(["json", "msgpack"]))
def test_the_celery_protocol(spec, payload, serializer):
    check(CeleryProtocol(spec, WorkerConfig(result_serializer=serializer)), {b"envelope": payload})
