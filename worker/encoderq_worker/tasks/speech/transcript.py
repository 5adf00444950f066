"""Decides, after each round in the engine, which clips of a recording must be heard again.

Every window is heard in the first round, each in the language that it suggests. Most recordings
need no other. Nothing is drawn at random, so the same audio always gives the same words.
"""

from itertools import pairwise
from typing import NamedTuple

from encoderq.audio import SAMPLE_RATE, sounds, windows
from encoderq_worker.engine.request import Generated
from encoderq_worker.models.architectures.whisper import TIME_STEP_S, Whisper
from encoderq_worker.tasks.speech.clip import Clip, Heard

# A window that loops is heard again in parts, which sets its speech apart from its noise.
_RETRY_SAMPLES, _LEAST_RETRY_SAMPLES = 10 * SAMPLE_RATE, 2 * SAMPLE_RATE
_MOST_MOVES = 8
_LEAST_SAMPLES = SAMPLE_RATE // 10


class Passage(NamedTuple):
    """Words, and their times in seconds. With no timestamps those are their clip's."""

    start: float
    end: float
    words: list[int]
    clip: Clip

    @property
    def audible_from(self) -> float:
        """Its start, or if a long silence follows that, the end of the silence."""
        offset_s = self.clip.start / SAMPLE_RATE
        times = self.start - offset_s, self.end - offset_s
        return offset_s + sounds.start_of_sound(self.clip.samples, *times)


class Transcript:
    def __init__(self, model: Whisper, language_id: int | None) -> None:
        self._model = model
        #: The token of the recording's language, once it is known.
        self.language_id = language_id
        #: The clips of the next round.
        self.to_hear: list[Clip] = []
        self._heard: list[Heard] = []
        # What is left of clips whose last segment is open. They wait for a round of their own.
        self._rests: list[Clip] = []
        # By the start of their clip.
        self._passages: dict[int, list[Passage]] = {}

    @property
    def passages(self) -> list[Passage]:
        return [each for start in sorted(self._passages) for each in self._passages[start]]

    @property
    def expects_speech(self) -> bool:
        """Whether Whisper itself has said that speech starts in each clip of the next round."""
        return bool(self.to_hear) and all(clip.moves for clip in self.to_hear)

    def take(self, generated: list[Generated]) -> None:
        """Take a round's output, and fill `to_hear` anew."""
        new = zip(self.to_hear, generated, strict=True)
        self._heard += [Heard(clip, each, self._model) for clip, each in new]
        self._heard.sort(key=lambda each: each.clip.start)
        self.to_hear = []
        if self._model.languages and self.language_id is None and not self._choose_language():
            return
        for heard in self._heard:
            self._judge(heard)
        self._heard = []
        if not self.to_hear:
            self.to_hear, self._rests = self._rests, []

    def _choose_language(self) -> bool:
        """That of the first real speech. If that may be in a window that loops, it must wait."""
        chosen = next((each for each in self._heard if each.tells_language), None)
        if not chosen and (looping := [x for x in self._heard if _needs_retry(x)]):
            self._heard = [each for each in self._heard if each not in looping]
            self.to_hear = [part for each in looping for part in _parts(each.clip)]
            if self.to_hear:
                return False
        spoken = [each for each in self._heard if not each.holds_no_speech] if not chosen else []
        if chosen := chosen or max(spoken, key=lambda each: each.sureness, default=None):
            self.language_id = chosen.language_id
        return chosen is not None

    def _judge(self, heard: Heard) -> None:
        if _needs_retry(heard):
            self.to_hear += _parts(heard.clip)
        elif heard.language_id not in (self.language_id, None):
            self.to_hear.append(heard.clip)
        elif not heard.holds_no_speech:
            self._keep(heard)

    def _keep(self, heard: Heard) -> None:
        clip = heard.clip
        passages, unfinished = _cut(heard.without_loop(), self._model.first_time_id, clip)
        # Whisper leaves its last segment open if it wants to hear on from the one before.
        if unfinished and passages and clip.moves < _MOST_MOVES and not heard.loops:
            self._rests += filter(_is_worth_hearing, [clip.moved_on(passages[-1].end)])
        elif unfinished:
            passages.append(unfinished)
        offset_s = clip.start / SAMPLE_RATE
        self._passages[clip.start] = [
            Passage(offset_s + start, offset_s + end, words, clip)
            for start, end, words, _ in passages
        ]


def _cut(tokens: list[int], first_time_id: int, clip: Clip) -> tuple[list[Passage], Passage | None]:
    """The passages that a timestamp ends, and what follows them, if anything."""
    passages: list[Passage] = []
    start, words = None, list[int]()
    for token in tokens:
        if token < first_time_id:
            words.append(token)
        elif start is None:
            start = (token - first_time_id) * TIME_STEP_S
        else:
            passages.append(Passage(start, (token - first_time_id) * TIME_STEP_S, words, clip))
            start, words = None, []
    if start is None and not words:
        return passages, None
    return passages, Passage(start or 0.0, max(start or 0.0, clip.seconds), words, clip)


def _needs_retry(heard: Heard) -> bool:
    return heard.loops and not heard.clip.is_retry


def _parts(clip: Clip) -> list[Clip]:
    """At least two, unless it is very short."""
    most = min(_RETRY_SAMPLES, max(2 * len(clip.samples) // 3, _LEAST_RETRY_SAMPLES))
    spans = pairwise(windows.cuts(clip.samples, most))
    parts = (Clip(clip.start + a, clip.samples[a:b], is_retry=True) for a, b in spans)
    return [*filter(_is_worth_hearing, parts)]


def _is_worth_hearing(clip: Clip) -> bool:
    return len(clip.samples) >= _LEAST_SAMPLES and not sounds.is_silent(clip.samples)
