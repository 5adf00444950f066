"""`encode` for a model that hears: the encoder's states for windows of log-mel features."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.errors import Fault, invalid
from encoderq_worker.models.architectures.whisper import Whisper
from encoderq_worker.models.tokenizer import Tokenizer
from encoderq_worker.queue.unpacking import with_text_keys
from encoderq_worker.request import Sequences
from encoderq_worker.tasks.encode import Encode
from encoderq_worker.tasks.fields import Fields, as_text

_TYPES = {"float16": "<f2", "float32": "<f4", "float64": "<f8"}


class EncodeAudio(Encode):
    def _read_items(self, fields: Fields) -> None:
        if fields.has("texts") or fields.has("input_ids"):
            raise Fault("unsupported", "this model takes input_features, not texts or input_ids")
        model = cast(Whisper, fields.spec.architecture)
        self._positions = np.arange(model.positions)
        features = _array(fields.take("input_features"))
        if features is None or features.shape[1:] != model.feature_shape:
            mels, frames = model.feature_shape
            raise invalid(f"input_features must be a tensor of floats, [items, {mels}, {frames}]")
        for index, item in enumerate(features):
            if not abs(item).max() < np.finfo(np.float16).max:
                raise invalid(f"input_features[{index}] holds NaN, or a value beyond FP16", index)
        self.sounds = list(features.astype(np.float32).transpose(0, 2, 1))

    def tokenize(self, _tokenizer: Tokenizer) -> Iterator[Sequences]:
        count = len(self.sounds or ())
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
