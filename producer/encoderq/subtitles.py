"""A transcript's segments: in order, and as the text of a subtitle file."""

import html
import math
from collections.abc import Iterable, Sequence

from encoderq.results import Segment


def without_overlaps(segments: Sequence[Segment]) -> list[Segment]:
    """Whisper may put a segment's end past that of its window, and so into the next segment."""
    found, limit = [], math.inf
    for each in reversed(segments):
        end = round(min(each.end, limit), 3)
        found.append(Segment(limit := round(min(each.start, end), 3), end, each.text))
    return found[::-1]


def srt(segments: Iterable[Segment]) -> str:
    """SubRip has no escapes, so the marks of its tags and times are replaced by similar ones."""
    lookalikes = str.maketrans("<>{}", "\u2039\u203a()")
    return "".join(
        f"{number}\n{_times(each, ',')}\n{_line(each).translate(lookalikes)}\n\n"
        for number, each in enumerate(filter(_line, segments), 1)
    )


def vtt(segments: Iterable[Segment]) -> str:
    """WebVTT."""
    return "WEBVTT\n\n" + "".join(
        f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n"
        for each in filter(_line, segments)
    )


def _line(segment: Segment) -> str:
    """A blank line would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
