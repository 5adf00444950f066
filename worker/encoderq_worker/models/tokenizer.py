"""Turns texts into token ids, with work that is bounded by the token limit where it can be."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Truncation

from encoderq_worker.errors import ModelError
from encoderq_worker.models.spans import Spans
from encoderq_worker.models.spec import ModelSpec
from encoderq_worker.models.template import Template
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
# transformers takes the spaces out of these, in this order, for a tokenizer that asks for it.
_UNTIDY = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Tokenizer:
    """Safe to share between threads. It gives up the GIL while it works."""

    #: Only a model that can tag has it.
    spans: Spans

    def __init__(self, spec: ModelSpec) -> None:
        loaded = load_tokenizer(spec.folder, spec.architecture, spec.lowercase)
        self._compiled = loaded.tokenizer.compile()
        self._untidy = _UNTIDY if loaded.tidies else ()
        self.limit = spec.max_tokens
        self._prefix_chars = _CHARS_PER_TOKEN * (self.limit + _MARGIN_AT_SPACE)
        # The kernels do not check ids.
        if max(self._compiled.get_vocab().values()) >= spec.config["vocab_size"]:
            raise ModelError("the tokenizer has more tokens than the model's vocab_size")
        self.template = Template(self._compiled, loaded.gives_segments)
        self._closing = len(self.template.closing)
        if spec.scores_texts:
            self.template.check_pairs(self.limit)
        if "tag" in spec.tasks:
            self.spans = Spans(loaded.tokenizer, self._compiled)

    def encode(self, texts: Sequence[str]) -> tuple[list[TokenIds], list[bool]]:
        """Each text's ids within the limit, and whether it was cut to fit."""
        chars = self._prefix_chars
        prefixes = [text if len(text) <= chars else _prefix(text, chars) for text in texts]
        tokens = self.encode_whole(prefixes)
        truncated = [False] * len(texts)
        for index, ids in enumerate(tokens):
            if len(ids) > self.limit or prefixes[index] is not texts[index]:
                enough = self._grow(texts[index], prefixes[index], ids, self.limit)
                tokens[index], truncated[index] = self.cut(enough)
        return tokens, truncated

    def encode_whole(self, texts: Sequence[str]) -> list[TokenIds]:
        """With no limit, on the ids or on the work."""
        return [
            np.from_dlpack(encoding.ids_dlpack)  # type: ignore[misc]
            for encoding in self._compiled.encode_batch(texts)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""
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
        kept = ids[: self.limit].copy()
        kept[self.limit - self._closing :] = ids[len(ids) - self._closing :]
        return kept, True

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
            ids = np.array(self._compiled.encode(prefix, truncation=enough).ids)
        return ids


def _ends_in_short_run(prefix: str) -> bool:
    """How SentencePiece cuts the start of a run like "-----" depends on the run's whole length."""
    return len(prefix) < _LONGEST_RUN_CHARS and prefix[-32:] in prefix[-64:-1]


def _prefix(text: str, chars: int) -> str:
    space = text.find(" ", chars, chars + _SPACE_SEARCH_CHARS)
    return text[: max(space, chars)]
