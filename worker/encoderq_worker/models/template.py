"""The special tokens that a tokenizer puts around a text, and between the two of a pair."""

import numpy as np
from tokenizers import CompiledTokenizer

from encoderq_worker.errors import ModelError
from encoderq_worker.request import TokenIds


class Template:
    """Learnt by example, so that texts can be tokenised apart and put together afterwards."""

    def __init__(self, tokenizer: CompiledTokenizer, gives_segments: bool) -> None:
        special, single = tokenizer.encode("").ids, tokenizer.encode("a").ids
        if not special:
            # The kernels cannot pool a text of no tokens.
            raise ModelError("a tokenizer that adds no special tokens is not supported")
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
