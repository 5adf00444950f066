"""Turns texts into token ids, with work that is bounded by the token limit where it can be."""

import numpy as np
from tokenizers import Truncation

from encoderq_worker.errors import ModelError
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.tokenizer_files import load_tokenizer
from encoderq_worker.request import TokenIds

# A tokenizer's own truncation comes after it has done all the work. So a long text is cut to a
# prefix, which grows until it has more tokens than the limit and those that the cut may have
# changed: few at a space, but within a word as many as WordPiece's longest word has letters.
_CHARS_PER_TOKEN = 7
_GROWTH = 4
_MARGIN_AT_SPACE = 4
_MARGIN_IN_WORD = 128
_SPACE_SEARCH_CHARS = 64
_LONGEST_RUN_CHARS = 8192


class Tokenizer:
    """Safe to share between threads. It gives up the GIL while it works."""

    def __init__(self, spec: ModelSpec) -> None:
        self._compiled = load_tokenizer(spec.folder, spec.lowercase)
        self._limit = spec.max_tokens
        self._prefix_chars = _CHARS_PER_TOKEN * (self._limit + _MARGIN_AT_SPACE)
        self._enough = Truncation(self._limit + _MARGIN_IN_WORD + 1)
        # The kernels do not check ids, and cannot pool a text of no tokens.
        if max(self._compiled.get_vocab().values()) >= spec.config["vocab_size"]:
            raise ModelError("the tokenizer has more tokens than the model's vocab_size")
        special, whole = self._compiled.encode("").ids, self._compiled.encode("a").ids
        if not special:
            raise ModelError("a tokenizer that adds no special tokens is not supported")
        self._closing = sum(a != b for a, b in zip(special, whole, strict=False))

    def encode(self, texts: list[str]) -> tuple[list[TokenIds], list[bool]]:
        """Each text's ids within the limit, and whether it was cut to fit."""
        chars = self._prefix_chars
        prefixes = [text if len(text) <= chars else _prefix(text, chars) for text in texts]
        tokens: list[TokenIds] = [
            np.from_dlpack(encoding.ids_dlpack)  # type: ignore[misc]
            for encoding in self._compiled.encode_batch(prefixes)
        ]
        truncated = [False] * len(texts)
        for index, ids in enumerate(tokens):
            if len(ids) > self._limit or prefixes[index] is not texts[index]:
                enough = self._grow(texts[index], prefixes[index], ids)
                tokens[index], truncated[index] = self.cut(enough)
        return tokens, truncated

    def cut(self, ids: TokenIds) -> tuple[TokenIds, bool]:
        """The ids within the limit, still ending in the closing special tokens."""
        if len(ids) <= self._limit:
            return ids, False
        kept = ids[: self._limit].copy()
        kept[self._limit - self._closing :] = ids[len(ids) - self._closing :]
        return kept, True

    def _grow(self, text: str, prefix: str, ids: TokenIds) -> TokenIds:
        while len(prefix) < len(text):
            if text[len(prefix)] == " ":
                if len(ids) > self._limit + _MARGIN_AT_SPACE:
                    break
            elif len(ids) > self._limit + _MARGIN_IN_WORD and not _ends_in_short_run(prefix):
                break
            prefix = _prefix(text, _GROWTH * len(prefix))
            # Ids past these are never used, and there could be millions.
            ids = np.array(self._compiled.encode(prefix, truncation=self._enough).ids)
        return ids


def _ends_in_short_run(prefix: str) -> bool:
    """How SentencePiece cuts the start of a run like "-----" depends on the run's whole length."""
    return len(prefix) < _LONGEST_RUN_CHARS and prefix[-32:] in prefix[-64:-1]


def _prefix(text: str, chars: int) -> str:
    space = text.find(" ", chars, chars + _SPACE_SEARCH_CHARS)
    return text[: max(space, chars)]
