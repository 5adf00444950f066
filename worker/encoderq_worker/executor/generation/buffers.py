"""The decoding buffers: what each slot is fed in the next step, gathered into rows."""

import numpy as np

from encoderq_kernels.decoder_twins import MASK_WORDS, MAX_FED, ROW, Rows, pack_masks
from encoderq_kernels.twins import Ints
from encoderq_worker.executor.generation.lookahead import Layout

CAUSAL = Layout(np.arange(MAX_FED, dtype=np.int32), pack_masks(np.tri(MAX_FED, dtype=np.bool_)))


class DecodingBuffers:
    """Every array is by slot. In any layout, the first row has offset 0 and sees only itself."""

    def __init__(self, slots: int, rules: Ints) -> None:
        self._rules = rules
        self.generation_lengths = np.zeros(slots, np.int32)
        self.tokens = np.zeros((slots, MAX_FED), np.int32)
        self.position_offsets = np.tile(CAUSAL.offsets, (slots, 1))
        self.packed_masks = np.broadcast_to(CAUSAL.masks, (slots, MAX_FED, MASK_WORDS)).copy()
        # As in `ROW`. A row's position id is `past` plus its offset.
        self.past = np.zeros(slots, np.int32)
        self.encoded = np.zeros(slots, np.int32)
        self.moved = np.zeros(slots, np.int32)
        self.moved_from = np.zeros(slots, np.int32)

    def feed_one_each(self, slots: Ints, tokens: Ints) -> None:
        self.generation_lengths[slots] = 1
        self.tokens[slots, 0] = tokens

    def feed(self, slot: int, tokens: Ints | list[int], layout: Layout) -> None:
        count = self.generation_lengths[slot] = len(tokens)
        self.tokens[slot, :count] = tokens
        self.position_offsets[slot, :count] = layout.offsets[:count]
        self.packed_masks[slot, :count] = layout.masks[:count]

    def gather(self, slots: Ints) -> tuple[Rows, Ints]:
        """The rows of these slots, and the first row of each."""
        lengths = self.generation_lengths[slots]
        firsts = lengths.cumsum(dtype=np.int32) - lengths
        owners = slots.repeat(lengths)
        numbers = np.arange(len(owners)) - firsts.repeat(lengths)
        rows = np.empty(len(owners), ROW)
        rows["slot"], rows["number"] = owners, numbers
        rows["id"] = self.tokens[owners, numbers]
        rows["mask"] = self.packed_masks[owners, numbers]
        rows["past"], rows["encoded"] = self.past[owners], self.encoded[owners]
        rows["moved"], rows["moved_from"] = self.moved[owners], self.moved_from[owners]
        # A guess may run past the last position. It is never accepted that far.
        positions = rows["past"] + self.position_offsets[owners, numbers]
        rows["position"] = positions = np.minimum(positions, len(self._rules) - 1)
        rows["rule"] = self._rules[positions]
        self.moved[slots] = 0
        return rows, firsts
