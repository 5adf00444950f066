"""The decode batch: the sequences that hold a slot, and greedy search over all of them.

A sequence is in its context until the cache has all its tokens but the last, and generates from
then on. Those that are fed one token cost no Python of their own.
"""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from encoderq_kernels.decoder_reference import MASK_WORDS, MAX_FED, ROW, Rows, pack_masks
from encoderq_kernels.reference import Ints
from encoderq_worker.backends.seq2seq.base import DecoderBackend
from encoderq_worker.core.types import Lookahead
from encoderq_worker.engine.generation.lookahead import MaskLayout, NgramProposer
from encoderq_worker.engine.generation.slots import Sequence
from encoderq_worker.engine.generation.timestamps import next_rules

CAUSAL = MaskLayout(np.arange(MAX_FED, dtype=np.int32), pack_masks(np.tri(MAX_FED, dtype=np.bool_)))


class DecodingBuffers:
    """What each slot is fed next. A layout's first row has offset 0, and sees only itself."""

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

    def feed(self, slot: int, tokens: Ints | list[int], layout: MaskLayout) -> None:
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
        rows = np.zeros(len(owners), ROW)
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


class DecodeBatch:
    """Greedy search over the running sequences. None may join or leave until a step is accepted."""

    def __init__(self, backend: DecoderBackend) -> None:
        self._backend, self._search, slots = backend, backend.search, backend.max_batch_size
        self._buffers = DecodingBuffers(slots, self._search.rules)
        # By slot: its tokens from the start token on, how many there are and may be, and its steps.
        self._history = np.zeros((slots, self._search.positions), np.int32)
        self._known, self._limit, self._steps = np.zeros((3, slots), np.int32)
        # By slot, too. `_timed_from` is the length with the prompt, if timestamps follow, else 0.
        self._log_probability, self._timed_from = np.zeros(slots), np.zeros(slots, np.int32)
        self._sequences: dict[int, Sequence] = {}
        self._in_context: dict[int, Sequence] = {}
        self._asking_for_lookahead: dict[int, Sequence] = {}
        # Of the step in flight.
        self._slots = np.empty(0, np.int32)
        self._reading: dict[int, Sequence] = {}
        self._first_rows = np.zeros(slots, np.int32)
        self._guessing: list[tuple[int, NgramProposer]] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def join(self, sequence: Sequence) -> None:
        slot, buffers, search = sequence.slot, self._buffers, self._search
        self._sequences[slot] = self._in_context[slot] = sequence
        decoding = sequence.decoding
        if decoding.lookahead:
            self._asking_for_lookahead[slot] = sequence
        self._known[slot] = self._history[slot] = 0
        self._append(slot, [search.start_id, *sequence.tokens])
        self._limit[slot] = 1 + (decoding.max_new_tokens or search.positions - 1)
        self._steps[slot], self._log_probability[slot] = sequence.steps, sequence.log_probability
        prompted = 1 + decoding.detects_language + len(decoding.prompt)
        self._timed_from[slot] = prompted * decoding.has_timestamps
        buffers.past[slot] = buffers.moved[slot] = 0
        buffers.encoded[slot] = sequence.length

    def leave(self, sequence: Sequence) -> None:
        """Take a sequence out. It keeps its tokens, and can join again in any slot."""
        if self._sequences.pop(slot := sequence.slot, None):
            self._in_context.pop(slot, None)
            self._asking_for_lookahead.pop(slot, None)
            sequence.tokens = self._history[slot, 1 : self._known[slot]].tolist()
            sequence.steps = int(self._steps[slot])
            sequence.log_probability = float(self._log_probability[slot])

    def next_rows(self, only: Collection[Sequence] | None = None) -> Rows:
        """Make the step's rows: one for each sequence, and the rest for contexts, then lookahead.

        With `only`, the other sequences sit this step out.
        """
        buffers, backend = self._buffers, self._backend
        stepping, self._reading, asking = (
            dict(some) if only is None else {x.slot: x for x in only if x.slot in some}
            for some in (self._sequences, self._in_context, self._asking_for_lookahead)
        )
        slots = self._slots = np.fromiter(stepping, np.int32, len(stepping))
        buffers.feed_one_each(slots, self._history[slots, buffers.past[slots]])
        spare = backend.max_rows - len(slots)
        for slot in self._reading:
            unread = self._history[slot, buffers.past[slot] : self._known[slot]]
            buffers.feed(slot, chunk := unread[: min(1 + spare, MAX_FED)], CAUSAL)
            spare -= len(chunk) - 1

        self._guessing = []
        is_small = len(slots) <= backend.lookahead_batch_size
        for slot, sequence in (stepping if is_small else asking).items():
            wish = sequence.decoding.lookahead
            shape = wish if isinstance(wish, Lookahead) else backend.lookahead
            if wish is not False and slot not in self._in_context and shape.most_fed <= 1 + spare:
                spare -= self._look_ahead(sequence, shape) - 1
        rows, self._first_rows[slots] = buffers.gather(slots)
        self._apply_time_rules(rows)
        return rows

    def accept(self, choices: NDArray[np.void]) -> list[Sequence]:
        """Gives those that have finished. One whose logits were not finite ends in -1."""
        buffers, slots, chosen = self._buffers, self._slots, choices["id"]
        self._steps[slots] += 1
        is_plain = np.ones(len(self._known), np.bool_)
        for slot, proposer in self._guessing:
            is_plain[slot] = False
            self._verify(slot, proposer, choices)
        for slot, sequence in self._reading.items():
            is_plain[slot] = False
            self._read_context(sequence, choices)
        if len(plain := slots[is_plain[slots]]):
            self._history[plain, self._known[plain]] = chosen[self._first_rows[plain]]
            self._log_probability[plain] += choices["log_probability"][self._first_rows[plain]]
            self._known[plain] += 1
            buffers.past[plain] += 1

        known = self._known[slots]
        last = self._history[slots, known - 1]
        is_over = (last == self._search.end_id) | (last < 0) | (known >= self._limit[slots])
        return [self._sequences[slot] for slot in slots[is_over].tolist()]

    def _apply_time_rules(self, rows: Rows) -> None:
        """Such a sequence has no lookahead, so only its last row's choice counts."""
        slots, starts = self._slots, self._timed_from[self._slots]
        timed = slots[(starts > 0) & (self._known[slots] >= starts)]
        if len(timed) and (rules := self._search.time_rules):
            known = self._known[timed]
            last = self._first_rows[timed] + self._buffers.generation_lengths[timed] - 1
            found = next_rules(rules, self._history[timed], known, known - self._timed_from[timed])
            rows["rule"][last], rows["earliest"][last] = found

    def _look_ahead(self, sequence: Sequence, shape: Lookahead) -> int:
        if sequence.proposer is None:
            is_text = not sequence.state.request.audio_features
            seed = sequence.state.ids_of(sequence.index).tolist() if is_text else []
            sequence.proposer = NgramProposer(shape, seed)
        slot, proposer = sequence.slot, sequence.proposer
        tokens = proposer.feed(self._history[slot, : self._known[slot]][-3:].tolist())
        self._buffers.feed(slot, tokens, proposer.layout)
        self._guessing.append((slot, proposer))
        return len(tokens)

    def _verify(self, slot: int, proposer: NgramProposer, choices: NDArray[np.void]) -> None:
        buffers, first = self._buffers, self._first_rows[slot]
        own = choices[first : first + buffers.generation_lengths[slot]]
        tokens, row = proposer.accept(own["id"].tolist())
        del tokens[self._limit[slot] - self._known[slot] :]
        if self._search.end_id in tokens:
            del tokens[tokens.index(self._search.end_id) + 1 :]
        self._append(slot, tokens)
        for chooser in (0, *range(row, row + len(tokens) - 1)):
            self._log_probability[slot] += own["log_probability"][chooser]
        buffers.moved[slot], buffers.moved_from[slot] = len(tokens) - 1, buffers.past[slot] + row
        buffers.past[slot] += len(tokens)

    def _read_context(self, sequence: Sequence, choices: NDArray[np.void]) -> None:
        slot, buffers = sequence.slot, self._buffers
        fed = buffers.generation_lengths[slot]
        buffers.past[slot] += fed
        if buffers.past[slot] < self._known[slot]:
            return
        chosen, log_probability, no_speech = choices[self._first_rows[slot] + fed - 1].item()
        decoding, is_first = sequence.decoding, self._known[slot] == 1 and chosen >= 0
        if is_first:
            sequence.first_probability = math.exp(log_probability)
        if is_first and no_speech > decoding.no_speech_above:
            self._append(slot, [self._search.end_id])
        elif is_first and decoding.detects_language:
            self._append(slot, [chosen, *decoding.prompt])
        elif is_first and decoding.prompt:
            self._append(slot, list(decoding.prompt))
        else:
            self._append(slot, [chosen])
            self._log_probability[slot] += log_probability
            del self._in_context[slot]

    def _append(self, slot: int, tokens: list[int]) -> None:
        known = int(self._known[slot])
        self._history[slot, known : known + len(tokens)] = tokens
        self._known[slot] = known + len(tokens)
