"""The encoder's pass and the decoder's step, written once for the kernels and their references.

The sum that runs through the blocks is always FP32, since T5's passes FP16's range. What the
products read may be FP16. No method allocates, so each can be captured as a CUDA graph.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from encoderq_kernels.decoder_reference import CHOICE, MAX_FED
from encoderq_worker.models.stacks import GenerationConfig, Stack, Stacks, Sublayer

#: NumPy's or CuPy's.
Array = Any
#: Takes a shape and a type.
Allocate = Callable[[tuple[int, ...], Any], Array]


def slot_values(model: Stacks, search: GenerationConfig, slot_tokens: int) -> int:
    """How many numbers one slot holds in both caches."""
    places = search.positions + MAX_FED + slot_tokens
    return len(model.decoder.blocks) * places * 2 * model.decoder.inner_width


class _Pass:
    def __init__(
        self, ops: Any, model: Stacks, stack: Stack, allocate: Allocate, narrow: Any, rows: int
    ) -> None:
        """Allocate a pass on `decoder_reference` or `decoder_launch`. Products read `narrow`."""
        self._ops, self._model, self._stack = ops, model, stack
        self._few_rows = stack is model.decoder
        width, inner = model.token_embeddings.shape[1], stack.inner_width
        feed_forward = stack.blocks[0].feed_forward
        self._sum = allocate((rows, width), np.float32)
        self._normed = allocate((rows, width), narrow)
        self._qkv = allocate((rows, 3 * inner), narrow)
        self._attended = allocate((rows, inner), narrow)
        self._inner = allocate((rows, feed_forward.out.weight.shape[1]), narrow)
        if model.activation == "gated-gelu":
            self._halves = allocate((rows, len(feed_forward.into.weight)), narrow)

    def _enter(self, part: Sublayer, out: Array, **options: Any) -> Array:
        rows = len(out)
        self._ops.pre_norm(self._sum[:rows], *part.norm, self._normed[:rows])
        self._ops.project(self._normed[:rows], *part.into, out, few_rows=self._few_rows, **options)
        return out

    def _leave(self, part: Sublayer, x: Array, scale: float = 1.0) -> None:
        total = self._sum[: len(x)]
        self._ops.project(x, *part.out, total, scale=scale, add=True, few_rows=self._few_rows)

    def _feed_forward(self, part: Sublayer, rows: int) -> None:
        inner, headroom = self._inner[:rows], self._model.headroom
        if self._model.activation == "gated-gelu":
            self._ops.gated_activation(self._enter(part, self._halves[:rows]), 1 / headroom, inner)
        else:
            self._enter(part, inner, activation=self._model.activation, scale=1 / headroom)
        self._leave(part, inner, headroom)

    def _end(self, rows: int) -> Array:
        self._ops.pre_norm(self._sum[:rows], *self._stack.norm, self._normed[:rows])
        return self._normed[:rows]


class EncoderPass(_Pass):
    def __init__(self, ops: Any, model: Stacks, allocate: Allocate, narrow: Any, rows: int) -> None:
        super().__init__(ops, model, model.encoder, allocate, narrow, rows)
        if audio_frontend := model.audio_frontend:
            mels, width = audio_frontend.filters.shape[1], model.token_embeddings.shape[1]
            self._frames = 2 * len(model.encoder.positions)  # type: ignore[arg-type]
            #: To be filled before `run`, a window at a time.
            self.features = allocate((2 * rows // self._frames, self._frames, mels), np.float32)
            self._unfolded = allocate((2 * rows, 3 * mels), narrow)
            self._convolved = allocate((2 * rows, width), narrow)
            self._halved = allocate((rows, 3 * width), narrow)

    def run(self, ids: Array, texts: Any, places: Array, memory: Array) -> Array:
        """Gives the states, and leaves their keys and values for the decoder in `memory`."""
        ops, stack, rows = self._ops, self._stack, len(ids)
        self._embed(ids)
        for block in stack.blocks:
            qkv, attended = self._enter(block.attention, self._qkv[:rows]), self._attended[:rows]
            ops.attend_texts(texts, qkv, stack.heads, stack.bias, attended)
            self._leave(block.attention, attended)
            self._feed_forward(block.feed_forward, rows)
        hidden = self._end(rows)
        for block, layer in zip(self._model.decoder.blocks, memory, strict=True):
            ops.project(
                hidden, *block.memory or (), layer.reshape(-1, layer.shape[2]), places=places
            )
        return hidden

    def _embed(self, ids: Array) -> None:
        ops, audio_frontend, rows = self._ops, self._model.audio_frontend, len(ids)
        if audio_frontend is None:
            ops.look_up(ids, self._model.token_embeddings, self._sum[:rows])
            return
        features = self.features.reshape(-1, self.features.shape[2])[: 2 * rows]
        unfolded, convolved = self._unfolded[: 2 * rows], self._convolved[: 2 * rows]
        ops.unfold(features, self._frames, unfolded)
        ops.project(unfolded, *audio_frontend.first, convolved, activation="gelu")
        ops.unfold(convolved, self._frames, self._halved[:rows])
        ops.look_up(ids, self._stack.positions, self._sum[:rows])
        ops.project(
            self._halved[:rows],
            *audio_frontend.second,
            self._sum[:rows],
            activation="gelu",
            add=True,
        )


class DecoderPass(_Pass):
    """The decoder's step. It owns both caches, each `[layers, slots, places, keys and values]`."""

    def __init__(
        self,
        ops: Any,
        model: Stacks,
        allocate: Allocate,
        narrow: Any,
        rows: int,
        *,
        search: GenerationConfig,
        slots: int,
        slot_tokens: int,
    ) -> None:
        stack = model.decoder
        super().__init__(ops, model, stack, allocate, narrow, rows)
        layers, pair = len(stack.blocks), 2 * stack.inner_width
        self._search = search
        self._queries = allocate((rows, stack.inner_width), narrow)
        self._cache = allocate((layers, slots, search.positions + MAX_FED, pair), narrow)
        self.memory = allocate((layers, slots, slot_tokens, pair), narrow)
        self.logits = allocate((rows, len(model.token_embeddings)), np.float32)
        self.choices = allocate((rows,), CHOICE)

    def run(self, rows: Array) -> Array:
        """Gives each row's choice."""
        ops, model, stack, count = self._ops, self._model, self._stack, len(rows)
        attended = self._attended[:count]
        ops.keep_accepted(rows, self._cache)
        ops.embed_rows(rows, model.token_embeddings, stack.positions, self._sum[:count])
        for block, cache, memory in zip(stack.blocks, self._cache, self.memory, strict=True):
            qkv = self._enter(block.attention, self._qkv[:count])
            ops.attend_self(rows, qkv, cache, stack.heads, stack.bias, attended)
            self._leave(block.attention, attended)
            if cross := block.cross_attention:
                queries = self._enter(cross, self._queries[:count])
                ops.attend_encoded(rows, queries, memory, stack.heads, attended)
                self._leave(cross, attended)
            self._feed_forward(block.feed_forward, count)
        logits, choices = self.logits[:count], self.choices[:count]
        head = model.token_embeddings if model.head is None else model.head
        ops.project(self._end(count), head, None, logits, few_rows=True)
        ops.argmax(rows, logits, self._search.allowed, self._search.watched_id, choices)
        return choices
