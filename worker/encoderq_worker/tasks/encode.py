"""`encode`: the last hidden state of every token, or of every frame of audio."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.core.types import with_text_keys
from encoderq_worker.engine.request import WANTS_HIDDEN, EngineOutput
from encoderq_worker.models.architectures.whisper import Whisper
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.fields import Fields, as_text
from encoderq_worker.tasks.sequences import Sequences, of_ids


class Encode(TaskParams):
    wants = WANTS_HIDDEN

    def __init__(self, fields: Fields) -> None:
        self._width = fields.spec.architecture.width
        self.bytes_per_token = 4 * self._width
        self._read_items(fields)
        self._dtype = fields.choice("dtype", ("float32", "float16"))
        self.may_truncate = fields.may_truncate()

    def _read_items(self, fields: Fields) -> None:
        if fields.has("input_features"):
            raise RequestFailure(
                "unsupported", "this model takes texts or input_ids, not input_features"
            )
        if fields.has("texts") == fields.has("input_ids"):
            raise invalid("encode needs either texts or input_ids")
        if fields.has("texts"):
            self.texts = fields.texts("texts")
        else:
            self.is_plain, self._ids = False, fields.token_ids("input_ids")

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        return super().tokenize(tokenizer) if self.is_plain else of_ids(self._ids, tokenizer)

    def result(self, output: EngineOutput) -> dict[str, Any]:
        hidden = output.rows(self._width).astype(self._dtype, copy=False)
        return {"hidden": hidden, "lengths": output.lengths, "truncated": self.truncated}


_TYPES = {"float16": "<f2", "float32": "<f4", "float64": "<f8"}


class EncodeAudio(Encode):
    """`encode` for an audio model, which takes windows of log-mel features."""

    is_plain = False

    def _read_items(self, fields: Fields) -> None:
        if fields.has("texts") or fields.has("input_ids"):
            raise RequestFailure(
                "unsupported", "this model takes input_features, not texts or input_ids"
            )
        model = cast(Whisper, fields.spec.architecture)
        self._positions = np.arange(model.positions)
        features = _array(fields.take("input_features"))
        if features is None or features.shape[1:] != model.feature_shape:
            mels, frames = model.feature_shape
            raise invalid(f"input_features must be a tensor of floats, [items, {mels}, {frames}]")
        for index, item in enumerate(features):
            if not abs(item).max() < np.finfo(np.float16).max:
                raise invalid(f"input_features[{index}] holds NaN, or a value beyond FP16", index)
        self.audio_features = list(features.astype(np.float32).transpose(0, 2, 1))

    def tokenize(self, _tokenizer: Tokenizer) -> Iterator[Sequences]:
        count = len(self.audio_features)
        yield Sequences([self._positions] * count, [False] * count)


def _array(value: object) -> NDArray[Any] | None:
    """From a tensor, or from nested lists, which is what JSON has."""
    try:
        if isinstance(value, dict):
            tensor = with_text_keys(value)
            flat = np.frombuffer(tensor["data"], _TYPES[as_text(tensor["dtype"], "dtype")])
            return flat.reshape([int(size) for size in tensor["shape"]])
        return np.array(value, np.float64) if isinstance(value, list) else None
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
