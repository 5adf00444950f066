"""`generate`: the text that greedy search gives for each text."""

from collections.abc import Iterator
from typing import Any, cast

from encoderq_worker.engine.generation.sequence import Decoding
from encoderq_worker.engine.request import Request, Sequences
from encoderq_worker.models.architectures import EncoderDecoder
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.fields import Fields, read_lookahead
from encoderq_worker.tasks.sequences import of_texts

_DEFAULT_NEW_TOKENS = 256


class Generate(Decoding):
    max_new_tokens: int

    def __init__(self, fields: Fields) -> None:
        super().__init__()
        search = cast(EncoderDecoder, fields.spec.architecture).search
        self._end_id = search.end_id
        self.texts = fields.texts("texts")
        asked = fields.whole("max_new_tokens", search.positions - 1)
        self.max_new_tokens = asked or _DEFAULT_NEW_TOKENS
        self.lookahead = read_lookahead(fields)
        self.may_truncate = fields.may_truncate()

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        self._decode = tokenizer.decode
        return of_texts(self.texts, tokenizer)

    def output_bytes(self, texts: int, tokens: int) -> int:  # noqa: ARG002
        return texts * self.max_new_tokens * 4

    def result(self, request: Request) -> dict[str, Any]:
        generated = [self.generated[index] for index in range(len(request.lengths))]
        return {
            "texts": [self._decode(ids) for ids, _ in generated],
            "finish_reasons": [
                "end_id" if ids[-1] == self._end_id else "length" for ids, _ in generated
            ],
            "tokens": [len(ids) for ids, _ in generated],
            "steps": [steps for _, steps in generated],
            "truncated": request.truncated,
        }
