"""One real worker with both kinds of decoder, by both protocols and the clients."""

import io

import numpy as np
import pysubs2
import pytest

from encoderq import AsyncClient, Cancelled, Client, RequestError, Segment, TimedOut
from tests.reference.generation import PROMPTS, T5, WHISPER, recorded
from tests.support.celery_side import Theirs
from tests.support.gateway import LocalGateway, form
from tests.support.models import source
from tests.support.site import Site, code_blocks, eventually
from tests.support.speech import RATE, RIVER, TRAIN, file_of, hiss, silence, spoken

GERMAN = PROMPTS[2][0], recorded(T5)[2]["text"]


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_t5, backend):
    with Site(tmp_path_factory.mktemp("decoders"), source(T5)) as site:
        more = ["--model", source(WHISPER), "--model", tiny_t5]
        site.start_worker(*more, "--backend", backend, "--max-audio-s", 70, "--decoder-slots", 4)
        site.whisper = site.enter_context(Client(site.url, model="whisper-tiny"))
        yield site


def test_the_native_protocol_generates(site):
    reply = site.ask(task="generate", texts=GERMAN[0], lookahead=False)
    count = len(recorded(T5)[2]["ids"])
    assert reply["result"] == {
        "texts": [GERMAN[1]],
        "finish_reasons": ["end_id"],
        "tokens": [count],
        "steps": [count],
        "truncated": [False],
    }
    assert site.client.generate([]).texts == []


def test_an_open_file_is_refused_with_the_way_out(site):
    with pytest.raises(TypeError, match=r"pass file\.read"):
        site.whisper.transcribe(io.BytesIO(b"RIFF"))


def test_the_celery_protocol_generates_and_transcribes(site):
    seconds = round(len(spoken(RIVER)) / RATE, 3)
    with Theirs(site) as theirs:
        send = theirs.app.send_task
        written = send("encoderq.generate", [[GERMAN[0]]], queue="encoderq.t5-small")
        heard = send("encoderq.transcribe", [file_of(spoken(RIVER))], queue="encoderq.whisper-tiny")
        assert written.get(timeout=60)["texts"] == [GERMAN[1]]
        assert heard.get(timeout=60) == {"text": RIVER, "language": "en", "duration": seconds}


async def test_the_async_client_sends_a_path_and_features(site, tmp_path):
    path = tmp_path / "river.m4a"
    path.write_bytes(file_of(spoken(RIVER), "ipod", "aac", 44100, "stereo"))
    async with AsyncClient(site.url, model="whisper-tiny") as client:
        assert (await client.transcribe(path)).text == RIVER
        encoded = await client.encode(input_features=np.zeros((1, 80, 3000)), dtype="float16")
    assert (encoded.hidden.shape, encoded.hidden.dtype) == ((1500, 384), np.float16)


def test_long_audio_is_heard_whole_and_noise_does_not_set_its_language(site):
    # The first sentence lies across the second multiple of 30 seconds.
    parts = [hiss(20, 0.1), silence(38.5), spoken(RIVER), silence(1), spoken(TRAIN)]
    result = site.whisper.transcribe(file_of(np.concatenate(parts), "flac", "flac", 48000))
    assert result.text.startswith(f"{RIVER} The night train")
    assert result.language == "en"


def test_speech_in_two_windows_is_joined(site):
    parts = [spoken(RIVER), silence(28), spoken(RIVER)]
    assert site.whisper.transcribe(file_of(np.concatenate(parts))).text == f"{RIVER} {RIVER}"


@pytest.mark.slow
def test_times_rise_across_windows_and_the_gateway_writes_them_as_subtitles(site):
    file = file_of(np.concatenate([spoken(RIVER), silence(28), spoken(RIVER)]))
    first, second = segments = site.whisper.transcribe(file, timestamps=True).segments
    assert first.start < first.end < 29.5 < second.start < 31 < second.end
    with LocalGateway(site) as gateway:
        answer = gateway.post("/v1/audio/transcriptions", **form(file, response_format="vtt"))
        verbose = gateway.post(
            "/v1/audio/translations", **form(file, response_format="verbose_json")
        )
    cues = pysubs2.SSAFile.from_string(answer.body.decode())
    assert [Segment(x.start / 1000, x.end / 1000, x.text) for x in cues] == segments
    assert (verbose.ok["task"], [x["id"] for x in verbose.ok["segments"]]) == ("translate", [0, 1])


