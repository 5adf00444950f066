"""`classify`: the labels of each text or pair of texts, with their scores."""

from collections.abc import Iterator
from typing import Any

from encoderq_kernels.reference import Activation
from encoderq_worker.engine.request import WANTS_SPLITS, EngineOutput
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams, best_first, scores_of
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences, of_pairs, pooled_at_last


class Classify(TaskParams):
    def __init__(self, fields: Fields) -> None:
        self._spec = fields.spec
        self.bytes_per_text = 4 * len(self._spec.labels)
        self.texts, self._seconds = fields.texts_or_pairs("texts")
        has_pairs = any(second is not None for second in self._seconds)
        if has_pairs or self._spec.classifier_skips_id is not None:
            self.is_plain, self.wants = False, WANTS_SPLITS
        self._top_k, self._scores = fields.top_k(), fields.scores()
        self.may_truncate = fields.may_truncate()

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        if self.is_plain:
            return super().tokenize(tokenizer)
        seconds, self._seconds = self._seconds, []
        parts = of_pairs(self.texts, seconds, tokenizer)
        return pooled_at_last(parts, self._spec.classifier_skips_id)

    def result(self, output: EngineOutput) -> dict[str, Any]:
        names = self._spec.labels
        logits = output.rows(len(names))
        scores = scores_of(logits, _activation(self._spec, self._scores)).tolist()
        labels = [
            [{"label": names[number], "score": row[number]} for number in order]
            for row, order in zip(scores, best_first(logits, self._top_k).tolist(), strict=True)
        ]
        return {"labels": labels, "truncated": self.truncated}


def _activation(spec: ModelSpec, scores: str) -> Activation | None:
    """By default a cross-encoder's own, else that of transformers' text-classification pipeline."""
    has_one_label, problem = len(spec.labels) == 1, spec.config.get("problem_type")
    if scores == "raw":
        return "identity"
    if scores == "model" and has_one_label and spec.score_activation:
        return spec.score_activation
    if problem == "regression":
        return "identity" if scores == "model" else "sigmoid"
    return "sigmoid" if has_one_label or problem == "multi_label_classification" else None
