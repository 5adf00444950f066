"""A stretch of a recording, what Whisper wrote for it, and the signs that this is not speech."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from encoderq.audio import SAMPLE_RATE, Samples, sounds
from encoderq_worker.engine.request import Generated
from encoderq_worker.models.architectures.whisper import Whisper

# Whisper names a language for anything. For tones and music, the small models give it up to about
# 0.5, and large-v3-turbo up to 0.9. Clean English gets 0.99.
_SURE_LANGUAGE, _SURE_BESIDE_TONES = 0.5, 0.95
# Of the mean logarithm of a token's probability.
_SURE_WORDS = -0.8
# More different tokens than it makes up for noise.
_MANY_TOKENS = 20
# No speaker says one thing over and over so fast.
_MOST_REPEATED_TOKENS_A_SECOND = 12
_GRAM = 4


@dataclass(frozen=True, eq=False)
class Clip:
    """What the model hears as one sequence: a window, or a part of one."""

    #: Of its first sample, in the recording.
    start: int
    samples: Samples
    #: Whether it is from a window that looped; and how often its start has been moved on.
    is_retry: bool = False
    moves: int = 0
    #: If it has been moved on: the clip that it was before any move.
    whole: "Clip | None" = None

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    def moved_on(self, seconds: float) -> "Clip":
        place = round(seconds * SAMPLE_RATE)
        rest = self.start + place, self.samples[place:]
        return Clip(*rest, self.is_retry, self.moves + 1, self.whole or self)

    def input_of(self, model: Whisper) -> NDArray[Any]:
        """What the encoder takes."""
        if self.whole is None:
            return self.samples
        return model.features_from(self.whole.samples, self.start - self.whole.start)


class Heard:
    """A clip, with what was written for it."""

    def __init__(self, clip: Clip, generated: Generated, model: Whisper) -> None:
        self.clip = clip
        ids, end_id = generated.ids, model.search.end_id
        #: The token of its language, if the model has those.
        self.language_id = ids[0] if ids[0] in model.languages.values() else None
        #: Without the prompt and the end. The tokens after the end's are special, or timestamps.
        self.tokens = [x for x in ids if x < end_id or x >= model.first_time_id]
        self.words = [x for x in self.tokens if x < end_id]
        self._has_ended = ids[-1] == end_id
        self._are_words_sure = generated.log_probability > _SURE_WORDS * (len(self.tokens) + 1)
        self.sureness = generated.first_probability
        if not model.languages:
            self.sureness = float(self._are_words_sure and self._has_ended)

    @cached_property
    def loops(self) -> bool:
        """Whether it ran out of tokens, or repeats itself more than the clip has time for."""
        is_too_long = len(self.words) > _MOST_REPEATED_TOKENS_A_SECOND * (self.clip.seconds + 1)
        return not self._has_ended or (is_too_long and self._is_repetitive)

    @property
    def tells_language(self) -> bool:
        """Whether it is surely speech, so that its language can be taken for the recording's."""
        is_sure = self.sureness >= _SURE_LANGUAGE or len(set(self.words)) >= _MANY_TOKENS
        return is_sure and not self.loops and not self._is_sparse and not self.holds_no_speech

    @cached_property
    def holds_no_speech(self) -> bool:
        """No one sign is enough, since speech in a rare language or a poor recording has some."""
        if not self.words:
            return True
        if self.sureness >= _SURE_BESIDE_TONES or len(set(self.words)) >= _MANY_TOKENS:
            return False
        is_unsure = self.sureness < _SURE_LANGUAGE and (self.loops or not self._are_words_sure)
        return (is_unsure and self._is_sparse) or sounds.is_tones(self.clip.samples)

    def without_loop(self) -> list[int]:
        """Its tokens, up to where they only repeat what came before."""
        if not (self.loops and self._is_repetitive):
            return self.tokens
        # The last word that is new where it stands. Timestamps go on rising through a loop.
        firsts = {gram: place for place, gram in reversed([*enumerate(self._grams)])}
        kept = max(firsts.values()) + 1
        words = set(self.words)
        return self.tokens[: [n for n, x in enumerate(self.tokens) if x in words][kept - 1] + 1]

    @cached_property
    def _grams(self) -> list[tuple[int, ...]]:
        return [*zip(*(self.words[n:] for n in range(_GRAM)), strict=False)]

    @property
    def _is_repetitive(self) -> bool:
        return 2 * len(set(self._grams)) < len(self._grams)

    @cached_property
    def _is_sparse(self) -> bool:
        """Whether it has less than a new token for each second of sound. Speech has three."""
        return len(set(self.words)) < sounds.sounding_s(self.clip.samples)
