"""`embed_sparse`: for each text, SPLADE's weights of the words in the model's vocabulary."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.engine.request import WANTS_HEAD, EngineOutput
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.fields import Fields


class EmbedSparse(TaskParams):
    wants = WANTS_HEAD

    def __init__(self, fields: Fields) -> None:
        self._vocab_size: int = fields.spec.config["vocab_size"]
        # As if dense: how sparse the vectors are is not known before they are made.
        self.bytes_per_text = 4 * self._vocab_size
        self._most_terms = min(
            filter(None, (fields.top_k(), fields.spec.max_active_dims)), default=None
        )
        self.texts = fields.texts("texts", fields.prompt())
        self.may_truncate = fields.may_truncate()

    def result(self, output: EngineOutput) -> dict[str, Any]:
        vectors = [
            {"indices": terms["index"].tolist(), "values": terms["value"].tolist()}
            for terms in map(self._largest, output.rows(self._vocab_size))
        ]
        return {"vectors": vectors, "truncated": self.truncated}

    def _largest(self, terms: NDArray[np.void]) -> NDArray[np.void]:
        """Keep the largest terms, in the order of their ids."""
        if self._most_terms is None:
            return terms
        return terms[np.sort(np.argsort(-terms["value"], kind="stable")[: self._most_terms])]
