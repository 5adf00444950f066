"""`encode`: the last hidden state of every token."""

from functools import partial
from typing import Any

from encoderq_worker.errors import Fault, invalid
from encoderq_worker.request import WANTS_HIDDEN, Request, Work
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import of_ids


class Encode(Work):
    wants = WANTS_HIDDEN

    def __init__(self, fields: Fields) -> None:
        self._width = fields.spec.architecture.width
        self._read_items(fields)
        self._dtype = fields.choice("dtype", ("float32", "float16"))
        self.may_truncate = fields.may_truncate()

    def _read_items(self, fields: Fields) -> None:
        if fields.has("input_features"):
            raise Fault("unsupported", "this model takes texts or input_ids, not input_features")
        if fields.has("texts") == fields.has("input_ids"):
            raise invalid("encode needs either texts or input_ids")
        if fields.has("texts"):
            self.texts = fields.texts("texts")
        else:
            self.tokenize = partial(of_ids, fields.token_ids("input_ids"))

    def output_bytes(self, texts: int, tokens: int) -> int:  # noqa: ARG002
        return tokens * self._width * 4

    def result(self, request: Request) -> dict[str, Any]:
        hidden = request.output(self._width).astype(self._dtype, copy=False)
        return {"hidden": hidden, "lengths": request.lengths, "truncated": request.truncated}
