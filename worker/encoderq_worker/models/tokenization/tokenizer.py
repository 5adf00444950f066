"""Turns texts into token ids, with work that is bounded by the token limit where it can be."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
from tokenizers import CompiledTokenizer, Truncation

from encoderq_worker.core.errors import ModelError
from encoderq_worker.core.types import TokenIds
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenization.files import LoadedTokenizer, load_tokenizer
from encoderq_worker.models.tokenization.spans import Spans

# A tokenizer's own truncation comes after it has done all the work. So a long text is cut to a
# prefix, which grows until it has more tokens than the limit and those that the cut may have
# changed: few at a space, but within a word as many as WordPiece's longest word has letters.
_CHARS_PER_TOKEN = 7
_GROWTH = 4
_MARGIN_AT_SPACE = 4
_MARGIN_IN_WORD = 128
_SPACE_SEARCH_CHARS = 64
_LONGEST_RUN_CHARS = 8192
# transformers takes the spaces out of these, in this order, for a tokenizer that asks for it.
_UNTIDY = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    """A model's tokenizer. It is safe to share between threads, and gives up the GIL."""

    #: Only a model that can tag has it.
    spans: Spans
    # Only a late-interaction model has these.
    skipped_ids: list[int]
    expansion_id: int

    def __init__(self, spec: ModelSpec) -> None:
        late = spec.late_interaction
        markers = late.markers if late else ()
        loaded = load_tokenizer(spec.folder, spec.architecture, spec.lowercase, markers)
        self._compiled = loaded.tokenizer.compile()
        self._untidy = _UNTIDY if loaded.tidies else ()
        self.limit = spec.max_tokens
        self._adds_special = True
        # The kernels do not check ids.
        if max(self._compiled.get_vocab().values()) >= spec.config["vocab_size"]:
            raise ModelError("the tokenizer has more tokens than the model's vocab_size")
        self.template = Template(self._compiled, loaded.gives_segments)
        self._closing = len(self.template.closing)
        if spec.scores_texts and not spec.chat_template:
            self.template.check_pairs(self.limit)
        if "tag" in spec.tasks:
            self.spans = Spans(loaded.tokenizer, self._compiled)
        if late:
            ids = map(self._compiled.token_to_id, late.skipped_words)
            self.skipped_ids = [number for number in ids if number is not None]
        if late and late.expansion:
            self.expansion_id = self._expansion_id(late.expansion.token, loaded)

    def with_limit(self, limit: int | None) -> Self:
        """A tokenizer that cuts texts at `limit`, if that is lower than its own."""
        other = copy(self)
        other.limit = min(limit or self.limit, self.limit)
        return other

    def without_special_tokens(self) -> Self:
        """A tokenizer that adds no tokens around a text, as for one that a chat template made."""
        other = copy(self)
        other._adds_special, other._closing = False, 0
        return other

    def encode(self, texts: Sequence[str]) -> tuple[list[TokenIds], list[bool]]:
        """Each text's ids within the limit, and whether it was cut to fit."""
        chars = _CHARS_PER_TOKEN * (self.limit + _MARGIN_AT_SPACE)
        prefixes = [text if len(text) <= chars else _prefix(text, chars) for text in texts]
        tokens = self.encode_whole(prefixes)
        truncated = [False] * len(texts)
        for index, ids in enumerate(tokens):
            if len(ids) > self.limit or prefixes[index] is not texts[index]:
                enough = self._grow(texts[index], prefixes[index], ids, self.limit)
                tokens[index], truncated[index] = self.cut(enough)
        return tokens, truncated

    def encode_whole(self, texts: Sequence[str]) -> list[TokenIds]:
        """Tokenise texts with no limit, on the ids or on the work."""
        return [
            np.from_dlpack(encoding.ids_dlpack)  # type: ignore[misc]
            for encoding in self._compiled.encode_batch(
                texts, add_special_tokens=self._adds_special
            )
        ]

    def count_whole(self, text: str) -> int:
        return len(self._compiled.encode(text, add_special_tokens=self._adds_special))

    def decode(self, ids: Sequence[int]) -> str:
        """Turn ids into text, without special tokens."""
        text = self._compiled.decode(ids)
        for spaced in self._untidy:
            text = text.replace(spaced, spaced.strip())
        return text

    def count(self, text: str, most: int) -> int:
        """The text's number of tokens, or `most + 1` if it has more than `most`."""
        prefix = _prefix(text, _CHARS_PER_TOKEN * (most + _MARGIN_AT_SPACE))
        return min(len(self._grow(text, prefix, self.encode_whole([prefix])[0], most)), most + 1)

    def cut(self, ids: TokenIds) -> tuple[TokenIds, bool]:
        """The ids within the limit, still ending in the closing special tokens."""
        if len(ids) <= self.limit:
            return ids, False
        ends = ids[: self.limit - self._closing], ids[len(ids) - self._closing :]
        return np.concatenate(ends), True

    def _grow(self, text: str, prefix: str, ids: TokenIds, limit: int) -> TokenIds:
        while len(prefix) < len(text):
            if text[len(prefix)] == " ":
                if len(ids) > limit + _MARGIN_AT_SPACE:
                    break
            elif len(ids) > limit + _MARGIN_IN_WORD and not _ends_in_short_run(prefix):
                break
            prefix = _prefix(text, _GROWTH * len(prefix))
            # Ids past these are never used, and there could be millions.
            enough = Truncation(limit + _MARGIN_IN_WORD + 1)
            more = self._compiled.encode(
                prefix, add_special_tokens=self._adds_special, truncation=enough
            )
            ids = np.array(more.ids, np.int32)
        return ids

    def _expansion_id(self, token: str | None, loaded: LoadedTokenizer) -> int:
        if loaded.pads_left:
            raise ModelError("query expansion is not supported with a tokenizer that pads left")
        token = token or loaded.special.get("mask") or loaded.special.get("eos")
        if token is None or (number := self._compiled.token_to_id(token)) is None:
            raise ModelError(f"the tokenizer lacks the token {token!r}, to expand queries with")
        return number


