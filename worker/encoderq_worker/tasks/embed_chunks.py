"""`embed_chunks`: a vector for each chunk of each text, and where in its text the chunk is."""

from collections.abc import Iterator
from typing import Any

from encoderq_worker.core.errors import invalid, output_too_large
from encoderq_worker.engine.request import EngineOutput
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.chunks import counter, of_chunks
from encoderq_worker.tasks.embed import Embed
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences
from encoderq_worker.tasks.splitter import Splitter


class EmbedChunks(Embed):
    based_on = "embed"
    is_slow = True

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        # Nothing overflows, so that option makes no difference.
        self.is_plain = self.may_truncate = self._is_averaged = False
        self._most = fields.integer("max_tokens", fields.spec.max_tokens) or fields.spec.max_tokens
        self._overlap = fields.integer("overlap", fields.spec.max_tokens, least=0) or 0
        self._max_reply_bytes = fields.config.max_reply_bytes
        self._spans: list[tuple[int, int]] = []

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        count = counter(tokenizer, self._template, [], self._prompt)
        splitter = Splitter(count, self._most, self._overlap)
        if splitter.room < 1:
            taken = self._most - splitter.room
            raise invalid(f"max_tokens must be over {taken}: the prompt's and the special tokens")
        if 2 * self._overlap > splitter.room:
            raise invalid(
                f"overlap may be at most {splitter.room // 2}: half of what max_tokens leaves "
                "beside the prompt and the special tokens"
            )

        def embed(chunks: list[str]) -> Iterator[Sequences]:
            prefix = "" if self._template else self._prompt
            return self._sequences([prefix + chunk for chunk in chunks], tokenizer)

        for part, spans in of_chunks(self.texts, splitter.spans, embed):
            self._spans += spans
            if (size := len(self._spans) * self.bytes_per_text) > self._max_reply_bytes:
                raise output_too_large(f"over {size}", self._max_reply_bytes)
            yield part

    def result(self, output: EngineOutput) -> dict[str, Any]:
        embedded = super().result(output)
        spans = [
            {"index": index, "start": start, "end": end}
            for index, (start, end) in zip(self.items, self._spans, strict=True)
        ]
        return {"vectors": embedded["vectors"], "spans": spans, "tokens": embedded["tokens"]}

    def _read_texts(self, fields: Fields) -> list[str]:
        return fields.texts("texts")
