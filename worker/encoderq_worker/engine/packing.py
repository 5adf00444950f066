"""Packs slices into one batch, and cuts the batch's output back into each slice's rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.backends.base import BatchOutput, PackedBatch
from encoderq_worker.core.types import TokenIds
from encoderq_worker.engine.micro_batch import RequestSlice
from encoderq_worker.engine.request import WANTS_HEAD, WANTS_HIDDEN, WANTS_SPLITS

_OTHER_ROWS = WANTS_HIDDEN | WANTS_HEAD


def pack(slices: list[RequestSlice]) -> PackedBatch:
    texts: list[TokenIds] = []
    lengths = [0]
    normalize: list[bool] = []
    sharing: list[tuple[int, int, int]] = []
    wants = 0
    for part in slices:
        state, first, end = part.state, part.first, part.end
        request = state.request
        if state.prefix:
            rests = [state.ids_of(text)[state.prefix :] for text in range(first + 1, end)]
            texts += [state.ids_of(first), *rests]
            lengths += [state.lengths[first], *map(len, rests)]
            sharing.append((len(normalize), len(normalize) + end - first, state.prefix))
        else:
            texts.append(request.ids[state.offsets[first] : state.offsets[end]])
            lengths += state.lengths[first:end]
        normalize += [request.normalize] * (end - first)
        wants |= request.wants
    batch = PackedBatch(
        ids=np.concatenate(texts, dtype=np.int32),
        offsets=np.fromiter(accumulate(lengths), np.int32, len(lengths)),
        normalize=np.array(normalize, np.int32),
        wants_hidden=bool(wants & WANTS_HIDDEN),
        wants_head=bool(wants & WANTS_HEAD),
        splits=_splits(slices) if wants & WANTS_SPLITS else None,
    )
    return _with_prefixes(batch, sharing) if sharing else batch


def unpack(
    slices: list[RequestSlice], batch: PackedBatch, output: BatchOutput
) -> Iterator[tuple[RequestSlice, NDArray[Any], int | None]]:
    """Give each slice, its rows, and the index in its request of an item that is not finite."""
    finite = _finite(batch, output)
    all_finite = bool(finite.all())

    start = 0
    for part in slices:
        stop = start + part.end - part.first
        if part.state.request.wants & _OTHER_ROWS:
            rows = _other_rows(part.state.request.wants, batch, output, start, stop)
        else:
            rows = output.pooled[start:stop]
        broken = None
        if not all_finite and not finite[start:stop].all():
            broken = part.state.item_of(part.first + int(finite[start:stop].argmin()))
        yield part, rows, broken
        start = stop


def _with_prefixes(batch: PackedBatch, sharing: list[tuple[int, int, int]]) -> PackedBatch:
    """`sharing` has runs of texts: the first, which is whole, their end, and the tokens shared."""
    prefixes = np.zeros((len(batch.normalize), 2), np.int32)
    for first, end, length in sharing:
        prefixes[first + 1 : end] = batch.offsets[first], length
    splits = None if batch.splits is None else np.maximum(batch.splits - prefixes[:, 1], 0)
    return replace(batch, prefixes=prefixes, splits=splits)


def _splits(slices: list[RequestSlice]) -> NDArray[np.int32]:
    splits: list[int] = []
    for part in slices:
        splits += part.state.request.splits[part.first : part.end] or [0] * (part.end - part.first)
    return np.array(splits, np.int32)


def _finite(batch: PackedBatch, output: BatchOutput) -> NDArray[np.bool_]:
    finite = np.asarray(np.isfinite(output.pooled).all(axis=1))
    for by_token in (output.hidden, output.logits):
        if by_token is not None:
            finite &= np.logical_and.reduceat(np.isfinite(by_token).all(axis=1), batch.offsets[:-1])
    if output.terms is not None:
        finite &= [np.isfinite(terms["value"]).all() for terms in output.terms]
    return finite


def _other_rows(
    wants: int, batch: PackedBatch, output: BatchOutput, start: int, stop: int
) -> NDArray[Any]:
    if wants & WANTS_HEAD and output.terms is not None:
        return output.terms[start:stop]
    by_token = output.logits if wants & WANTS_HEAD else output.hidden
    if by_token is None:
        raise RuntimeError("the back end left out an output that the batch wanted")
    return by_token[batch.offsets[start] : batch.offsets[stop]]
