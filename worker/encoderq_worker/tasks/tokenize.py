"""`tokenize`: each text's token ids. The front end answers it, and the engine never sees it."""

from collections.abc import Iterator
from typing import Any

from encoderq_worker.core.errors import output_too_large
from encoderq_worker.core.types import TokenIds
from encoderq_worker.engine.request import EngineOutput
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences, shares

# What an id takes in the lists of the result.
_BYTES_AN_ID = 32


class Tokenize(TaskParams):
    based_on = "encode"
    is_plain, may_truncate = False, True

    def __init__(self, fields: Fields) -> None:
        spec, self._prompt = fields.spec, fields.prompt()
        self._template = spec.chat_template if "embed" in spec.tasks else None
        self.texts = fields.texts("texts")
        fields.check_repeated(self._prompt, len(self.texts))
        self._max_reply_bytes = fields.config.max_reply_bytes
        self._ids: list[TokenIds] = []

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        template, prompt, size = self._template, self._prompt, 0
        tokenizer = tokenizer.without_special_tokens() if template else tokenizer
        for share in shares([len(prompt) + len(text) for text in self.texts]):
            ids = tokenizer.encode_whole(
                [
                    template.render([x], prompt) if template else prompt + x
                    for x in self.texts[share]
                ]
            )
            self._ids += ids
            if (size := size + _BYTES_AN_ID * sum(map(len, ids))) > self._max_reply_bytes:
                raise output_too_large(f"over {size}", self._max_reply_bytes)
            yield Sequences([], [])

    def result(self, _output: EngineOutput) -> dict[str, Any]:
        return {"ids": [ids.tolist() for ids in self._ids]}
