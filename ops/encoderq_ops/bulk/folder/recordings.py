"""`transcribe`, over one recording of any length. It is decoded here, and sent a part at a time."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from encoderq import RequestError, Segment, TranscribeResult
from encoderq.audio import SAMPLE_RATE, sounds, windows
from encoderq.file_slice import FileSlice
from encoderq.items import wav_of
from encoderq.subtitles import without_overlaps
from encoderq.transport import finish
from encoderq.window import Piece, Window
from encoderq_ops.bulk.columns import Columns, Values
from encoderq_ops.bulk.folder.job import Batch, InputJob
from encoderq_ops.bulk.sending import patient_dispatcher

SUFFIXES = (
    *(".wav", ".w64", ".flac", ".mp3", ".mp2", ".m4a", ".m4b", ".aac", ".ogg", ".oga", ".opus"),
    *(".aif", ".aiff", ".aifc", ".wma", ".mka", ".webm", ".mkv", ".mp4", ".m4v", ".mov", ".3gp"),
    *(".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
)
# Parts end where the worker's own windows would, so that the words do not depend on their size.
_WINDOW = 30 * SAMPLE_RATE
_MOST_SAMPLES = 4 * _WINDOW
# The first part with more text than Whisper makes up for music gives the language. Those before it
# are held, to be heard again in that language.
_SURE_CHARS, _MOST_HELD = 80, 32
_WAV_HEADER_BYTES = len(wav_of(b"", SAMPLE_RATE))
_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my")


class _Part(NamedTuple):
    start_s: float
    file: bytes
    result: TranscribeResult


class RecordingJob(InputJob):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._language: str | None = self._plan.options.get("language")
        self._held: list[_Part] = []
        self._texts: list[str] = []
        # Each with the time from which it can be heard.
        self._segments: list[tuple[Segment, float]] = []

    def _batches(self) -> Iterator[Batch]:
        try:
            if self._source.size:
                yield from self._parts()
            else:
                self.report.notes = ["it is empty"]
        except RequestError as error:
            self._fail(error.message)
        yield self._close, []

    def _parts(self) -> Iterator[Batch]:
        from encoderq.audio import decode

        with self._source.location.reading() as file:
            waves = decode.decode(whole := FileSlice(file), SAMPLE_RATE, decode.OWN_FILES)
            first, samples = 0, bytearray()

            def part() -> Batch:
                wav, size = wav_of(bytes(samples), SAMPLE_RATE), len(samples) // 2
                return partial(self._accept, first, size, wav, file.tell() / whole.size), [wav]

            for window in windows.windows(waves, _WINDOW):
                if window is not None:
                    samples += window.tobytes()
                    if len(samples) // 2 + _WINDOW > self._pace.size(_WINDOW, _MOST_SAMPLES):
                        yield part()
                        first, samples = first + len(samples) // 2, bytearray()
            if samples:
                yield part()

    def _accept(
        self, first: int, size: int, file: bytes, fraction: float, pieces: list[Piece]
    ) -> None:
        self._pace.note(size)
        self.report.done, self.report.fraction = (first + size) / SAMPLE_RATE, fraction
        if (result := self._result(pieces)) is None or not result.text:
            return
        self._first = self._first or result
        self._held.append(_Part(first / SAMPLE_RATE, file, result))
        if self._language or len(result.text) >= _SURE_CHARS or len(self._held) == _MOST_HELD:
            self._settle()

    def _settle(self) -> None:
        """Take the held parts' words, in the recording's language."""
        longest = max((part.result for part in self._held), key=lambda each: len(each.text))
        self._language = self._language or longest.language
        for start_s, file, heard in self._held:
            if result := heard if heard.language == self._language else self._hear_again(file):
                self._texts.append(result.text)
                samples = np.frombuffer(file, np.int16, offset=_WAV_HEADER_BYTES)
                for each in result.segments or ():
                    audible_from = start_s + sounds.start_of_sound(samples, each.start, each.end)
                    moved = Segment(start_s + each.start, start_s + each.end, each.text)
                    self._segments.append((moved, audible_from))
        self._held.clear()

    def _hear_again(self, file: bytes) -> TranscribeResult | None:
        plan = self._plan
        fields = {**plan.options, "language": self._language, "job": plan.job}
        dispatcher = patient_dispatcher(plan.redis, plan.tenant, plan.sample.model)
        window = Window(dispatcher, plan.items, 1, fields, revision=plan.sample.revision)
        try:
            with closing(window):
                finish(window.put([file]))
                return self._result(finish(window.take()))
        finally:
            finish(dispatcher.close())

    def _result(self, pieces: list[Piece]) -> TranscribeResult | None:
        """A transcript with a gap would be a wrong one, so a part that fails fails the input."""
        if isinstance(outcome := pieces[0].outcome, TranscribeResult):
            return outcome
        self.report.error = f"cannot transcribe {self._source.location}: {outcome}"
        return None

    def _close(self, _pieces: list[Piece]) -> None:
        if self._held:
            self._settle()
        is_unspaced = self._language in _UNSPACED and not self._plan.options.get("translate")
        space = "" if is_unspaced else " "
        columns: Columns = {
            "text": Values([space.join(filter(None, self._texts))], str),
            "language": Values([self._language], str),
            "duration": Values([self.report.done], float),
        }
        if self._plan.options.get("timestamps"):
            # As the worker does it, which cannot tell that a short part is from a long recording.
            is_long = self.report.done > _WINDOW / SAMPLE_RATE
            segments = [replace(x, start=at) if is_long else x for x, at in self._segments]
            columns["segments"] = Values([without_overlaps(segments)], list[Segment])
        self._write(columns)
