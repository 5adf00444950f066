"""`embed`: one vector for each text."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_kernels.reference import unit_length
from encoderq_worker.core.errors import invalid
from encoderq_worker.engine.request import WANTS_SPLITS, Request, TaskParams
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import after_prompt, of_windows

# The same for every vector, so that none depends on its batch mates.
INT8_SCALE = 127


class Embed(TaskParams):
    def __init__(self, fields: Fields) -> None:
        spec, prompt = fields.spec, fields.prompt()
        self._width = spec.pooled_width
        self.texts = fields.texts("texts", prompt)
        dimensions = fields.whole("dimensions", spec.dimensions)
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

        overflow = fields.choice("overflow", ("truncate", "error", "chunk"))
        self.may_truncate = overflow == "truncate"
        if overflow == "chunk":
            self.tokenize = partial(of_windows, self.texts, prompt, spec.include_prompt)
        if prompt and not spec.include_prompt:
            self.tokenize = self.tokenize or partial(after_prompt, self.texts, prompt)
            self.wants = WANTS_SPLITS

    def output_bytes(self, texts: int, tokens: int) -> int:  # noqa: ARG002
        return texts * self._width * 4

    def result(self, request: Request) -> dict[str, Any]:
        vectors, tokens, truncated = request.output(self._width), request.lengths, request.truncated
        if request.items:
            vectors, tokens = self._mean_of_windows(vectors, tokens, request.items)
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

    def _mean_of_windows(
        self, vectors: NDArray[Any], lengths: list[int], items: Sequence[int]
    ) -> tuple[NDArray[Any], list[int]]:
        (starts,) = np.diff(items, prepend=-1).nonzero()
        totals = np.add.reduceat(lengths, starts)
        shares = np.divide(lengths, totals.take(items)).astype(np.float32)
        means = np.add.reduceat(vectors * shares[:, None], starts)
        return unit_length(means) if self.normalize else means, totals.tolist()
