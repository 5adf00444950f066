"""Bodies that are too large, too deep, or not what they should be."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from encoderq_gateway import bodies
from encoderq_gateway.errors import HttpError
from tests.support.gateway import answer_on, form
from tests.support.models import assert_vectors_of

TOO_LARGE = (413, "too_large", None)


def begin(gateway, *header):
    connection = gateway.connect()
    connection.putrequest("POST", "/embed")
    connection.putheader(*header)
    connection.endheaders()
    return connection


def test_a_large_body_is_refused_before_it_is_sent(gateway):
    assert answer_on(begin(gateway, "content-length", 1 << 40)).error == TOO_LARGE


@pytest.mark.parametrize(
    "start",
    [b'"' + b"a" * (4 << 20), b"[" * 100_000, b"[" + b"1," * 1_500_000],
    ids=["bytes", "depth", "values"],
)
def test_a_body_with_no_length_is_refused_before_its_end(gateway, start):
    connection = begin(gateway, "transfer-encoding", "chunked")
    connection.send(b"%x\r\n%s\r\n" % (len(start), start) * (1 + start.endswith(b",")))
    assert answer_on(connection).error == TOO_LARGE


@given(st.integers(1, 40), st.text('[]{}"\\,a', max_size=80))
def test_depth_counts_only_brackets_outside_texts(depth, text):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    try:
        bodies._check_structure(bytearray(json.dumps(value).encode()))
    except HttpError:
        assert depth > bodies.MAX_DEPTH
    else:
        assert depth <= bodies.MAX_DEPTH


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{'inputs': 'a'}", b'{"inputs": "caf\xe9"}', '{"inputs": "a"}'.encode("utf-16")],
)
def test_what_is_not_a_request_in_utf8_is_400(gateway, body):
    assert gateway.post("/embed", body).error[:2] == (400, "invalid_request")


def test_json_as_curl_and_windows_send_it_is_read(gateway, tiny):
    body, kind = b'\xef\xbb\xbf{"texts":\r\n["a"]}\r\n', "application/x-www-form-urlencoded"
    answer = gateway.post("/tasks/embed", body, content_type=kind).ok
    assert_vectors_of(tiny, ["a"], answer["result"]["vectors"])


def test_a_url_is_never_a_file(gateway):
    answer = gateway.post("/v1/audio/transcriptions", {"file": gateway.url})
    assert "multipart/form-data" in answer.json["error"]["message"]
    assert gateway.post("/tasks/transcribe", {"audio": gateway.url}).status == 400


@pytest.mark.parametrize(
    "fields", [{"timestamp_granularities[]": "word"}, {"prompt": "a"}, {"stream": "true"}]
)
def test_what_a_transcription_cannot_do_is_refused(gateway, fields):
    answer = gateway.post("/v1/audio/transcriptions", **form(b"RIFF", **fields))
    assert answer.error == (400, "unsupported", None)
