"""`rerank`: texts in the order of how well they answer a query."""

from functools import partial
from typing import Any

from encoderq_worker.core.errors import invalid
from encoderq_worker.engine.request import WANTS_SPLITS, Request, TaskParams
from encoderq_worker.tasks.base import best_first, scores_of
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import of_pairs


class Rerank(TaskParams):
    wants = WANTS_SPLITS

    def __init__(self, fields: Fields) -> None:
        if (query := fields.text("query")) is None:
            raise invalid("query is required")
        texts: list[str | None] = list(fields.texts("texts"))
        self.tokenize = partial(of_pairs, [fields.prompt() + query] * len(texts), texts)
        self._top_k = fields.top_k()
        self._activation = fields.spec.score_activation or "sigmoid"
        self.may_truncate = fields.may_truncate()

    def output_bytes(self, texts: int, tokens: int) -> int:  # noqa: ARG002
        return texts * 4

    def result(self, request: Request) -> dict[str, Any]:
        logits = request.output(1)
        scores = scores_of(logits, self._activation)[:, 0].tolist()
        order = best_first(logits[:, 0], self._top_k).tolist()
        ranking = [{"index": index, "score": scores[index]} for index in order]
        return {"ranking": ranking, "truncated": request.truncated}
