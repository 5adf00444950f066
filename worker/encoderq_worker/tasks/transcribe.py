"""`transcribe`: the speech in an audio file, as text. Each window is a sequence."""

import time
from collections.abc import Iterator
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from encoderq_worker.core.errors import invalid
from encoderq_worker.engine.generation.sequence import Decoding
from encoderq_worker.engine.request import Request, Sequences
from encoderq_worker.models.architectures.whisper import SAMPLE_RATE, Whisper
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.fields import Fields, kind_of, quoted, read_lookahead

# Whisper makes words up for noise, but its first step tells how likely those are.
_NO_SPEECH = 0.6
# A few bytes can decode to hours, so the queue's own bounds do not bound this memory. While the
# process holds this many windows, about 1 MB each, audio of more than one window waits.
_MOST_WINDOWS = 1024
_WAIT_S = 0.05
_windows_held = WeakValueDictionary[int, Any]()


class Transcribe(Decoding):
    is_slow = True
    may_truncate = True

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        self._model = model = cast(Whisper, fields.spec.architecture)
        self._most_s = fields.config.max_audio_s
        if not fields.has("audio"):
            raise invalid("audio is required: the bytes of a file")
        if not isinstance(file := fields.take("audio"), bytes):
            raise invalid(f"audio must be the bytes of a file, not {kind_of(file)}")
        self._file = file
        known = list(model.languages) or ["en"]
        self._language = fields.text("language") or (None if model.languages else "en")
        if self._language not in (None, *known):
            message = f"language is {quoted(self._language)}, but must be one of {', '.join(known)}"
            raise invalid(message)
        self.lookahead = read_lookahead(fields)
        self._opened = 0

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        from encoderq_worker.tasks.audio import decode, windows

        self._decode, self.audio_features = tokenizer.decode, []
        file, self._file = self._file, b""
        positions, nothing = np.arange(self._model.positions), Sequences([], [])
        parts = decode.decode(file, SAMPLE_RATE, self._most_s)
        for window in windows.windows(parts, self._model.window_samples):
            if window is None or windows.is_silent(window):
                yield nothing
                continue
            while len(self.audio_features) == 1 and len(_windows_held) >= _MOST_WINDOWS:
                time.sleep(_WAIT_S)
                yield nothing
            if self.audio_features:
                _windows_held[id(window)] = window
            self.audio_features.append(window)
            yield Sequences([positions], [False], items=[0])

    def may_start(self, index: int) -> bool:
        """The first window that holds speech decides the language for all."""
        return self._language is not None or index <= self._opened

    def opening(self, index: int, chosen: int, watched: float) -> list[int]:
        self._opened = index + 1
        if watched > _NO_SPEECH:
            return [self._model.search.end_id]
        if self._language is None:
            self._language = next(
                x for x, token in self._model.languages.items() if token == chosen
            )
        return self._model.prompt(self._language)

    def output_bytes(self, texts: int, tokens: int) -> int:  # noqa: ARG002
        return texts * self._model.search.positions * 4

    def result(self, request: Request) -> dict[str, Any]:
        windows = (self.generated[index][0] for index in range(len(request.lengths)))
        # The tokens after the end token are all special, and not all tokenizers say so.
        words = [token for ids in windows for token in ids if token < self._model.search.end_id]
        return {"text": self._decode(words).strip(), "language": self._language}
