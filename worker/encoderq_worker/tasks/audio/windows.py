"""Cuts decoded audio into the windows that a model hears, and tells those that hold no speech."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.tasks.audio.decode import FULL_SCALE, Wave, rounded

Samples = NDArray[np.int16]

# Speech that is fainter than this suffers from being rounded to 16 bits.
_LEAST_LEVEL = 1 / 1024
_MOST_GAIN = 256
# A window ends at the quietest moment in the last part of it, so that no word is cut in two.
_SEARCHED_SHARE = 1 / 4
# In samples: 0.2 s at 16 kHz.
_MOMENT = 3200
_DITHER = 1
# In steps of 5 Hz, from 100 Hz to 4 kHz.
_BAND_EDGES = (20, 100, 200, 400, 800)
# A steady sound's loudest moment has less than this many times the power of its usual one.
_STEADY = 2.0
# One word between two silences may be steady too.
_LEAST_STEADY_MOMENTS = 10


def windows(parts: Iterator[Wave], most: int) -> Iterator[Samples | None]:
    """Covers all samples, end to end. None comes between, so that the caller can give up."""
    held: list[Wave] = []
    count = 0
    for part in parts:
        held.append(part)
        count += len(part)
        while count > most:
            wave = np.concatenate(held)
            end = _quietest(wave[:most])
            yield _levelled(wave[:end])
            held, count = [wave[end:]], count - end
        yield None
    if count:
        yield _levelled(np.concatenate(held))


def is_silent(samples: Samples) -> bool:
    """Whether a window is empty, or as steady in every band as hiss and hum are. Speech is not."""
    moments = np.pad(samples, (0, -len(samples) % _MOMENT), "edge").reshape(-1, _MOMENT)
    moments = moments[moments.std(axis=1) > _DITHER]
    if len(moments) < _LEAST_STEADY_MOMENTS:
        return not len(moments)
    power = abs(np.fft.rfft(moments * np.hanning(_MOMENT))) ** 2 + _MOMENT * _DITHER
    bands = np.add.reduceat(power, _BAND_EDGES, axis=1)[:, :-1]
    return bool((bands.max(axis=0) < _STEADY * np.median(bands, axis=0)).all())


def _levelled(wave: Wave) -> Samples:
    """Convert to 16 bits, scaling only what is too loud, or faint and too fine, for them."""
    # Not the peak, which a click would set.
    level = max(float(np.quantile(abs(wave), 0.999)), _LEAST_LEVEL / _MOST_GAIN)
    # Raising what 16 bits hold exactly gains nothing, and makes words of a silent line's crackle.
    least = 0 if np.array_equal(wave, rounded(wave)) else _LEAST_LEVEL
    scaled = wave * (FULL_SCALE * np.clip(level, least, 1) / level)
    return np.asarray(np.rint(scaled).clip(-FULL_SCALE, FULL_SCALE - 1), np.int16)


def _quietest(wave: Wave) -> int:
    start = len(wave) - int(_SEARCHED_SHARE * len(wave))
    energy = np.square(wave[start:], dtype=np.float64).cumsum()
    return start + int((energy[_MOMENT:] - energy[:-_MOMENT]).argmin()) + _MOMENT // 2
