"""Packs pieces into one batch, and cuts the batch's output back into each piece's rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.backends.base import BatchOutput, PackedBatch
from encoderq_worker.executor.micro_batch import Piece
from encoderq_worker.request import TokenIds


def pack(pieces: list[Piece]) -> PackedBatch:
    texts: list[TokenIds] = []
    lengths = [0]
    normalize: list[bool] = []
    wants_hidden = False
    for request, first, end, _ in pieces:
        texts += request.tokens[first:end]
        lengths += request.lengths[first:end]
        normalize += [request.normalize] * (end - first)
        wants_hidden |= request.wants_hidden
    return PackedBatch(
        ids=np.concatenate(texts, dtype=np.int32),
        offsets=np.cumsum(lengths, dtype=np.int32),
        normalize=np.array(normalize, np.int32),
        wants_hidden=wants_hidden,
    )


def unpack(
    pieces: list[Piece], batch: PackedBatch, output: BatchOutput
) -> Iterator[tuple[Piece, NDArray[Any], int | None]]:
    """Each piece, its rows, and the index in its request of a text whose rows are not finite."""
    finite = np.asarray(np.isfinite(output.pooled).all(axis=1))
    if output.hidden is not None:
        finite &= np.logical_and.reduceat(
            np.isfinite(output.hidden).all(axis=1), batch.offsets[:-1]
        )
    all_finite = bool(finite.all())

    start = 0
    for piece in pieces:
        stop = start + piece.end - piece.first
        if piece.request.wants_hidden and output.hidden is not None:
            rows = output.hidden[batch.offsets[start] : batch.offsets[stop]]
        else:
            rows = output.pooled[start:stop]
        broken = None
        if not all_finite and not finite[start:stop].all():
            broken = piece.first + int(finite[start:stop].argmin())
        yield piece, rows, broken
        start = stop
