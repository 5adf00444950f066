"""`embed`: one vector for each text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_kernels.reference import unit_length
from encoderq_worker.core.errors import invalid
from encoderq_worker.engine.request import WANTS_SPLITS, EngineOutput
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences, after_prompt, of_chats, of_texts, of_windows

# The same for every vector, so that none depends on its batch mates.
INT8_SCALE = 127


class Embed(TaskParams):
    def __init__(self, fields: Fields) -> None:
        spec, prompt = fields.spec, fields.prompt()
        self._width = spec.pooled_width
        self.bytes_per_text = 4 * self._width
        self._template, self._prompt = spec.chat_template, prompt
        self.texts = self._read_texts(fields)
        # No tokens pool to zeros in the reference too, but layers would make something of those.
        self.takes_empty = not spec.layers
        dimensions = fields.integer("dimensions", spec.dimensions)
        self._dimensions = dimensions or spec.dimensions
        self._dtype = fields.choice("dtype", ("float32", "float16", "int8", "ubinary"))

        normalize = fields.flag("normalize")
        if self._dtype == "int8":
            if normalize is False:
                raise invalid(
                    "int8 vectors are scaled from unit length, so normalize cannot be false"
                )
            normalize = True
        self.normalize = spec.normalize if normalize is None else normalize
        # The model's own truncate_dim, left alone, gives what sentence-transformers gives.
        self._normalize_again = self.normalize if dimensions else normalize

        overflow = fields.overflow()
        self.may_truncate = overflow == "truncate"
        self._is_averaged = overflow == "chunk"
        self.wants = WANTS_SPLITS if prompt and not spec.include_prompt else 0
        self.is_plain = not (self._is_averaged or self.wants or self._template)
        if self._template:
            fields.check_repeated(prompt, len(self.texts))

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        if not self._is_averaged:
            return self._sequences(self.texts, tokenizer)
        if self._template:
            raise invalid("overflow cannot be chunk for a model that has a chat template")
        return of_windows(self.texts, self._prompt, not self.wants, tokenizer)

    def result(self, output: EngineOutput) -> dict[str, Any]:
        vectors, tokens, truncated = output.rows(self._width), output.lengths, self.truncated
        if self.empty:
            vectors, tokens = vectors.copy(), tokens.copy()
            for index in self.empty:
                vectors[index], tokens[index] = 0, 0
        if self._is_averaged and self.items:
            vectors, tokens = self._mean_of_windows(vectors, tokens, self.items)
            truncated = [False] * len(tokens)
        if self._dimensions < self._width:
            vectors = vectors[:, : self._dimensions]
            vectors = unit_length(vectors) if self._normalize_again else vectors.copy()
        match self._dtype:
            case "float16":
                vectors = vectors.astype(np.float16)
            case "int8":
                vectors = np.rint(vectors * INT8_SCALE).astype(np.int8)
            case "ubinary":
                vectors = np.packbits(vectors > 0, axis=1)
        return {"vectors": vectors, "tokens": tokens, "truncated": truncated}

    def _read_texts(self, fields: Fields) -> list[str]:
        return fields.texts("texts", "" if self._template else self._prompt)

    def _sequences(self, texts: Sequence[str], tokenizer: Tokenizer) -> Iterator[Sequences]:
        """One for each text. Unless there is a chat template, the texts begin with the prompt."""
        if self._template:
            return of_chats(self._template, [], texts, self._prompt, tokenizer)
        if self.wants:
            return after_prompt(texts, self._prompt, tokenizer)
        return of_texts(texts, tokenizer)

    def _mean_of_windows(
        self, vectors: NDArray[Any], lengths: list[int], items: Sequence[int]
    ) -> tuple[NDArray[Any], list[int]]:
        (starts,) = np.diff(items, prepend=-1).nonzero()
        totals = np.add.reduceat(lengths, starts)
        shares = np.divide(lengths, totals.take(items).clip(min=1)).astype(np.float32)
        means = np.add.reduceat(vectors * shares[:, None], starts)
        return unit_length(means) if self.normalize else means, totals.tolist()
