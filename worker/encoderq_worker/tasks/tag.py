"""`tag`: the entities in each text, grouped as transformers' `simple` aggregation groups them."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.core.types import TokenIds
from encoderq_worker.engine.request import WANTS_HEAD, EngineOutput
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams, scores_of
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences, of_texts

_OUTSIDE = "O"


class Tag(TaskParams):
    wants = WANTS_HEAD
    is_plain = False

    def __init__(self, fields: Fields) -> None:
        self._labels = fields.spec.labels
        self.bytes_per_token = 4 * len(self._labels)
        # Both are kept until the result, so that only entities need be located in their text.
        self._texts, self._tokens = fields.texts("texts"), list[TokenIds]()
        self.may_truncate = fields.may_truncate()

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        for part in of_texts(self._texts, tokenizer):
            self._tokens += part.tokens
            yield part

    def result(self, output: EngineOutput) -> dict[str, Any]:
        logits = output.rows(len(self._labels))
        entities = [
            self._entities(index, logits[start:end])
            for index, (start, end) in enumerate(pairwise([0, *accumulate(output.lengths)]))
        ]
        return {"entities": entities, "truncated": self.truncated}

    def _entities(self, index: int, logits: NDArray[Any]) -> list[dict[str, Any]]:
        logits = self.tokenizer.template.body(logits)
        if not (groups := group(logits.argmax(axis=1), self._labels)):
            return []
        scores = scores_of(logits, None).max(axis=1).tolist()
        # One token more, since where an unknown word ends can depend on the token after it.
        body = self.tokenizer.template.body(self._tokens[index])[: groups[-1][2] + 1]
        starts, ends = (x.tolist() for x in self.tokenizer.spans.find(self._texts[index], body))
        return [
            {
                "label": label,
                "start": starts[first],
                "end": ends[end - 1],
                "score": sum(scores[first:end]) / (end - first),
            }
            for label, first, end in groups
        ]


def group(chosen: NDArray[np.intp], labels: tuple[str, ...]) -> list[tuple[str, int, int]]:
    """Each entity's label, first token and end. A token joins one of its kind unless it is `B-`."""
    kinds, begins, names = _scheme(labels)
    is_first = begins[chosen] | (np.diff(kinds[chosen], prepend=-1) != 0)
    bounds = [*is_first.nonzero()[0].tolist(), len(chosen)]
    groups = [(names[chosen[first]], first, end) for first, end in pairwise(bounds)]
    return [each for each in groups if each[0] != _OUTSIDE]


@cache
def _scheme(labels: tuple[str, ...]) -> tuple[NDArray[np.intp], NDArray[np.bool_], list[str]]:
    kinds = [label[2:] if label.startswith(("B-", "I-")) else label for label in labels]
    return (
        np.unique(kinds, return_inverse=True)[1],
        np.array([label.startswith("B-") for label in labels]),
        [label.split("-", 1)[-1] for label in labels],
    )
