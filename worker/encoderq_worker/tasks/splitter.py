"""Cuts a text into chunks of a bounded number of tokens, at the strongest boundary that fits.

It needs no offsets from the tokenizer: each chunk is tokenised by itself, as it will be when it
runs, so it is sure to fit. semantic-text-splitter works so too, but takes quadratic time over a
text with no spaces.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from encoderq_worker.core.errors import invalid

_CLOSERS = "[\"'\u201d\u2019\u00bb)\\]\u300d\u300f\uff09]*+"
# Latin, Armenian, Arabic, Devanagari, Myanmar, Ethiopic and Khmer marks, which a space follows.
_STOP = f"[.!?\u2026\u0589\u061f\u06d4\u0964\u0965\u104b\u1362\u17d4]{_CLOSERS}"
# Those of Chinese and Japanese need none.
_WIDE_STOP = f"[\u3002\uff01\uff1f\uff61]++{_CLOSERS}"
_WIDE_COMMA = "[\u3001\uff0c\uff1a\uff1b]"
_LINE_END = r"[^\S\r\n]*+(?:\r\n?+|\n)"
# Each matches up to where a chunk may end. The strongest is first.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (
        rf"\S(?={_LINE_END}{_LINE_END}|[^\S\f\u2029]*+[\f\u2029])",  # a paragraph
        rf"(?:{_STOP}|{_WIDE_STOP})(?={_LINE_END})",  # a paragraph that is one line
        rf"{_STOP}(?=\s++[^a-z])|{_WIDE_STOP}",  # a sentence, and not "e.g. this"
        rf"{_STOP}(?=\s)|\S(?={_LINE_END})",  # a sentence in lower case, or a line
        rf"\S(?=\s)|{_WIDE_COMMA}",  # a word
    )
]
_NOT_SPACE, _SPACE = re.compile(r"\S"), re.compile(r"\s|\Z")
_WORD_START = re.compile(rf"(?:\s|{_WIDE_STOP}|{_WIDE_COMMA})(?=\S)")
# The joiner, and the modifiers of emoji.
_JOINER, _SKIN_TONES = "\u200d", range(0x1F3FB, 0x1F400)
# A run without spaces that is longer is taken for a script that has none.
_LONGEST_WORD_CHARS = 32
# White space and unknown words take hardly any tokens, so this bounds the work for a chunk too.
_MOST_CHARS_A_TOKEN = 64
_LOOK_AHEAD = 1.2


class Splitter:
    """Cuts texts so that each chunk has at most `most` tokens, as `count` counts a chunk's.

    A chunk starts with up to `overlap` tokens of the one before, and neither starts nor ends with
    white space.
    """

    def __init__(self, count: Callable[[str], int], most: int, overlap: int = 0) -> None:
        self._count, self._most, self._overlap = count, most, overlap
        self._overhead = count("")
        #: The tokens that are left for a chunk's own text.
        self.room = most - self._overhead
        # Of the text that was last looked at, from which the next chunk's end is guessed.
        self._chars_a_token = 5.0

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Give each chunk's start and end. Together they cover all but white space."""
        start = end = 0
        stop = len(text.rstrip())
        while uncovered := _NOT_SPACE.search(text, end):
            first = uncovered.start()
            start = self._overlap_start(text, start, end) or first
            if not (end := self._end(text, start, first, stop)):
                start, end = first, self._end(text, first, first, stop)
            if not end:
                raise invalid("a single character has more tokens than a chunk has room for")
            yield start, end

    def _end(self, text: str, start: int, first: int, stop: int) -> int:
        """The best end after `first` for a chunk from `start`, or 0 if none fits."""

        def fits(end: int) -> bool:
            return self._count(text[start:end]) <= self._most

        chars = int(_LOOK_AHEAD * self._chars_a_token * self.room) + _LONGEST_WORD_CHARS
        furthest = start + _MOST_CHARS_A_TOKEN * self.room
        while True:
            beyond = min(start + chars, stop, furthest)
            tokens = self._count(text[start:beyond])
            if tokens <= self._most and beyond == stop:
                return stop
            if tokens > self._most or beyond == furthest:
                break
            chars *= 2
        self._chars_a_token = (beyond - start) / max(tokens - self._overhead, 1)
        guess = start + int(self._chars_a_token * self.room)
        for boundary in _BOUNDARIES:
            ends = [match.end() for match in boundary.finditer(text, first, beyond + 1)]
            if end := _last_that_fits(ends, bisect_right(ends, guess) - 1, fits):
                return end
        space = _SPACE.search(text, first, beyond)
        within = range(first + 1, space.start() + 1 if space else 0)
        whole = [end for end in within if not _is_within_character(text, end)]
        if end := _last_that_fits(whole, bisect_right(whole, guess) - 1, fits):
            return end
        return _last_that_fits(within, 0, fits)

    def _overlap_start(self, text: str, start: int, end: int) -> int:
        """The earliest word in a chunk from which its rest is a short enough overlap, or 0."""
        if not self._overlap:
            return 0

        def fits(place: int) -> bool:
            return self._count(text[place:end]) - self._overhead <= self._overlap

        start = max(start, end - _MOST_CHARS_A_TOKEN * self._overlap)
        starts = [match.end() for match in _WORD_START.finditer(text, start, end)][::-1]
        guess = end - int(self._chars_a_token * self._overlap)
        if place := _last_that_fits(starts, sum(each >= guess for each in starts) - 1, fits):
            return place
        last_word = starts[0] if starts else start
        if end - last_word <= _LONGEST_WORD_CHARS and text[end - 1].isascii():
            return 0
        inside = [x for x in range(end - 1, last_word, -1) if not _is_within_character(text, x)]
        return _last_that_fits(inside, end - guess, fits)


def _last_that_fits(places: Sequence[int], guess: int, fits: Callable[[int], bool]) -> int:
    """Search outwards from the index `guess`. Give a place that was found to fit, or 0."""
    low, high, step = -1, len(places), 1
    index = min(max(guess, 0), high - 1)
    while high - low > 1:
        if fits(places[index]):
            low, index = index, index + step
        else:
            high, index = index, index - step
        step *= 2
        if not low < index < high:
            index = (low + high) // 2
    return places[low] if low >= 0 else 0


def _is_within_character(text: str, place: int) -> bool:
    """Whether a cut here would part a letter from its marks, or the pieces of one emoji."""
    after = text[place : place + 1] or " "
    is_mark = unicodedata.category(after)[0] == "M" or ord(after) in _SKIN_TONES
    return is_mark or _JOINER in (after, text[place - 1])
