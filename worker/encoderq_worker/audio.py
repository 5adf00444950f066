"""From an audio file's bytes to windows of mono samples, with bounded work and no other input."""

import io
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from encoderq_worker.errors import Fault, invalid

Samples = NDArray[np.int16]

_FORMATS = "WAV, FLAC, MP3, M4A, AAC, Ogg, WebM or AIFF"
_CODECS = ["flac", "mp3float", "mp3", "aac", "alac", "opus", "libopus", "vorbis", "libvorbis"]
_CODECS += [name for name in sorted(av.codecs_available) if name.startswith(("pcm_", "adpcm_"))]
# FFmpeg also knows playlists and scripts, which name files and URLs. Only these containers are
# read, no protocol may be opened, and no picture or video is decoded while it probes.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,mov,aac,ogg,matroska,aiff",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_CODECS),
    "max_streams": "16",
}
# Tags that are not UTF-8 would fail the file in PyAV 18, which is the last for Python 3.11.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__[:3] == "18." else {}
_RATES = range(1000, 768_001)
# Bounds the work, which a high rate and many channels would multiply.
_MOST_VALUES_A_SECOND = 8 * 96_000
# A file that was cut, or has a tag in an odd place, has a packet or two that cannot be decoded.
_MOST_BAD_PACKETS = 2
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


def decode(file: bytes, rate: int, most_s: float) -> Iterator[Samples]:
    """The first audio stream, a little at a time. Its channels are averaged."""
    try:
        container = av.open(io.BytesIO(file), options=_OPTIONS, **_LENIENT_TAGS)
    except (av.FFmpegError, OSError, ValueError):
        raise invalid(f"audio cannot be decoded: it is not a whole file of {_FORMATS}") from None
    with container:
        if not container.streams.audio:
            raise invalid(f"audio cannot be decoded: this {container.format.name} file has none")
        context = container.streams.audio[0].codec_context
        if context is None or context.name not in _CODECS:
            codec = "unknown" if context is None else context.name
            raise Fault("unsupported", f"audio cannot be decoded: its codec is {codec}")
        try:
            yield from _resampled(_bounded(_frames(container), most_s), rate)
        except (av.FFmpegError, OSError, ValueError):
            message = f"audio cannot be decoded: its {context.codec.canonical_name} is damaged"
            raise invalid(message) from None


def windows(parts: Iterator[Samples], most: int) -> Iterator[Samples | None]:
    """Covers all samples, end to end. None comes between, so that the caller can give up."""
    held: list[Samples] = []
    count = 0
    for part in parts:
        held.append(part)
        count += len(part)
        while count > most:
            samples = np.concatenate(held)
            end = _quietest(samples[:most])
            yield samples[:end].copy()
            held, count = [samples[end:]], count - end
        yield None
    if count:
        yield np.concatenate(held)


def is_silent(samples: Samples) -> bool:
    """Whether a window is empty, or as steady in every band as hiss and hum are. Speech is not."""
    moments = np.pad(samples, (0, -len(samples) % _MOMENT), "edge").reshape(-1, _MOMENT)
    moments = moments[moments.std(axis=1) > _DITHER]
    if len(moments) < _LEAST_STEADY_MOMENTS:
        return not len(moments)
    power = abs(np.fft.rfft(moments * np.hanning(_MOMENT))) ** 2 + _MOMENT * _DITHER
    bands = np.add.reduceat(power, _BAND_EDGES, axis=1)[:, :-1]
    return bool((bands.max(axis=0) < _STEADY * np.median(bands, axis=0)).all())


def _frames(container: Any) -> Iterator[av.AudioFrame]:
    good = bad = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (bad := bad + 1) > _MOST_BAD_PACKETS:
                raise
        else:
            good += len(frames)
            yield from frames
    if bad > good:
        raise ValueError("most packets are bad")


def _bounded(frames: Iterator[av.AudioFrame], most_s: float) -> Iterator[av.AudioFrame]:
    """A header's word for the length is never taken."""
    seconds = values = 0.0
    for frame in frames:
        if frame.sample_rate not in _RATES:
            message = f"audio has {frame.sample_rate} samples a second; 1,000 to 768,000 are read"
            raise Fault("unsupported", message)
        seconds += frame.samples / frame.sample_rate
        values += frame.samples * frame.layout.nb_channels
        if round(seconds, 6) > most_s:
            raise Fault("too_large", f"audio is longer than {most_s:g} s (--max-audio-s)")
        if values > most_s * _MOST_VALUES_A_SECOND:
            message = f"audio has more samples than 8 channels at 96 kHz have in {most_s:g} s"
            raise Fault("too_large", f"{message} (--max-audio-s)")
        yield frame


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[Samples]:
    kind, resampler = None, None
    for frame in frames:
        # Files that were joined change their kind on the way.
        if (found := (frame.format.name, frame.layout.name, frame.sample_rate)) != kind:
            yield from map(_mono, resampler.resample(None) if resampler else [])
            kind, resampler = found, av.AudioResampler("flt", rate=rate)
        yield from map(_mono, resampler.resample(frame) if resampler else [])
    yield from map(_mono, resampler.resample(None) if resampler else [])


def _mono(frame: av.AudioFrame) -> Samples:
    values = frame.to_ndarray().reshape(frame.samples, -1)
    if not np.isfinite(values).all():
        raise invalid("audio holds NaN or infinity")
    scaled = np.rint(values.clip(-1, 1).mean(axis=1) * 32768)
    return np.asarray(np.minimum(scaled, 32767), np.int16)


def _quietest(samples: Samples) -> int:
    start = len(samples) - int(_SEARCHED_SHARE * len(samples))
    energy = np.square(samples[start:], dtype=np.float64).cumsum()
    return start + int((energy[_MOMENT:] - energy[:-_MOMENT]).argmin()) + _MOMENT // 2
