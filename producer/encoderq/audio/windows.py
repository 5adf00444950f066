"""Cuts decoded audio into the windows that a model hears."""

from collections.abc import Iterator

import numpy as np

from encoderq.audio import FULL_SCALE, MOMENT, Samples, Wave, rounded

# Speech that is fainter than this suffers from being rounded to 16 bits.
_LEAST_LEVEL = 1 / 1024
_MOST_GAIN = 256
# A window ends at the quietest moment in the last part of it, so that no word is cut in two.
_SEARCHED_SHARE = 1 / 4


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


def cuts(samples: Samples, most: int) -> list[int]:
    """Where to cut samples into parts of at most `most`, with their start and end."""
    places = [0]
    while len(samples) - places[-1] > most:
        places.append(places[-1] + _quietest(samples[places[-1] :][:most]))
    return [*places, len(samples)]


def _levelled(wave: Wave) -> Samples:
    """Convert to 16 bits, scaling only what is too loud, or faint and too fine, for them."""
    # Not the peak, which a click would set.
    level = max(float(np.quantile(abs(wave), 0.999)), _LEAST_LEVEL / _MOST_GAIN)
    # Raising what 16 bits hold exactly gains nothing, and makes words of a silent line's crackle.
    least = 0 if np.array_equal(wave, rounded(wave)) else _LEAST_LEVEL
    scaled = wave * (FULL_SCALE * np.clip(level, least, 1) / level)
    return np.asarray(np.rint(scaled).clip(-FULL_SCALE, FULL_SCALE - 1), np.int16)


def _quietest(wave: Wave | Samples) -> int:
    start = len(wave) - int(_SEARCHED_SHARE * len(wave))
    energy = np.square(wave[start:], dtype=np.float64).cumsum()
    return start + int((energy[MOMENT:] - energy[:-MOMENT]).argmin()) + MOMENT // 2