def _ends_in_short_run(prefix: str) -> bool:
    """How SentencePiece cuts the start of a run like "-----" depends on the run's whole length."""
    return len(prefix) < _LONGEST_RUN_CHARS and prefix[-32:] in prefix[-64:-1]


def _prefix(text: str, chars: int) -> str:
    space = text.find(" ", chars, chars + _SPACE_SEARCH_CHARS)
    return text[: max(space, chars)]


class Template:
    """The special tokens around a text and within a pair, learnt by example from the tokenizer."""

    def __init__(self, tokenizer: CompiledTokenizer, gives_segments: bool) -> None:
        special, single = tokenizer.encode("").ids, tokenizer.encode("a").ids
        #: Whether a text can have no tokens at all, which the kernels cannot run.
        self.is_empty = not special
        opening = sum(a == b for a, b in zip(special, single, strict=False))
        self.opening = np.array(special[:opening], np.int32)
        self.closing = np.array(special[opening:], np.int32)

        self._sample = self.body(np.array(single, np.int32))
        self._pair = tokenizer.encode(("a", "a"))
        between = self.body(np.array(self._pair.ids, np.int32))
        self.middle = between[len(self._sample) : len(between) - len(self._sample)]
        self.pair_tokens = len(special) + len(self.middle)
        self._has_segments = gives_segments and any(self._pair.type_ids)

    def body(self, ids: TokenIds) -> TokenIds:
        """A text's ids without the special ones around them."""
        return ids[len(self.opening) : len(ids) - len(self.closing)]

    def join(self, first: TokenIds, second: TokenIds) -> tuple[TokenIds, int]:
        """From two bodies: the pair's ids, and where its second segment starts, or else 0."""
        parts = (self.opening, first, self.middle, second, self.closing)
        split = len(self.opening) + len(first) + len(self.middle) if self._has_segments else 0
        return np.concatenate(parts, dtype=np.int32), split

    def check_pairs(self, limit: int) -> None:
        ids, split = self.join(self._sample, self._sample)
        segments = [int(place >= split) for place in range(len(ids))]
        if ids.tolist() != self._pair.ids or (split and segments != self._pair.type_ids):
            raise ModelError("the way in which this tokenizer joins a pair is not supported")
        if limit < self.pair_tokens + 2:
            raise ModelError(f"a pair of texts needs max_tokens of {self.pair_tokens + 2} or more")
