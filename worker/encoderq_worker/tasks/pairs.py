"""Makes one sequence of two texts, cut longest first as transformers does."""

from collections.abc import Callable, Iterator
from functools import cache

from encoderq_worker.models.tokenizer import Tokenizer
from encoderq_worker.request import Sequences, TokenIds
from encoderq_worker.tasks.sequences import shares

_GROWTH = 4


def of_pairs(
    firsts: list[str], seconds: list[str | None], tokenizer: Tokenizer
) -> Iterator[Sequences]:
    """An item with no second text is a lone text. A text that is repeated is tokenised once."""
    known: dict[str, tuple[TokenIds, bool]] = {}
    count = cache(tokenizer.count)
    sizes = [
        len(second or "") + (0 if index and first is firsts[0] else len(first))
        for index, (first, second) in enumerate(zip(firsts, seconds, strict=True))
    ]
    for share in shares(sizes):
        texts = dict.fromkeys([*firsts[share], *seconds[share]])
        new = [text for text in texts if text is not None and text not in known]
        known.update(zip(new, zip(*tokenizer.encode(new), strict=True), strict=True))
        part = Sequences([], [])
        for first, second in zip(firsts[share], seconds[share], strict=True):
            (ids, truncated), split = known[first], 0
            if second is not None:
                a, b = tokenizer.template.body(ids), tokenizer.template.body(known[second][0])
                # A text that was cut is longer than it looks.
                lengths = len(a) + truncated, len(b) + known[second][1]
                room = tokenizer.limit - tokenizer.template.pair_tokens
                if truncated and known[second][1] and room % 2:
                    lengths = _far_enough(first, second, tokenizer.limit, count)
                keep_a, keep_b = longest_first(*lengths, room)
                ids, split = tokenizer.template.join(a[:keep_a], b[:keep_b])
                truncated = sum(lengths) > room
            part.tokens.append(ids)
            part.truncated.append(truncated)
            part.splits.append(split)
        yield part


def longest_first(a: int, b: int, room: int) -> tuple[int, int]:
    """How many tokens of each text are kept. An odd one goes to the longer, or else the second."""
    shorter = min(a, b, room // 2)
    longer = min(max(a, b), room - shorter)
    return (longer, shorter) if a > b else (shorter, longer)


def _far_enough(a: str, b: str, most: int, count: Callable[[str, int], int]) -> tuple[int, int]:
    """Counts both texts' tokens until one ends, so the shorter bounds the work."""
    while True:
        most *= _GROWTH
        if min(lengths := (count(a, most), count(b, most))) <= most:
            return lengths
