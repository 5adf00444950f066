"""Finds where in a text each WordPiece token came from, which tokenizers 1.0 does not say.

BERT's normaliser treats each character by itself. So a text becomes a stream of normalised bytes,
each of which knows its character, and the tokens use that stream up in order. What a character
becomes is asked of the tokenizer's own parts, since their Unicode tables are not Python's.
"""

import json
import sys

import numpy as np
from numpy.typing import NDArray
from tokenizers import CompiledTokenizer, Tokenizer, models

from encoderq_worker.core.errors import ModelError
from encoderq_worker.core.types import TokenIds

_BY_CHARACTER = {"BertNormalizer", "Lowercase", "NFD", "StripAccents"}
_FIRST_CHARS_A_TOKEN = 8
_GROWTH = 4

Ints = NDArray[np.int64]


class Spans:
    def __init__(self, tokenizer: Tokenizer, compiled: CompiledTokenizer) -> None:
        saved = json.loads(tokenizer.to_str())
        normalizer, model = saved.get("normalizer") or {}, saved["model"]
        steps = {step.get("type") for step in normalizer.get("normalizers", [normalizer]) if step}
        kinds = model["type"], (saved.get("pre_tokenizer") or {}).get("type")
        if kinds != ("WordPiece", "BertPreTokenizer") or steps - _BY_CHARACTER:
            raise ModelError(
                f"tag needs BERT's kind of WordPiece tokenizer, and this model's is {kinds[0]}"
            )
        bytes_alone = {f"<0x{byte:02X}>": byte for byte in range(256)}
        self._bytes = _probe(tokenizer, models.BPE(bytes_alone, [], byte_fallback=True))
        self._words = _probe(tokenizer, models.WordLevel({"?": 0}, "?"))
        # By code point, once seen: its bytes when normalised, and whether it ends a word.
        self._sizes = np.full(sys.maxunicode + 1, -1, np.int8)
        self._separates = np.zeros(sys.maxunicode + 1, np.bool_)

        vocab, goes_on = compiled.get_vocab(), model["continuing_subword_prefix"]
        self._unknown = vocab[model["unk_token"]]
        self._added = {n: token.content for n, token in compiled.added_tokens.items()}
        self._token_sizes = np.zeros(max(vocab.values()) + 1, np.int64)
        for token, number in vocab.items():
            self._token_sizes[number] = len(token.removeprefix(goes_on).encode())
        for number, content in self._added.items():
            self._token_sizes[number] = self._describe(content)[0].sum()

    def find(self, text: str, body: TokenIds) -> tuple[Ints, Ints]:
        """Each token's start and end, in code points. `body` has no special ones around it."""
        chars = _FIRST_CHARS_A_TOKEN * len(body) + 1
        while True:
            prefix = text[:chars]
            sizes, separates = self._describe(prefix)
            origins = np.repeat(np.arange(len(prefix)), sizes)
            ends = self._ends(prefix, body, origins, separates)
            # A word that reaches the end of a prefix may go on after it.
            if chars >= len(text) or (len(ends) and ends[-1] < len(origins)):
                return origins[np.concatenate([[0], ends])[:-1]], origins[ends - 1] + 1
            chars *= _GROWTH

    def _ends(self, text: str, body: TokenIds, origins: Ints, separates: NDArray[np.bool_]) -> Ints:
        """Where each token ends in the stream of normalised bytes."""
        sizes = self._token_sizes[body]
        (unknown,) = (body == self._unknown).nonzero()
        if len(unknown):
            word_of_byte = (2 * np.cumsum(separates) - separates)[origins]
        for place in unknown.tolist():
            start = sizes[:place].sum()
            if start >= len(origins):
                break
            first = origins[start]
            if text.startswith(self._added.get(self._unknown, "\0"), first):
                continue
            # It stands for a whole word, or for as much of it as comes before an added token.
            end = np.searchsorted(word_of_byte, word_of_byte[start], side="right")
            if place + 1 < len(body) and (added := self._added.get(int(body[place + 1]))):
                word = text[first : origins[end - 1] + 1]
                if (within := word.lower().find(added.lower(), 1)) > 0:
                    end = np.searchsorted(origins, first + within)
            sizes[place] = end - start
        return np.cumsum(sizes)

    def _describe(self, text: str) -> tuple[NDArray[np.int8], NDArray[np.bool_]]:
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        if len(new := np.unique(points[self._sizes[points] < 0])):
            characters = list(map(chr, new.tolist()))
            words = self._words.encode_batch([f"a{character}a" for character in characters])
            # The sizes go last: they tell other threads that a character is known.
            self._separates[new] = [len(each) > 1 for each in words]
            self._sizes[new] = list(map(len, self._bytes.encode_batch(characters)))
        return self._sizes[points], self._separates[points]


def _probe(tokenizer: Tokenizer, model: models.Model) -> CompiledTokenizer:
    probe = Tokenizer(model)
    probe.normalizer, probe.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    return probe.compile()
