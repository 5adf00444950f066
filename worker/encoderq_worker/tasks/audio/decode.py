"""From an audio file's bytes to mono samples, with bounded work and no other input."""

import ctypes
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.tasks.audio.parts import after_id3, split

#: Full scale is 1, which a file of floats may pass.
Wave = NDArray[np.float32]

_FORMATS = "WAV, FLAC, MP3, M4A, AAC, Ogg, WebM or AIFF"
_CODECS = ["flac", "mp3float", "mp3", "aac", "alac", "opus", "libopus", "vorbis", "libvorbis"]
# Those of telephones, voice mail and radio, which come in the same containers.
_CODECS += ["gsm_ms", "g722", "g726", "amrnb", "amrwb", "speex", "mp2", "mp2float"]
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
# FFmpeg builds an index as long as a header claims: gigabytes, for a small M4A that is damaged.
# This limit on each of its allocations has room for 16 hours of AAC. PyAV has no setting for it.
_MOST_ALLOCATED = 64 << 20
with suppress(AttributeError):  # Windows does not find it through PyAV's own library
    ctypes.CDLL(av._core.__file__).av_max_alloc(ctypes.c_size_t(_MOST_ALLOCATED))
# What taggers append to any file.
_APPENDED_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_RATES = range(1000, 768_001)
_MOST_CHANNELS = 64
_MOST_HEADER_BYTES = 8192
# Bounds the work, which a high rate and many channels would multiply.
_MOST_VALUES_A_SECOND = 8 * 96_000
# A file that was cut, or has a tag in an odd place, has a packet or two that cannot be decoded.
_MOST_BAD_PACKETS = 2
# A channel is of opposite phase if the sum has less than this share of the difference's power.
_CANCELLED = 0.1
FULL_SCALE = 32768


def decode(file: bytes, rate: int, most_s: float) -> Iterator[Wave]:
    """The first audio stream, a little at a time. Its channels are mixed to one."""
    limit = _Limit(most_s)
    *parts, last = split(file)
    for part in parts:
        yield from _decode_part(part, rate, limit)
    try:
        yield from _decode_part(last, rate, limit)
    except RequestFailure as failure:
        # A recording of a stream can stop within the next track's headers.
        is_headers = parts and len(last) - after_id3(last) < _MOST_HEADER_BYTES
        if not is_headers or failure.code != "invalid_request":
            raise


def _decode_part(file: bytes, rate: int, limit: "_Limit") -> Iterator[Wave]:
    with _open(file) as container:
        if not container.streams.audio:
            raise invalid(f"audio cannot be decoded: this {container.format.name} file has none")
        context = container.streams.audio[0].codec_context
        if context is None or context.name not in _CODECS:
            codec = "unknown" if context is None else context.name
            raise RequestFailure("unsupported", f"audio cannot be decoded: its codec is {codec}")
        # FFmpeg takes its bytes in the wrong order, which gives noise.
        if file.startswith(b"RIFX") and context.name.endswith("le"):
            raise RequestFailure(
                "unsupported", "audio cannot be decoded: it is a big-endian WAV (RIFX)"
            )
        try:
            for frame in _resampled(map(limit.count, _frames(container)), rate):
                yield _mono(frame) if _is_deep(context) else rounded(_mono(frame))
        except (av.FFmpegError, OSError, ValueError):
            message = f"audio cannot be decoded: its {context.codec.canonical_name} is damaged"
            raise invalid(message) from None


def _open(file: bytes) -> InputContainer:
    # Some taggers put ID3 before any file, and FFmpeg does not expect it before a WAV.
    if file.startswith((b"RIFF", b"FORM"), end := after_id3(file)):
        file = file[end:]
    options = {**_OPTIONS, "ignore_length": "1"} if _outruns_its_header(file) else _OPTIONS
    try:
        return cast(InputContainer, av.open(io.BytesIO(file), options=options, **_LENIENT_TAGS))
    except (av.FFmpegError, OSError, ValueError):
        raise invalid(f"audio cannot be decoded: it is not a whole file of {_FORMATS}") from None


def _outruns_its_header(file: bytes) -> bool:
    """Whether it is a WAV whose samples go on, as when its writer crashed or could not seek."""

    def end_of_chunk(start: int) -> int:
        return start + 8 + int.from_bytes(file[start + 4 : start + 8], "little")

    def is_chunk(start: int) -> bool:
        has_name = re.match(rb"[ -~]{4}", file[start : start + 4]) is not None
        return has_name and end_of_chunk(start) <= len(file)

    if not file.startswith(b"RIFF"):
        return False
    start = 12
    while is_chunk(start):
        end = end_of_chunk(start)
        padded = end + end % 2
        if file.startswith(b"data", start):
            # Not every writer pads a chunk.
            return padded < len(file) and not any(
                is_chunk(at) or file.startswith(_APPENDED_TAGS, at) for at in (end, padded)
            )
        start = padded
    return False


def _is_deep(context: av.AudioCodecContext) -> bool:
    """Whether it holds sound below the 16th bit. A lossy codec has only its own noise there."""
    return context.name.startswith(("pcm_", "flac", "alac")) and context.format.bits > 16


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    stream = container.streams.audio[0]
    good = bad = 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (bad := bad + 1) > _MOST_BAD_PACKETS:
                raise
        else:
            good += len(frames)
            yield from frames
    if bad > good or (stream.frames and not good):
        raise ValueError("most packets are bad, or all are missing")


class _Limit:
    """Counts what is decoded, since a header's word for the length is never taken."""

    def __init__(self, most_s: float) -> None:
        self._most_s = most_s
        self._seconds = self._values = 0.0

    def count(self, frame: av.AudioFrame) -> av.AudioFrame:
        most_s = self._most_s
        if frame.sample_rate not in _RATES:
            message = f"audio has {frame.sample_rate} samples a second; 1,000 to 768,000 are read"
            raise RequestFailure("unsupported", message)
        if (channels := frame.layout.nb_channels) > _MOST_CHANNELS:
            message = f"audio has {channels} channels; up to {_MOST_CHANNELS} are read"
            raise RequestFailure("unsupported", message)
        self._seconds += frame.samples / frame.sample_rate
        self._values += frame.samples * channels
        if round(self._seconds, 6) > most_s:
            raise RequestFailure("too_large", f"audio is longer than {most_s:g} s (--max-audio-s)")
        if self._values > most_s * _MOST_VALUES_A_SECOND:
            message = f"audio has more samples than 8 channels at 96 kHz have in {most_s:g} s"
            raise RequestFailure("too_large", f"{message} (--max-audio-s)")
        return frame


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """Resample into frames of half a second, which is enough to tell the channels' phases by."""
    # Files that were joined change their kind on the way.
    for _, alike in groupby(frames, lambda x: (x.format.name, x.layout.name, x.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=rate // 2)
        for frame in chain(alike, [None]):
            yield from resampler.resample(frame)


def _mono(frame: av.AudioFrame) -> Wave:
    """The mean of the channels, with any turned over that would cancel those before it."""
    channels = frame.to_ndarray().reshape(frame.samples, -1).T.astype(np.float64)
    if not np.isfinite(channels).all():
        raise invalid("audio holds NaN or infinity")
    total = channels[0]
    for channel in channels[1:]:
        added, subtracted = total + channel, total - channel
        total = subtracted if added.var() < _CANCELLED * subtracted.var() else added
    return np.asarray(total / len(channels), np.float32)


def rounded(wave: Wave) -> Wave:
    """Round samples to what 16 bits hold."""
    return np.asarray(np.rint(wave * FULL_SCALE) / FULL_SCALE, np.float32)
