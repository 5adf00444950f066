"""From an audio file to mono samples, with bounded work and no other input."""

import ctypes
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from encoderq.audio import Wave, rounded
from encoderq.audio.parts import after_id3, split
from encoderq.errors import RequestError
from encoderq.file_slice import FileSlice

_CODECS = ["flac", "mp3float", "mp3", "aac", "alac", "opus", "libopus", "vorbis", "libvorbis"]
# Those of telephones, voice mail and radio, which come in the same containers.
_CODECS += ["gsm_ms", "g722", "g726", "amrnb", "amrwb", "speex", "mp2", "mp2float"]
_CODECS += [name for name in sorted(av.codecs_available) if name.startswith(("pcm_", "adpcm_"))]


@dataclass(frozen=True)
class Accepted:
    """The files that are read.

    FFmpeg also knows playlists and scripts, which name files and URLs. So only these containers
    are read, no protocol may be opened, and no picture or video is decoded while it probes.
    """

    most_s: float = math.inf
    #: For messages, and by FFmpeg's names.
    formats: str = "WAV, FLAC, MP3, M4A, AAC, Ogg, WebM or AIFF"
    containers: str = "wav,w64,flac,mp3,mov,aac,ogg,matroska,aiff"
    codecs: tuple[str, ...] = tuple(_CODECS)
    most_streams: int = 16


#: What a user's own command reads: more than a worker takes from anyone who can reach it.
OWN_FILES = Accepted(
    formats="WAV, FLAC, MP3, MP4, AAC, Ogg, Matroska, AIFF, AVI, ASF, FLV or MPEG",
    containers=f"{Accepted.containers},avi,asf,flv,mpeg,mpegts",
    codecs=(*_CODECS, "ac3", "eac3", "dca", "truehd", "aac_latm", "wmav1", "wmav2", "wmapro"),
    most_streams=1000,
)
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
_SHORTEST_GAP_S, _LONGEST_GAP_S, _LATEST_START_S = 0.1, 600.0, 4 * 3600.0


def decode(file: FileSlice, rate: int, accepted: Accepted) -> Iterator[Wave]:
    """The first audio stream, a little at a time. Its channels are mixed to one.

    Raises:
        RequestError: It cannot be decoded, or is too long.
    """
    limit = _Limit(accepted.most_s)
    *parts, last = split(file)
    for part in parts:
        yield from _decode_part(part, rate, accepted, limit)
    try:
        yield from _decode_part(last, rate, accepted, limit)
    except RequestError as error:
        # A recording of a stream can stop within the next track's headers.
        is_headers = parts and last.size - after_id3(last) < _MOST_HEADER_BYTES
        if not is_headers or error.code != "invalid_request":
            raise


def _undecodable(cause: str, code: str = "invalid_request") -> RequestError:
    return RequestError(f"audio cannot be decoded: {cause}", code)


def _decode_part(file: FileSlice, rate: int, accepted: Accepted, limit: "_Limit") -> Iterator[Wave]:
    with _open(file, accepted) as container:
        if not container.streams.audio:
            raise _undecodable("the file has none")
        context = container.streams.audio[0].codec_context
        if context is None or context.name not in accepted.codecs:
            codec = "unknown" if context is None else context.name
            raise _undecodable(f"its codec is {codec}", "unsupported")
        # FFmpeg takes its bytes in the wrong order, which gives noise.
        if file.at(0, 4) == b"RIFX" and context.name.endswith("le"):
            raise _undecodable("it is a big-endian WAV (RIFX)", "unsupported")
        frames = _frames(container)
        if any(not x.disposition & Disposition.attached_pic for x in container.streams.video):
            frames = _in_step(frames, (container.start_time or 0) / av.time_base)
        try:
            for frame in _resampled(map(limit.count, frames), rate):
                yield _mono(frame) if _is_deep(context) else rounded(_mono(frame))
        except (av.FFmpegError, OSError, ValueError):
            raise _undecodable(f"its {context.codec.canonical_name} is damaged") from None


def _open(file: FileSlice, accepted: Accepted) -> InputContainer:
    # Some taggers put ID3 before any file, and FFmpeg does not expect it before a WAV.
    if file.at(end := after_id3(file), 4) in (b"RIFF", b"FORM"):
        file = file.part(end, file.size)
    options = {
        "format_whitelist": accepted.containers,
        "protocol_whitelist": "none",
        "codec_whitelist": ",".join(accepted.codecs),
        "max_streams": str(accepted.most_streams),
        **({"ignore_length": "1"} if _outruns_its_header(file) else {}),
    }
    try:
        return cast(InputContainer, av.open(file, "r", options=options, **_LENIENT_TAGS))
    except (av.FFmpegError, OSError, ValueError):
        raise _undecodable(f"it is not a whole file of {accepted.formats}") from None


def _outruns_its_header(file: FileSlice) -> bool:
    """Whether it is a WAV whose samples go on, as when its writer crashed or could not seek."""

    def end_of_chunk(start: int) -> int:
        return start + 8 + int.from_bytes(file.at(start + 4, 4), "little")

    def is_chunk(start: int) -> bool:
        has_name = re.match(rb"[ -~]{4}", file.at(start, 4)) is not None
        return has_name and end_of_chunk(start) <= file.size

    if file.at(0, 4) != b"RIFF":
        return False
    start = 12
    while is_chunk(start):
        end = end_of_chunk(start)
        padded = end + end % 2
        if file.at(start, 4) == b"data":
            # Not every writer pads a chunk.
            return padded < file.size and not any(
                is_chunk(at) or file.at(at, 8).startswith(_APPENDED_TAGS) for at in (end, padded)
            )
        start = padded
    return False


def _in_step(frames: Iterator[av.AudioFrame], start_s: float) -> Iterator[av.AudioFrame]:
    """Fill with silence where a video's sound starts late or has a gap, so that times fit it."""
    due_s = start_s
    for number, frame in enumerate(frames):
        rate, gap_s = frame.sample_rate, 0.0 if frame.time is None else frame.time - due_s
        is_reset = abs(gap_s) > (_LONGEST_GAP_S if number else _LATEST_START_S)
        if not rate or is_reset:  # its clock was set anew
            due_s += gap_s
        elif gap_s > _SHORTEST_GAP_S:
            due_s += gap_s
            for first in range(0, count := round(gap_s * rate), rate):
                silence = np.zeros((1, min(rate, count - first)), np.float32)
                filler = av.AudioFrame.from_ndarray(silence, "flt", "mono")
                filler.sample_rate = rate
                yield filler
        yield frame
        due_s += frame.samples / (rate or 1)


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
            raise RequestError(message, "unsupported")
        if (channels := frame.layout.nb_channels) > _MOST_CHANNELS:
            message = f"audio has {channels} channels; up to {_MOST_CHANNELS} are read"
            raise RequestError(message, "unsupported")
        self._seconds += frame.samples / frame.sample_rate
        self._values += frame.samples * channels
        if round(self._seconds, 6) > most_s:
            raise RequestError(f"audio is longer than {most_s:g} s (--max-audio-s)", "too_large")
        if self._values > most_s * _MOST_VALUES_A_SECOND:
            message = f"audio has more samples than 8 channels at 96 kHz have in {most_s:g} s"
            raise RequestError(f"{message} (--max-audio-s)", "too_large")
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
        raise RequestError("audio holds NaN or infinity", "invalid_request")
    total = channels[0]
    for channel in channels[1:]:
        added, subtracted = total + channel, total - channel
        total = subtracted if added.var() < _CANCELLED * subtracted.var() else added
    return np.asarray(total / len(channels), np.float32)
