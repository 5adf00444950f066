"""The ways from a request's texts to the sequences that the model runs.

Each gives them a share at a time, so that a large request can be ended between two shares.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, compress
from typing import Self

import numpy as np
from msgspec import Struct, field

from encoderq_worker.core.errors import invalid
from encoderq_worker.core.types import TokenIds
from encoderq_worker.models.chat import ChatTemplate
from encoderq_worker.models.tokenization.tokenizer import Tokenizer

_SHARE_CHARS = 262_144
_SHARE_TEXTS = 1024
_LISTS = ("tokens", "truncated", "splits", "items")


class Sequences(Struct, gc=False):
    """What the model runs for some of a request's items."""

    tokens: list[TokenIds]
    truncated: list[bool]
    #: As in `EngineRequest`.
    splits: list[int] = field(default_factory=list)
    items: list[int] = field(default_factory=list)
    #: What they were cut at, if that is less than the model's limit.
    limit: int | None = None

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        lists = ([*chain.from_iterable(getattr(x, name) for x in parts)] for name in _LISTS)
        return cls(*lists, parts[0].limit if parts else None)  # type: ignore[call-arg, arg-type]


def shares(sizes: list[int]) -> Iterator[slice]:
    """Cut items into runs of bounded size. `sizes` are their numbers of characters."""
    first = chars = 0
    for end, size in enumerate(sizes, 1):
        chars += size
        if chars >= _SHARE_CHARS or end - first == _SHARE_TEXTS or end == len(sizes):
            yield slice(first, end)
            first, chars = end, 0


def of_texts(texts: Sequence[str], tokenizer: Tokenizer) -> Iterator[Sequences]:
    for share in shares(list(map(len, texts))):
        yield Sequences(*tokenizer.encode(texts[share]))


def of_ids(rows: list[TokenIds], tokenizer: Tokenizer) -> Iterator[Sequences]:
    cut = list(map(tokenizer.cut, rows))
    yield Sequences([ids for ids, _ in cut], [flag for _, flag in cut])


def of_chats(
    template: ChatTemplate,
    before: Sequence[str],
    texts: Sequence[str],
    prompt: str,
    tokenizer: Tokenizer,
) -> Iterator[Sequences]:
    """Put each text through a chat template, after the query that is `before` it, if any.

    What is too long loses the end of its text, and keeps the end of the template.
    """
    bare, shared = tokenizer.without_special_tokens(), len(prompt) + sum(map(len, before))
    ending = _ending(template, len(before) + 1, prompt, bare)
    for share in shares([shared + len(text) for text in texts]):
        part = Sequences(
            *bare.encode([template.render([*before, x], prompt) for x in texts[share]])
        )
        for ids in compress(part.tokens, part.truncated):
            ids[len(ids) - len(ending) :] = ending
        yield part


def _ending(template: ChatTemplate, count: int, prompt: str, tokenizer: Tokenizer) -> TokenIds:
    """The tokens that a template ends in, whatever its `count` texts are."""
    # No prompt comes after the texts, and it may be very long.
    samples = [template.render([text] * count, prompt[:1]) for text in ("0", "1 2 3 4")]
    a, b = (ids[::-1] for ids in tokenizer.encode_whole(samples))
    size = min(len(a), len(b), tokenizer.limit)
    return a[: int(np.cumprod(a[:size] == b[:size]).sum())][::-1]


def pooled_at_last(parts: Iterator[Sequences], skipped_id: int | None) -> Iterator[Sequences]:
    """With a `skipped_id`, have each sequence pooled at its last token of any other id."""
    for part in parts:
        if skipped_id is not None:
            part.splits = [int(np.flatnonzero(x != skipped_id).max(initial=0)) for x in part.tokens]
        yield part


def after_prompt(texts: Sequence[str], prompt: str, tokenizer: Tokenizer) -> Iterator[Sequences]:
    """Tokenise for a model that does not pool its prompt. `texts` begin with it."""
    skip = _unpooled(prompt, tokenizer)
    for part in of_texts(texts, tokenizer):
        part.splits = [min(skip, max(len(ids) - 1, 0)) for ids in part.tokens]
        yield part


def of_windows(
    texts: Sequence[str], prompt: str, include_prompt: bool, tokenizer: Tokenizer
) -> Iterator[Sequences]:
    """Covers each text with windows, end to end. Texts begin with the prompt, and so do windows."""
    template = tokenizer.template
    prompt_ids = template.body(tokenizer.encode([prompt])[0][0])
    skip = 0 if include_prompt else _unpooled(prompt, tokenizer)
    if 2 * len(prompt_ids) > tokenizer.limit - len(template.opening) - len(template.closing):
        raise invalid("with overflow chunk, the prompt may take at most half of the token limit")
    for share in shares(list(map(len, texts))):
        part = Sequences([], [])
        for item, ids in enumerate(tokenizer.encode_whole(texts[share]), share.start):
            windows = [ids] if len(ids) <= tokenizer.limit else _windows(ids, prompt_ids, tokenizer)
            part.tokens += windows
            part.items += [item] * len(windows)
        part.truncated = [False] * len(part.tokens)
        part.splits = [min(skip, max(len(ids) - 1, 0)) for ids in part.tokens]
        yield part


def _windows(ids: TokenIds, prompt_ids: TokenIds, tokenizer: Tokenizer) -> list[TokenIds]:
    template = tokenizer.template
    body = template.body(ids)
    # The end of a prompt may have merged with the start of its text: "query: " ends in a space.
    shared = int(np.cumprod(body[: len(prompt_ids)] == prompt_ids).sum())
    opening = ids[: len(template.opening) + shared]
    budget = tokenizer.limit - len(opening) - len(template.closing)
    return [
        np.concatenate([opening, body[start : start + budget], template.closing], dtype=np.int32)
        for start in range(shared, len(body), budget)
    ]


def _unpooled(prompt: str, tokenizer: Tokenizer) -> int:
    """How many tokens the prompt takes, with the opening special ones, as the reference counts."""
    return len(tokenizer.encode([prompt])[0][0]) - len(tokenizer.template.closing) if prompt else 0


_GROWTH = 4


def of_pairs(
    firsts: Sequence[str], seconds: Sequence[str | None], tokenizer: Tokenizer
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
                budget = tokenizer.limit - tokenizer.template.pair_tokens
                if truncated and known[second][1] and budget % 2:
                    lengths = _far_enough(first, second, tokenizer.limit, count)
                keep_a, keep_b = longest_first(*lengths, budget)
                ids, split = tokenizer.template.join(a[:keep_a], b[:keep_b])
                truncated = sum(lengths) > budget
            part.tokens.append(ids)
            part.truncated.append(truncated)
            part.splits.append(split)
        yield part


def longest_first(a: int, b: int, budget: int) -> tuple[int, int]:
    """How many tokens of each text are kept. An odd one goes to the longer, or else the second."""
    shorter = min(a, b, budget // 2)
    longer = min(max(a, b), budget - shorter)
    return (longer, shorter) if a > b else (shorter, longer)


def _far_enough(a: str, b: str, most: int, count: Callable[[str, int], int]) -> tuple[int, int]:
    """Counts both texts' tokens until one ends, so the shorter bounds the work."""
    while True:
        most *= _GROWTH
        if min(lengths := (count(a, most), count(b, most))) <= most:
            return lengths
