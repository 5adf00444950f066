"""`embed_tokens`, and `rerank` by MaxSim: the tasks of models that give a vector for each token."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from encoderq_kernels.reference import unit_length
from encoderq_worker.core.errors import RequestFailure, invalid
from encoderq_worker.core.types import TokenIds
from encoderq_worker.engine.request import WANTS_HEAD, WANTS_HIDDEN, WANTS_SPLITS, EngineOutput
from encoderq_worker.models.late_interaction import LateInteraction, Role
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams, best_first
from encoderq_worker.tasks.chunks import best_of_windows, counter, of_rerank_windows
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences, of_texts


class _TokenVectors(TaskParams):
    """Tokenises queries and documents, and keeps the vectors of the tokens that count."""

    is_plain = False

    def __init__(self, fields: Fields) -> None:
        self._spec = spec = fields.spec
        self._late = cast(LateInteraction, spec.late_interaction)
        self._width = spec.head_layers[-1].width if spec.head_layers else spec.architecture.width
        self.bytes_per_token = 4 * self._width
        self.wants = WANTS_SPLITS | (WANTS_HEAD if spec.head_layers else WANTS_HIDDEN)
        # For each sequence, which of its tokens get a vector.
        self._kept: list[NDArray[np.bool_]] = []

    def _sequences(
        self, texts: Sequence[str], role: Role, tokenizer: Tokenizer
    ) -> Iterator[Sequences]:
        late = self._late
        limited = tokenizer.with_limit(
            late.query_length if role == "query" else late.document_length
        )
        for part in of_texts(texts, limited):
            part.limit, part.splits = limited.limit, [0] * len(part.tokens)
            if role == "query" and late.expansion:
                part.splits = list(map(len, part.tokens))
                length, filler = min(late.expansion.length, limited.limit), tokenizer.expansion_id
                part.tokens = [_expanded(ids, length, filler) for ids in part.tokens]
            self._kept += [self._is_kept(ids, role, tokenizer) for ids in part.tokens]
            yield part

    def _is_kept(self, ids: TokenIds, role: Role, tokenizer: Tokenizer) -> NDArray[np.bool_]:
        kept = ~np.isin(ids, tokenizer.skipped_ids if role in self._late.skips_in else [])
        if role == "document" and self._late.kept_ids:
            kept &= np.isin(ids, self._late.kept_ids)
        return kept

    def _vectors(self, output: EngineOutput) -> tuple[NDArray[Any], list[int]]:
        """The kept tokens' vectors, end to end, and how many each sequence has."""
        kept = np.concatenate([np.zeros(0, np.bool_), *self._kept])
        vectors = output.rows(self._width)[kept, : self._spec.dimensions].astype(np.float32)
        if self._spec.normalize or self._spec.truncate_dim:
            vectors = unit_length(vectors)
        return vectors, list(map(np.count_nonzero, self._kept))


def _expanded(ids: TokenIds, length: int, filler: int) -> TokenIds:
    return np.pad(ids, (0, max(length - len(ids), 0)), constant_values=filler)


class EmbedTokens(_TokenVectors):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        roles: tuple[Role, ...] = ("document", "query")
        self._role = fields.choice("prompt_name", roles)
        self.texts = fields.texts("texts", fields.spec.prompts.get(self._role, ""))
        self._dtype = fields.choice("dtype", ("float32", "float16"))
        self.may_truncate = fields.may_truncate()

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        return self._sequences(self.texts, self._role, tokenizer)

    def result(self, output: EngineOutput) -> dict[str, Any]:
        vectors, lengths = self._vectors(output)
        vectors = vectors.astype(self._dtype, copy=False)
        return {"vectors": vectors, "lengths": list(map(int, lengths)), "truncated": self.truncated}


class RerankByMaxSim(_TokenVectors):
    """A text's score is the sum, over the query's vectors, of each one's best match in the text."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        if (query := fields.text("query")) is None:
            raise invalid("query is required")
        self._query = fields.spec.prompts.get("query", "") + query
        self._prompt, self.texts = fields.spec.prompts.get("document", ""), fields.texts("texts")
        fields.check_repeated(self._prompt, len(self.texts))
        overflow = fields.overflow()
        self.may_truncate, self._is_chunked = overflow != "error", overflow == "chunk"
        self._top_k, self._is_unit = fields.top_k(), fields.scores() == "unit"

    def tokenize(self, tokenizer: Tokenizer) -> Iterator[Sequences]:
        """The texts' sequences, and last the query's, so that errors count the texts from 0."""

        def documents(texts: Sequence[str]) -> Iterator[Sequences]:
            return self._sequences([self._prompt + text for text in texts], "document", tokenizer)

        if self._is_chunked:
            count = counter(tokenizer, None, [], self._prompt)
            most = tokenizer.with_limit(self._late.document_length).limit
            yield from of_rerank_windows(self.texts, count, most, documents)
        else:
            yield from documents(self.texts)
        (query,) = self._sequences([self._query], "query", tokenizer)
        if query.truncated[0] and not self.may_truncate:
            message = f"the query is over the model's limit of {query.limit} tokens"
            raise RequestFailure("too_large", message)
        # A failure of the query's is laid at the first text.
        query.items = [0] if self._is_chunked else []
        yield query

    def result(self, output: EngineOutput) -> dict[str, Any]:
        vectors, lengths = self._vectors(output)
        *texts, query = np.split(vectors, np.cumsum(lengths)[:-1])
        scores = np.array([(query @ x.T).max(axis=1).sum() if len(x) else 0.0 for x in texts])
        scores /= max(len(query), 1) if self._late.is_mean or self._is_unit else 1
        tokens, (*truncated, query_was_cut) = output.lengths[:-1], self.truncated
        if items := self.items[:-1]:
            scores, tokens, truncated = best_of_windows(items, scores, tokens, truncated)
        order = best_first(scores, self._top_k).tolist()
        scores = scores.clip(0, 1) if self._is_unit else scores
        return {
            "ranking": [{"index": index, "score": float(scores[index])} for index in order],
            "tokens": tokens,
            "truncated": [was_cut or query_was_cut for was_cut in truncated],
        }
