"""`rerank`: texts in the order of how well they answer a query."""

from collections.abc import Iterator
from typing import Any

from encoderq_kernels.reference import Activation
from encoderq_worker.core.errors import invalid
from encoderq_worker.engine.request import WANTS_SPLITS, EngineOutput
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams, best_first, scores_of
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences, of_chats, of_pairs, pooled_at_last


class Rerank(TaskParams):
    wants = WANTS_SPLITS
    bytes_per_text = 4
    is_plain = False

    def __init__(self, fields: Fields) -> None:
        if (query := fields.text("query")) is None:
            raise invalid("query is required")
        self.texts = fields.texts("texts")
        self._spec, self._query, self._prompt = fields.spec, query, fields.prompt()
        if fields.spec.chat_template:
            fields.check_repeated(self._prompt + query, len(self.texts), "the prompt and the query")
        self._top_k = fields.top_k()
        own = fields.spec.score_activation or "sigmoid"
        activations: dict[str, Activation] = {"model": own, "raw": "identity", "unit": "sigmoid"}
        self._activation = activations[fields.scores()]
        self.may_truncate = fields.may_truncate()

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        if template := self._spec.chat_template:
            parts = of_chats(template, [self._query], self.texts, self._prompt, tokenizer)
        else:
            parts = of_pairs([self._prompt + self._query] * len(self.texts), self.texts, tokenizer)
        return pooled_at_last(parts, self._spec.classifier_skips_id)

    def result(self, output: EngineOutput) -> dict[str, Any]:
        logits = output.rows(1)
        scores = scores_of(logits, self._activation)[:, 0].tolist()
        order = best_first(logits[:, 0], self._top_k).tolist()
        ranking = [{"index": index, "score": scores[index]} for index in order]
        return {"ranking": ranking, "tokens": output.lengths, "truncated": self.truncated}
