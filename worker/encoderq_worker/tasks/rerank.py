"""`rerank`: texts in the order of how well they answer a query."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from encoderq_kernels.reference import Activation
from encoderq_worker.core.errors import invalid
from encoderq_worker.engine.request import WANTS_SPLITS, EngineOutput
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams, best_first, scores_of
from encoderq_worker.tasks.chunks import best_of_windows, counter, of_rerank_windows
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences, of_chats, of_pairs, pooled_at_last

_MOST_FOR_QUERY = 0.75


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
        overflow = fields.overflow()
        self.may_truncate, self._is_chunked = overflow != "error", overflow == "chunk"

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        def paired(texts: Sequence[str]) -> Iterator[Sequences]:
            if template := self._spec.chat_template:
                parts = of_chats(template, [self._query], texts, self._prompt, tokenizer)
            else:
                parts = of_pairs([self._prompt + self._query] * len(texts), texts, tokenizer)
            return pooled_at_last(parts, self._spec.classifier_skips_id)

        if self._is_chunked:
            return of_rerank_windows(self.texts, *self._window_size(tokenizer), paired)
        return paired(self.texts)

    def result(self, output: EngineOutput) -> dict[str, Any]:
        logits, tokens, truncated = output.rows(1), output.lengths, self.truncated
        if self.items:
            logits, tokens, truncated = best_of_windows(self.items, logits, tokens, truncated)
        scores = scores_of(logits, self._activation)[:, 0].tolist()
        order = best_first(logits[:, 0], self._top_k).tolist()
        ranking = [{"index": index, "score": scores[index]} for index in order]
        return {"ranking": ranking, "tokens": tokens, "truncated": truncated}

    def _window_size(self, tokenizer: Tokenizer) -> tuple[Callable[[str], int], int]:
        """What counts a window's tokens, and how many it may have beside the query."""
        if template := self._spec.chat_template:
            count = counter(tokenizer, template, [self._query], self._prompt)
            if count("") > tokenizer.limit * _MOST_FOR_QUERY:
                message = "with overflow chunk, the query and the prompt may take at most "
                raise invalid(f"{message}{_MOST_FOR_QUERY:.0%} of the token limit")
            return count, tokenizer.limit
        count = counter(tokenizer.without_special_tokens(), None, [], "")
        special = len(tokenizer.template.opening) + len(tokenizer.template.closing)
        query = tokenizer.count(self._prompt + self._query, tokenizer.limit) - special
        # A query of more than half is cut, as it is beside any long text.
        both = tokenizer.limit - tokenizer.template.pair_tokens
        return count, max(both - query, both // 2)
