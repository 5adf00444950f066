"""What a window's samples alone tell about whether it holds speech."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq.audio import MOMENT, SAMPLE_RATE, Samples

_DITHER = 1
# In steps of 5 Hz, from 100 Hz to 4 kHz.
_BAND_EDGES = (20, 100, 200, 400, 800)
# A steady sound's loudest moment has less than this many times the power of its usual one.
_STEADY = 2.0
# One word between two silences may be steady too.
_LEAST_STEADY_MOMENTS = 10
# A moment sounds if it has this share of the loudest one's level.
_SOUNDING = 0.05
_LONG_SILENCE_S = 2.0
# A telephone's signals have one or two tones. Those that start or stop spread over 100 Hz.
_TONES, _TONE_STEPS, _TONE_SHARE = 2, 10, 0.99


def is_silent(samples: Samples) -> bool:
    """Whether a window is empty, or as steady in every band as hiss and hum are. Speech is not."""
    moments = _moments(samples)
    moments = moments[moments.std(axis=1) > _DITHER]
    if len(moments) < _LEAST_STEADY_MOMENTS:
        return not len(moments)
    power = _power(moments) + MOMENT * _DITHER
    bands = np.add.reduceat(power, _BAND_EDGES, axis=1)[:, :-1]
    return bool((bands.max(axis=0) < _STEADY * np.median(bands, axis=0)).all())


def sounding_s(samples: Samples) -> float:
    """For how long there is more than the background."""
    return len(_sounding(samples)) * MOMENT / SAMPLE_RATE


def start_of_sound(samples: Samples, start_s: float, end_s: float) -> float:
    """A segment's start, moved past any long silence in which Whisper has put it."""
    span = samples[round(start_s * SAMPLE_RATE) : round(end_s * SAMPLE_RATE)]
    levels = _moments(span).std(axis=1) if len(span) else np.zeros(1)
    silent_s = (int((levels > _SOUNDING * levels.max()).argmax()) - 1) * MOMENT / SAMPLE_RATE
    return start_s + silent_s if silent_s > _LONG_SILENCE_S else start_s


def is_tones(samples: Samples) -> bool:
    """Whether all that sounds is pure tones, as a telephone's ringing and busy signals are."""
    power = _power(_sounding(samples))
    whole, steps = power.sum(axis=1), np.arange(power.shape[1])
    for _ in range(_TONES):
        power[abs(steps - power.argmax(axis=1, keepdims=True)) <= _TONE_STEPS] = 0
    return bool(len(whole) > 2 and power.sum() < (1 - _TONE_SHARE) * whole.sum())


def _moments(samples: Samples) -> Samples:
    return np.pad(samples, (0, -len(samples) % MOMENT), "edge").reshape(-1, MOMENT)


def _sounding(samples: Samples) -> Samples:
    levels = (moments := _moments(samples)).std(axis=1)
    return np.asarray(moments[levels > _SOUNDING * levels.max()])


def _power(moments: Samples) -> NDArray[Any]:
    return np.asarray(abs(np.fft.rfft(moments * np.hanning(MOMENT))) ** 2)
