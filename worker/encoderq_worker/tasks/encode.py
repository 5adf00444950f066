"""`encode`: the last hidden state of every token."""

from typing import Any

from encoderq_worker.errors import Fault, invalid
from encoderq_worker.request import Request, TokenIds
from encoderq_worker.tasks.fields import Fields


class Encode:
    normalize = False
    wants_hidden = True

    def __init__(self, fields: Fields) -> None:
        if fields.has("input_features"):
            raise Fault("unsupported", "this model takes texts or input_ids, not input_features")
        if fields.has("texts") == fields.has("input_ids"):
            raise invalid("encode needs either texts or input_ids")
        self._width = fields.spec.dimensions
        self.texts = fields.texts("texts") if fields.has("texts") else []
        self.input_ids: list[TokenIds] | None = (
            fields.token_ids("input_ids") if fields.has("input_ids") else None
        )
        self._dtype = fields.choice("dtype", ("float32", "float16"))
        self.may_truncate = fields.choice("overflow", ("truncate", "error")) == "truncate"

    def output_bytes(self, texts: int, tokens: int) -> int:  # noqa: ARG002
        return tokens * self._width * 4

    def result(self, request: Request) -> dict[str, Any]:
        hidden = request.output(self._width).astype(self._dtype, copy=False)
        return {"hidden": hidden, "lengths": request.lengths, "truncated": request.truncated}
