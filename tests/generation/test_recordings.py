"""`encoderq run transcribe`."""

from itertools import pairwise

import numpy as np
import pysubs2
import pytest

from tests.reference.generation import WHISPER
from tests.support.models import source
from tests.support.runs import names_in, rows_of, run, save
from tests.support.site import Site
from tests.support.speech import RATE, RIVER, file_of, ringing, silence, spoken, video_of


@pytest.fixture(scope="module")
def site(tmp_path_factory, backend):
    with Site(tmp_path_factory.mktemp("whisper"), source(WHISPER)) as site:
        site.start_worker("--backend", backend, "--max-audio-s", 120)
        yield site


@pytest.mark.parametrize("kind", ["srt", "vtt"])
@pytest.mark.slow
def test_a_video_gets_subtitles_beside_it(site, tmp_path, kind):
    save(tmp_path / "film.mkv", video_of(spoken(RIVER), "matroska", "ac3", delay_s=45))
    save(tmp_path / "broken.mp3", b"not audio")
    save(tmp_path / "empty.wav", b"")
    said = run(site, "transcribe", tmp_path, "--out", tmp_path, "--format", kind, status=1)
    assert "broken.mp3: audio cannot be decoded" in said
    assert [x for x in names_in(tmp_path) if x.endswith(kind)] == [f"empty.{kind}", f"film.{kind}"]
    (cue,) = pysubs2.load(tmp_path / f"film.{kind}")
    assert cue.text == RIVER
    assert 44_000 < cue.start < 45_500 < cue.end < 49_000


@pytest.mark.slow
def test_a_recording_past_the_workers_limit_is_heard_whole(site, tmp_path):
    turn = np.concatenate([spoken(RIVER), silence(70)])
    samples = np.concatenate([ringing(29), silence(31), *[turn] * 4])
    file = save(tmp_path / "long.flac", file_of(samples, "flac", "flac", 8000))
    run(site, "transcribe", file, "--out", tmp_path / "out", "--timestamps")
    (row,) = rows_of(tmp_path / "out" / "long.parquet")
    assert (row["text"], row["language"]) == (" ".join([RIVER] * 4), "en")
    assert row["duration"] == pytest.approx(len(samples) / RATE, abs=0.01)
    for number, segment in enumerate(row["segments"]):
        said_by = 60 + (number * len(turn) + len(spoken(RIVER))) / RATE
        assert segment["end"] == pytest.approx(said_by, abs=1.5)
    assert all(a["start"] < a["end"] <= b["start"] for a, b in pairwise(row["segments"]))
