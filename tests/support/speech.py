"""Speech for tests, made as they run by a small text-to-speech model, and audio files of it."""

import io
import json
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download

from tests.support.models import source

RATE = 16_000
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

# The voice reads phonemes.
SENTENCES = {
    "The night train leaves the station at seven.": "ðə nˈaɪt tɹˈeɪn lˈiːvz ðə stˈeɪʃən æt sˈɛvən.",
    "Please bring a warm coat and some water.": "plˈiːz bɹˈɪŋ ɐ wˈɔːɹm kˈoʊt ænd sˌʌm wˈɔːɾɚ.",
    "We will cross the river in the morning.": "wiː wɪl kɹˈɔs ðə ɹˈɪvɚɹ ɪnðə mˈɔːɹnɪŋ.",
}
TRAIN, COAT, RIVER = SENTENCES


@cache
def _voice():
    repository, name = _VOICE
    if (folder := source(repository)) == repository:
        folder = snapshot_download(repository, allow_patterns=[name, f"{name}.json"])
    config = json.loads(Path(folder, f"{name}.json").read_bytes())
    return config, onnxruntime.InferenceSession(Path(folder, name))


@cache
def spoken(sentence):
    """Samples at `RATE`. With the voice's noise turned off, they are the same each time."""
    config, session = _voice()
    ids = [config["phoneme_id_map"][x][0] for x in "_".join(f"^{SENTENCES[sentence]}$")]
    inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1.1, 0])}
    samples = session.run(None, {name: np.asarray(x) for name, x in inputs.items()})[0].ravel()
    return resampled(0.5 * samples / abs(samples).max(), config["audio"]["sample_rate"], RATE)


def resampled(samples, rate, new_rate):
    count = round(len(samples) * new_rate / rate)
    return np.float32(np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples))


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def hiss(seconds, level):
    return np.float32(np.random.RandomState(0).normal(0, level, round(seconds * RATE)))


def ringing(seconds):
    """As a telephone rings: 425 Hz for a second in every five."""
    times = np.arange(round(seconds * RATE)) / RATE
    return np.float32(0.3 * np.sin(2 * np.pi * 425 * times) * (times % 5 < 1))


def music(seconds):
    """Plucked notes of a pentatonic scale, three a second."""
    rng, times = np.random.RandomState(0), np.arange(RATE) / RATE
    samples = silence(seconds + 1)
    for start in range(0, round(seconds * RATE), RATE // 3):
        pitch = 220 * 2 ** (rng.choice([0, 2, 4, 7, 9, 12]) / 12)
        note = sum(np.sin(2 * np.pi * pitch * n * times) / n**1.5 for n in range(1, 6))
        samples[start : start + RATE] += 0.15 * note * np.exp(-4 * times)
    return samples[: round(seconds * RATE)]


def by_telephone(samples):
    return file_of(samples + hiss(len(samples) / RATE, 0.002), "wav", "pcm_mulaw", 8000)


def video_of(samples, container, codec, delay_s=0):
    """The bytes of a small black film, whose sound starts `delay_s` after its picture."""
    sound = av.AudioFrame.from_ndarray(resampled(samples, RATE, 48_000)[None], "flt", "mono")
    sound.sample_rate, sound.time_base, sound.pts = 48_000, Fraction(1, 48_000), delay_s * 48_000
    with av.open(file := io.BytesIO(), "w", container) as output:
        pictures = output.add_stream("mpeg4", 5, width=32, height=32)
        track = output.add_stream(codec, 48_000, layout="mono")
        for _ in range(5 * (delay_s + len(samples) // RATE + 1)):
            output.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        output.mux([*pictures.encode(None), *track.encode(sound), *track.encode(None)])
    return file.getvalue()


def file_of(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    """The bytes of an audio file, with `samples` in every channel."""
    samples = samples if rate == RATE else resampled(samples, RATE, rate)
    channels = av.AudioLayout(layout).nb_channels
    frame = av.AudioFrame.from_ndarray(np.repeat(samples, channels)[None], "flt", layout)
    frame.sample_rate = rate
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