def test_very_faint_speech_is_heard(site):
    assert site.whisper.transcribe(file_of(spoken(RIVER) / 50_000, codec="pcm_f32le")).text == RIVER


@pytest.mark.parametrize("samples", [silence(65), silence(0.001), hiss(20, 0.01), hiss(1.5, 0.001)])
def test_silence_gives_no_text(site, samples):
    result = site.whisper.transcribe(file_of(samples))
    assert (result.text, result.language) == ("", None)


@pytest.mark.parametrize(
    ("model", "task", "fields", "code", "words"),
    [
        ("whisper-tiny", "transcribe", {"audio": b"hello"}, "invalid_request", "cannot be decoded"),
        ("whisper-tiny", "transcribe", {"file": b"hello"}, "invalid_request", "audio is required"),
        ("whisper-tiny", "transcribe", {"audio": "a.wav"}, "invalid_request", "bytes of a file"),
        ("whisper-tiny", "transcribe", {"audio": b"", "language": "xx"}, "invalid_request", "en, "),
        (
            "whisper-tiny",
            "transcribe",
            {"audio": file_of(silence(71), "flac", "flac")},
            "too_large",
            "70 s",
        ),
        ("whisper-tiny", "generate", {"texts": "a"}, "unsupported", "can do transcribe"),
        ("whisper-tiny", "encode", {"texts": "a"}, "unsupported", "takes input_features"),
        ("whisper-tiny", "encode", {"input_features": [[[1.0]]]}, "invalid_request", "80, 3000"),
        ("whisper-tiny", "encode", {"input_features": {"data": b"1"}}, "invalid_request", "tensor"),
        (
            "whisper-tiny",
            "encode",
            {"input_features": np.full((1, 80, 3000), np.nan)},
            "invalid_request",
            "NaN",
        ),
        ("t5-small", "embed", {"texts": "a"}, "unsupported", "can do generate"),
        ("t5-small", "generate", {"texts": "a", "max_new_tokens": 513}, "invalid_request", "512"),
        ("t5-small", "generate", {"texts": "a " * 600, "overflow": "error"}, "too_large", "512"),
    ],
)
def test_bad_input_is_named(site, model, task, fields, code, words):
    with pytest.raises(RequestError, match=words) as raised:
        site.client.submit(task, model=model, **fields).get(timeout=60)
    assert raised.value.code == code


def test_a_request_can_end_in_mid_generation(site):
    endless = {"model": "tiny-t5", "texts": ["a"] * 8000, "max_new_tokens": 512}
    doomed = site.client.submit("generate", **endless)
    eventually(lambda: site.redis.xpending("encoderq:requests:tiny-t5:live", "encoderq")["pending"])
    # Requests are admitted in order, so this one's answer shows that the other is running.
    before = site.client.generate("mate", model="tiny-t5", max_new_tokens=30).texts
    doomed.cancel()
    with pytest.raises(Cancelled):
        doomed.get(timeout=60)
    late = site.client.submit("generate", allotted_ms=300, **endless)
    with pytest.raises(TimedOut):
        late.get(timeout=60)
    assert site.client.generate("mate", model="tiny-t5", max_new_tokens=30).texts == before


def test_the_manuals_examples_run(site, tmp_path, monkeypatch, capsys):
    (tmp_path / "meeting.m4a").write_bytes(file_of(spoken(RIVER), "ipod", "aac"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENCODERQ_REDIS", site.url)
    exec("\n".join(code_blocks("docs/generation.md", "python")), {})
    assert RIVER in capsys.readouterr().out
