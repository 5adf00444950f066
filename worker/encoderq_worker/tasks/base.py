"""What a task is to the worker, and helpers for turning logits into scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from encoderq.keys import Lane
from encoderq_kernels import reference
from encoderq_worker.core.errors import invalid
from encoderq_worker.core.types import DEFAULT_SHARE, Share, TokenIds
from encoderq_worker.engine.request import Decoding, EngineOutput, EngineRequest
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences, of_texts

_NO_IDS = np.empty(0, np.int32)


class TaskParams(ABC):
    """One request's checked fields. Each task has a subclass, which reads them from `Fields`.

    The worker calls `tokenize`, then `engine_request`, and when the engine has ended, `result`.
    In between, `next_round` may send the request through the engine again.
    """

    #: If set, every model that can do the task of this name can do this one too.
    based_on: ClassVar[str | None] = None
    texts: Sequence[str] = ()
    #: Whether a text over the model's limit is cut. If not, it fails the request.
    may_truncate: bool
    #: The size of the engine's output, in FP32.
    bytes_per_text = bytes_per_token = 0
    #: Whether the default `tokenize` is all it needs, so that requests can be tokenised together.
    is_plain = True
    #: Whether even a few bytes can keep `tokenize` busy for long.
    is_slow = False
    #: Whether `result` can answer for a text that has no tokens; and which sequences have none.
    takes_empty = False
    empty: Sequence[int] = ()
    # As in `EngineRequest`.
    output_bytes = 0
    normalize = False
    wants = 0
    audio_features: Sequence[NDArray[Any]] = ()
    decoding = Decoding()

    @abstractmethod
    def __init__(self, fields: Fields) -> None: ...

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        """The sequences to run, a share at a time. By default, one for each of `texts`."""
        return of_texts(self.texts, tokenizer)

    def engine_request(
        self,
        sequences: Sequences,
        tokenizer: Tokenizer,
        key: int,
        lane: Lane,
        deadline: float,
        share: Share = DEFAULT_SHARE,
    ) -> EngineRequest:
        """The engine's input. It also keeps what `result` needs, and lets go of the texts."""
        self.tokenizer, self.truncated, self.items = tokenizer, sequences.truncated, sequences.items
        self.texts, tokens = (), sequences.tokens
        if tokenizer.template.is_empty:
            tokens = self._fill_empty(tokens)
        ids = tokens[0] if len(tokens) == 1 else np.concatenate([_NO_IDS, *tokens], dtype=np.int32)
        self.output_bytes = len(tokens) * self.bytes_per_text + len(ids) * self.bytes_per_token
        return EngineRequest(
            key,
            lane,
            deadline,
            ids,
            [*map(len, tokens)],
            self.output_bytes,
            self.normalize,
            self.wants,
            sequences.splits,
            self.items,
            self.audio_features,
            self.decoding,
            share,
        )

    def next_round(self, _last: EngineRequest, _output: EngineOutput) -> EngineRequest | None:
        """For a task on audio: more for the engine to do, now that it has given `output`."""
        return None

    @abstractmethod
    def result(self, output: EngineOutput) -> dict[str, Any]:
        """The reply's `result`."""

    def _fill_empty(self, tokens: list[TokenIds]) -> list[TokenIds]:
        """Give each empty sequence a token, since the kernels need one."""
        self.empty = [index for index, ids in enumerate(tokens) if not len(ids)]
        if self.empty and not self.takes_empty:
            item = self.items[self.empty[0]] if self.items else self.empty[0]
            raise invalid(f"item {item} is empty, and this model adds no tokens of its own", item)
        return [ids if len(ids) else np.zeros(1, np.int32) for ids in tokens]


def scores_of(logits: NDArray[Any], activation: reference.Activation | None) -> NDArray[Any]:
    """Apply the activation, or else a softmax by row. In FP64, so that high scores stay apart."""
    logits = logits.astype(np.float64)
    if activation:
        return reference.activate(logits, activation)
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def best_first(logits: NDArray[Any], top_k: int | None) -> NDArray[np.intp]:
    """Sort the last axis by logit, since a sigmoid rounds high ones to the same score."""
    return np.argsort(-logits, axis=-1, kind="stable")[..., :top_k]
