"""`transcribe`: the speech in an audio file, as text. Each window is a sequence."""

import io
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from encoderq import RequestError, Segment
from encoderq.audio import SAMPLE_RATE, Samples, sounds, windows
from encoderq.file_slice import FileSlice
from encoderq.subtitles import without_overlaps
from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.engine.request import Decoding, EngineOutput, EngineRequest
from encoderq_worker.models.architectures.whisper import Whisper
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.fields import Fields, kind_of, quoted, read_lookahead
from encoderq_worker.tasks.sequences import Sequences
from encoderq_worker.tasks.speech.clip import Clip
from encoderq_worker.tasks.speech.transcript import Transcript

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
        self._timestamps = bool(fields.flag("timestamps"))
        self._prompt = model.prompt(
            timestamps=self._timestamps, translate=bool(fields.flag("translate"))
        )
        # What may follow a guess would depend on the timestamps in it.
        lookahead = read_lookahead(fields)
        self._lookahead = False if self._timestamps else lookahead
        self._transcript = Transcript(model, model.languages.get(self._language or ""))
        self._samples = 0
        self.decoding = self._decoding()

    def tokenize(self, _tokenizer: Tokenizer) -> Iterator[Sequences]:
        self.audio_features = kept = list[Any]()
        positions, nothing = np.arange(self._model.positions), Sequences([], [])
        for window in self._windows():
            start = self._samples
            self._samples += 0 if window is None else len(window)
            if window is None or sounds.is_silent(window):
                yield nothing
                continue
            while len(kept) == 1 and len(_windows_held) >= self._most_windows:
                time.sleep(_WAIT_S)
                yield nothing
            if kept:
                _windows_held[id(window)] = window
            kept.append(window)
            self._transcript.to_hear.append(Clip(start, window))
            yield Sequences([positions], [False], items=[0])

    def next_round(self, last: EngineRequest, output: EngineOutput) -> EngineRequest | None:
        self._transcript.take(output.in_order())
        if not (clips := self._transcript.to_hear):
            return None
        positions = self._model.positions
        return replace(
            last,
            ids=np.tile(last.ids[:positions], len(clips)),
            lengths=[positions] * len(clips),
            items=[0] * len(clips),
            audio_features=[clip.input_of(self._model) for clip in clips],
            decoding=self._decoding(),
        )

    def result(self, _output: EngineOutput) -> dict[str, Any]:
        passages, decode = self._transcript.passages, self.tokenizer.decode
        text = decode([token for each in passages for token in each.words]).strip()
        codes = {token: code for code, token in self._model.languages.items()}
        detected = codes.get(self._transcript.language_id or 0) if text else None
        duration = round(self._samples / SAMPLE_RATE, 3)
        language = self._language or detected
        result: dict[str, Any] = {"text": text, "language": language, "duration": duration}
        if self._timestamps:
            # A clip of one window keeps Whisper's own times.
            is_long = self._samples > self._model.window_samples
            segments = [
                Segment(x.audible_from if is_long else x.start, x.end, decode(x.words).strip())
                for x in passages
            ]
            result["segments"] = [asdict(x) for x in without_overlaps(segments) if x.text]
        return result

    def _windows(self) -> Iterator[Samples | None]:
        from encoderq.audio import decode

        file, self._file = FileSlice(io.BytesIO(self._file)), b""
        waves = decode.decode(file, SAMPLE_RATE, decode.Accepted(self._most_s))
        try:
            yield from windows.windows(waves, self._model.window_samples)
        except RequestError as error:
            raise RequestFailure(error.code, error.message) from None

    def _decoding(self) -> Decoding:
        language_id = self._transcript.language_id
        return Decoding(
            lookahead=self._lookahead,
            prompt=self._prompt if language_id is None else [language_id, *self._prompt],
            detects_language=language_id is None and bool(self._model.languages),
            no_speech_above=math.inf if self._transcript.expects_speech else _NO_SPEECH,
            has_timestamps=self._timestamps,
        )
