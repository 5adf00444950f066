"""`generate`: the text that greedy search gives for each text."""

from typing import Any, cast

from encoderq_worker.engine.request import Decoding, EngineOutput
from encoderq_worker.models.architectures import EncoderDecoder
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.fields import Fields, read_lookahead

_DEFAULT_NEW_TOKENS = 256


class Generate(TaskParams):
    def __init__(self, fields: Fields) -> None:
        search = cast(EncoderDecoder, fields.spec.architecture).search
        self._end_id = search.end_id
        self.texts = fields.texts("texts")
        most = fields.integer("max_new_tokens", search.positions - 1) or _DEFAULT_NEW_TOKENS
        self.bytes_per_text = 4 * most
        self.decoding = Decoding(most, read_lookahead(fields))
        self.may_truncate = fields.may_truncate()

    def result(self, output: EngineOutput) -> dict[str, Any]:
        generated = output.in_order()
        return {
            "texts": [self.tokenizer.decode(each.ids) for each in generated],
            "finish_reasons": [
                "end_id" if each.ids[-1] == self._end_id else "length" for each in generated
            ],
            "tokens": [len(each.ids) for each in generated],
            "steps": [each.steps for each in generated],
            "truncated": self.truncated,
        }
