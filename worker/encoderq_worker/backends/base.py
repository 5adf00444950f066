"""What the executor and a back end say to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from encoderq_worker.core.types import TokenIds

# Micro-batches in flight at once: one runs while the other is filled or read.
SLOTS = 2
# One more slot, if the device can let a small batch overtake those that are running.
PRIORITY_SLOT = SLOTS
ALL_SLOTS = SLOTS + 1


@dataclass(frozen=True, slots=True)
class PackedBatch:
    """Texts end to end: text `i` is `ids[offsets[i]:offsets[i + 1]]`, and none is empty."""

    ids: NDArray[np.int32]
    offsets: NDArray[np.int32]
    normalize: NDArray[np.int32]
    wants_hidden: bool = False
    #: Whether the network's token head is to run.
    wants_head: bool = False
    #: For each text, where its second part starts: for a classifier the second segment of a pair,
    #: and for a model that does not pool its prompt, what is pooled. 0 and None mean one part.
    splits: NDArray[np.int32] | None = None
    #: For each text, the first row and the length of a prefix that an earlier text has too. The
    #: text's own rows, and its split, leave that prefix out.
    prefixes: NDArray[np.int32] | None = None

    @classmethod
    def of(cls, texts: list[TokenIds], wants_hidden: bool = False) -> Self:
        offsets = np.array([0, *accumulate(map(len, texts))], np.int32)
        ids = np.concatenate(texts, dtype=np.int32)
        return cls(ids, offsets, np.ones(len(texts), np.int32), wants_hidden)


@dataclass(frozen=True, slots=True)
class BatchOutput:
    """Arrays that the caller may keep: a row a text, and if it was wanted, a row a token."""

    pooled: NDArray[np.float32]
    hidden: NDArray[np.floating[Any]] | None
    #: If the token head was wanted: logits, a row a token; or an array of `reference.TERM` a text.
    logits: NDArray[np.float32] | None = None
    terms: NDArray[np.object_] | None = None


class EngineLost(Exception):
    """The device cannot run anything more in this process."""


class Backend(Protocol):
    """Runs batches on a device. Each batch in flight has a slot: its own set of buffers."""

    name: str
    device: str
    #: Of its products, as replies tell it.
    precision: str
    max_batch_size: int
    max_num_tokens: int
    #: The largest batch that is short enough for a live request to wait behind.
    capped_num_tokens: int
    #: The largest batch whose kernels are short enough for a priority batch to run between them.
    overtaken_num_tokens: int
    #: The largest batch of `PRIORITY_SLOT`, or 0 if there is no such slot.
    priority_num_tokens: int
    #: The numbers of tokens that batches are padded to, smallest first. Empty if none is padded.
    buckets: list[int]
    #: Whether a batch may have `prefixes`.
    shares_prefixes: bool

    def forward_async(self, slot: int, batch: PackedBatch) -> None:
        """Start a batch in a free slot, and return at once."""

    def is_done(self, slot: int) -> bool:
        """Whether `forward_sync` would not have to wait."""

    def when_done(self, slot: int, callback: Callable[[], None]) -> None:
        """Call back, from any thread, once the slot's batch has ended in any way."""

    def forward_sync(self, slot: int) -> BatchOutput:
        """Wait for the slot's batch. The slot is free afterwards, even if this raises."""

    def memory_bytes(self) -> int:
        """Memory in use on the device."""
