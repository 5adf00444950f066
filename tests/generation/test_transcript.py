"""Loops, noise and the language: with whisper-tiny, and with outputs that are made up."""

import numpy as np
import pytest

from encoderq_worker import ModelSpec
from encoderq_worker.core.errors import cancelled
from encoderq_worker.engine.request import Generated
from encoderq_worker.tasks.speech.clip import Clip
from encoderq_worker.tasks.speech.transcript import Transcript
from tests.reference.generation import WHISPER
from tests.support import speech
from tests.support.generating import Rig, ids_of
from tests.support.models import source
from tests.support.speech import RATE, RIVER, SENTENCES, by_telephone, file_of, silence, spoken


@pytest.fixture
def rig(backend):
    return Rig(source(WHISPER), backend)


@pytest.mark.parametrize("timestamps", [False, True])
@pytest.mark.parametrize("waiting", [speech.ringing, speech.music])
@pytest.mark.slow_variants
def test_a_wait_on_the_telephone_gives_no_words_and_no_language(rig, waiting, timestamps):
    said = [part for each in SENTENCES for part in (spoken(each), silence(0.3))]
    file = by_telephone(np.concatenate([waiting(40), *said]))
    result = rig.run("transcribe", audio=file, timestamps=timestamps).result()
    assert result["language"] == "en"
    assert len(result["text"].split()) == pytest.approx(len(" ".join(SENTENCES).split()), abs=2)


@pytest.mark.slow
def test_speech_that_really_repeats_is_kept(rig):
    file = file_of(np.concatenate([spoken(RIVER), silence(0.3)] * 8))
    request = rig.run("transcribe", audio=file)
    assert len(request.output.lengths) == 1, "it was heard again"
    assert request.result()["text"] == rig.tokenizer.decode(*ids_of(request)).strip()
    assert request.result()["text"].count(RIVER) >= 6


def test_a_cancel_between_two_rounds_ends_the_request(rig, monkeypatch):
    request = rig.submit("transcribe", audio=file_of(spoken(RIVER)[:4000]))
    monkeypatch.setattr(rig.client._engines, "terminate", lambda *_: None)  # it comes too late
    monkeypatch.setattr(request.params, "next_round", lambda last, _output: last)
    rig.client.abort([request], cancelled())
    rig.finish(request)
    assert request.status == "cancelled"


@pytest.fixture(scope="module")
def model():
    return ModelSpec.load(source(WHISPER)).architecture


def transcript_of(model, windows):
    transcript = Transcript(model, None)
    samples = np.int16(32767 * np.resize(spoken(RIVER), 24 * RATE))
    transcript.to_hear = [Clip(n * len(samples), samples) for n in range(windows)]
    return transcript


def wrote(model, language, tokens, sureness=0.99, each=-0.2, ends=True):
    ids = [model.languages[language], *model.prompt(), *tokens, *[model.search.end_id] * ends]
    return Generated(ids, 0, each * len(tokens), sureness)


def words_of(transcript):
    assert not transcript.to_hear
    return [token for passage in transcript.passages for token in passage.words]


def test_unsure_speech_is_kept_and_sets_the_language_for_later_windows(model):
    transcript = transcript_of(model, 2)
    first = wrote(model, "hr", range(60), sureness=0.35, each=-1.5)
    transcript.take([first, wrote(model, "bs", range(100, 160))])
    assert [clip.start for clip in transcript.to_hear] == [24 * RATE]
    assert transcript.language_id == model.languages["hr"]
    transcript.take([wrote(model, "hr", range(60, 120))])
    assert words_of(transcript) == [*range(120)]


def test_speech_that_loops_is_heard_in_parts_and_a_loop_that_stays_is_cut_off(model):
    transcript, loop = transcript_of(model, 1), [1, 2, 3, *[4, 5] * 220]
    transcript.take([wrote(model, "en", loop, ends=False)])
    clips = transcript.to_hear
    assert [x.start for x in clips] == [0, *np.cumsum([len(x.samples) for x in clips[:-1]])]
    assert sum(clip.seconds for clip in clips) == pytest.approx(24)
    others = [wrote(model, "en", range(10, 40))] * (len(clips) - 1)
    transcript.take([wrote(model, "en", loop, ends=False), *others])
    assert words_of(transcript) == [1, 2, 3, 4, 5, *[*range(10, 40)] * len(others)]


def test_a_segment_that_is_left_open_is_heard_again_from_its_start(model):
    transcript, time = transcript_of(model, 1), lambda s: model.first_time_id + 50 * s
    transcript.take([wrote(model, "en", [time(0), *range(60), time(20), time(20)])])
    assert [(x.start, x.seconds) for x in transcript.to_hear] == [(20 * RATE, 4)]
    transcript.take([wrote(model, "en", [time(1), 60, time(3)])])
    assert [each[:3] for each in transcript.passages] == [(0, 20, [*range(60)]), (21, 23, [60])]
