"""`transcribe`: the speech in an audio file, as text. Each window is a sequence."""

import time
from collections.abc import Iterator
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from encoderq_worker.core.errors import invalid
from encoderq_worker.engine.request import Decoding, EngineOutput
from encoderq_worker.models.architectures.whisper import SAMPLE_RATE, Whisper
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.fields import Fields, kind_of, quoted, read_lookahead
from encoderq_worker.tasks.sequences import Sequences

# Whisper makes words up for noise, but its first step tells how likely those are.
_NO_SPEECH = 0.6
# A few bytes can decode to hours, so the queue's own bounds do not bound this memory. While a
# front end holds its share of this many windows, about 1 MB each, audio of more than one waits.
_MOST_WINDOWS = 1024
_WAIT_S = 0.05
_windows_held = WeakValueDictionary[int, Any]()


class Transcribe(TaskParams):
    is_plain, is_slow = False, True
    may_truncate = True

    def __init__(self, fields: Fields) -> None:
        self._model = model = cast(Whisper, fields.spec.architecture)
        self._most_s = fields.config.max_audio_s
        self._most_windows = _MOST_WINDOWS // (fields.config.frontends or 1)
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
        self.bytes_per_text = 4 * model.search.positions
        # With no language, the first window that holds speech decides it for all.
        prompt = model.prompt(self._language) if self._language else model.prompt(known[0])[1:]
        lookahead = read_lookahead(fields)
        self.decoding = Decoding(None, lookahead, prompt, not self._language, _NO_SPEECH)

    def tokenize(self, _tokenizer: Tokenizer) -> Iterator[Sequences]:
        from encoderq_worker.tasks.audio import decode, windows

        self.audio_features = kept = list[Any]()
        file, self._file = self._file, b""
        positions, nothing = np.arange(self._model.positions), Sequences([], [])
        parts = decode.decode(file, SAMPLE_RATE, self._most_s)
        for window in windows.windows(parts, self._model.window_samples):
            if window is None or windows.is_silent(window):
                yield nothing
                continue
            while len(kept) == 1 and len(_windows_held) >= self._most_windows:
                time.sleep(_WAIT_S)
                yield nothing
            if kept:
                _windows_held[id(window)] = window
            kept.append(window)
            yield Sequences([positions], [False], items=[0])

    def result(self, output: EngineOutput) -> dict[str, Any]:
        tokens = [token for ids, _ in output.in_order() for token in ids]
        # The tokens after the end token are all special, and not all tokenizers say so.
        text = self.tokenizer.decode([x for x in tokens if x < self._model.search.end_id])
        codes = {token: code for code, token in self._model.languages.items()}
        detected = (codes[ids[0]] for ids, _ in output.in_order() if ids[0] in codes)
        return {"text": text.strip(), "language": self._language or next(detected, None)}
