"""`embed`: one vector for each text."""

from typing import Any

import numpy as np

from encoderq_kernels.twins import unit_length
from encoderq_worker.errors import Fault, invalid
from encoderq_worker.request import Request, TokenIds
from encoderq_worker.tasks.fields import Fields, quoted

# The same for every vector, so that none depends on its batch mates.
INT8_SCALE = 127


class Embed:
    input_ids: list[TokenIds] | None = None
    wants_hidden = False

    def __init__(self, fields: Fields) -> None:
        self._width = fields.spec.dimensions
        self.texts = fields.texts("texts", _prompt(fields))
        self._dimensions = fields.whole("dimensions", self._width) or self._width
        self._dtype = fields.choice("dtype", ("float32", "float16", "int8", "ubinary"))

        normalize = fields.flag("normalize")
        if self._dtype == "int8" and normalize is False:
            raise invalid("int8 vectors are scaled from unit length, so normalize cannot be false")
        by_default = fields.spec.normalize or self._dtype == "int8"
        self.normalize = by_default if normalize is None else normalize

        overflow = fields.choice("overflow", ("truncate", "error", "chunk"))
        if overflow == "chunk":
            raise Fault("unsupported", "overflow cannot be chunk here; use truncate or error")
        self.may_truncate = overflow == "truncate"

    def output_bytes(self, texts: int, tokens: int) -> int:  # noqa: ARG002
        return texts * self._width * 4

    def result(self, request: Request) -> dict[str, Any]:
        vectors = request.output(self._width)
        if self._dimensions < self._width:
            vectors = vectors[:, : self._dimensions]
            vectors = unit_length(vectors) if self.normalize else vectors
        match self._dtype:
            case "float16":
                vectors = vectors.astype(np.float16)
            case "int8":
                vectors = np.rint(vectors * INT8_SCALE).astype(np.int8)
            case "ubinary":
                vectors = np.packbits(vectors > 0, axis=1)
        return {"vectors": vectors, "tokens": request.lengths, "truncated": request.truncated}


def _prompt(fields: Fields) -> str:
    prompt, name = fields.text("prompt"), fields.text("prompt_name")
    if prompt is not None:
        if name is not None:
            raise invalid("give prompt or prompt_name, not both")
        return prompt
    prompts = fields.spec.prompts
    if (name := name or fields.spec.default_prompt_name) is None:
        return ""
    if name not in prompts:
        raise invalid(f"prompt_name is {quoted(name)}, but this model has {list(prompts)}")
    return prompts[name]
