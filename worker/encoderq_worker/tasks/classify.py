"""`classify`: the labels of each text or pair of texts, with their scores."""

from functools import partial
from typing import Any

from encoderq_kernels.reference import Activation
from encoderq_worker.engine.request import WANTS_SPLITS, Request, TaskParams
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.tasks.base import best_first, scores_of
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import of_pairs


class Classify(TaskParams):
    def __init__(self, fields: Fields) -> None:
        self._spec = fields.spec
        firsts, seconds = fields.texts_or_pairs("texts")
        self.texts = firsts
        if any(second is not None for second in seconds):
            self.tokenize, self.wants = partial(of_pairs, firsts, seconds), WANTS_SPLITS
        self._top_k = fields.top_k()
        self.may_truncate = fields.may_truncate()

    def output_bytes(self, texts: int, tokens: int) -> int:  # noqa: ARG002
        return texts * len(self._spec.labels) * 4

    def result(self, request: Request) -> dict[str, Any]:
        names = self._spec.labels
        logits = request.output(len(names))
        scores = scores_of(logits, _activation(self._spec)).tolist()
        labels = [
            [{"label": names[number], "score": row[number]} for number in order]
            for row, order in zip(scores, best_first(logits, self._top_k).tolist(), strict=True)
        ]
        return {"labels": labels, "truncated": request.truncated}


def _activation(spec: ModelSpec) -> Activation | None:
    """A cross-encoder's own, else that of transformers' text-classification pipeline."""
    has_one_label, problem = len(spec.labels) == 1, spec.config.get("problem_type")
    if has_one_label and spec.score_activation:
        return spec.score_activation
    if problem == "regression":
        return "identity"
    return "sigmoid" if has_one_label or problem == "multi_label_classification" else None
