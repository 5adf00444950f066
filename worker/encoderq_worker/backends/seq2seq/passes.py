"""The decoder's cached step, and the audio front end, written once for the CPU and the GPU.

The residual stream is always FP32, since T5's passes FP16's range. What the products read may be
FP16. No method allocates, so each can be captured as a CUDA graph.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from encoderq_kernels.decoder_reference import CHOICE, MAX_FED
from encoderq_worker.models.stacks import AudioFrontend, GenerationConfig, Stacks, Sublayer

#: NumPy's or CuPy's.
Array = Any
#: Takes a shape and a type.
Allocate = Callable[[tuple[int, ...], Any], Array]


def slot_values(model: Stacks, search: GenerationConfig, slot_tokens: int) -> int:
    """How many numbers one slot holds in both caches."""
    places = search.positions + MAX_FED + slot_tokens
    return len(model.decoder.blocks) * places * 2 * model.decoder.inner_width


class AudioPass:
    """Adds Whisper's two convolutions of the log-mel features to the encoder's embeddings."""

    def __init__(
        self,
        ops: Any,
        weights: AudioFrontend,
        allocate: Allocate,
        narrow: Any,
        shape: tuple[int, int],
    ) -> None:
        """Allocate a pass. `shape` is the most windows at a time, and the positions of one."""
        self._ops, self._weights = ops, weights
        mels, width = weights.filters.shape[1], len(weights.first.weight)
        rows, self._frames = shape[0] * shape[1], 2 * shape[1]
        #: To be filled before `add_to`, a window at a time.
        self.features = allocate((shape[0], self._frames, mels), np.float32)
        self._unfolded = allocate((2 * rows, 3 * mels), narrow)
        self._convolved = allocate((2 * rows, width), narrow)
        self._halved = allocate((rows, 3 * width), narrow)

    def add_to(self, embeddings: Array) -> None:
        ops, rows = self._ops, len(embeddings)
        features = self.features.reshape(-1, self.features.shape[2])[: 2 * rows]
        unfolded, convolved = self._unfolded[: 2 * rows], self._convolved[: 2 * rows]
        ops.unfold(features, self._frames, unfolded)
        ops.linear(unfolded, convolved, *self._weights.first, "gelu")
        ops.unfold(convolved, self._frames, self._halved[:rows])
        ops.linear(self._halved[:rows], embeddings, *self._weights.second, "gelu", accumulate=True)


class DecoderPass:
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
        """Allocate a pass. `ops` has the launchers, or the like. Products read `narrow`."""
        self._ops, self._model, self._search = ops, model, search
        stack, (words, width) = model.decoder, model.token_embeddings.shape
        layers, inner, feed_forward = (
            len(stack.blocks),
            stack.inner_width,
            stack.blocks[0].feed_forward,
        )
        self._sum = allocate((rows, width), np.float32)
        self._normed = allocate((rows, width), narrow)
        self._qkv = allocate((rows, 3 * inner), narrow)
        self._queries = allocate((rows, inner), narrow)
        self._attended = allocate((rows, inner), narrow)
        self._inner = allocate((rows, feed_forward.out.weight.shape[1]), narrow)
        self._halves = allocate((rows * stack.is_gated, len(feed_forward.into.weight)), narrow)
        self._cache = allocate((layers, slots, search.positions + MAX_FED, 2 * inner), narrow)
        self.memory = allocate((layers, slots, slot_tokens, 2 * inner), narrow)
        self.logits = allocate((rows, words), np.float32)
        self.choices = allocate((rows,), CHOICE)

    def remember(self, hidden: Array, places: Array) -> None:
        """Put the keys and values of the encoder's states at their `places` in `memory`."""
        for block, layer in zip(self._model.decoder.blocks, self.memory, strict=True):
            rows = layer.reshape(-1, layer.shape[2])
            self._ops.linear(hidden, rows, *block.memory or (), places=places)

    def run(self, rows: Array) -> Array:
        """Run a step, and give each row's choice."""
        ops, model, stack, count = self._ops, self._model, self._model.decoder, len(rows)
        total, attended, normed = self._sum[:count], self._attended[:count], self._normed[:count]
        ops.keep_accepted(rows, self._cache)
        ops.embed_rows(rows, model.token_embeddings, stack.positions, total)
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
        ops.norm(total, normed, *stack.norm)
        ops.linear(normed, logits, head, None, few_rows=True)
        search = self._search
        first_time = search.time_rules.first_id if search.time_rules else len(head)
        ops.argmax(rows, logits, search.allowed, search.watched_id, first_time, choices)
        return choices

    def _enter(self, part: Sublayer, out: Array, **options: Any) -> Array:
        normed = self._normed[: len(out)]
        self._ops.norm(self._sum[: len(out)], normed, *part.norm)
        self._ops.linear(normed, out, *part.into, few_rows=True, **options)
        return out

    def _leave(self, part: Sublayer, x: Array, scale: float = 1.0) -> None:
        total = self._sum[: len(x)]
        self._ops.linear(x, total, *part.out, scale=scale, accumulate=True, few_rows=True)

    def _feed_forward(self, part: Sublayer, rows: int) -> None:
        stack, inner = self._model.decoder, self._inner[:rows]
        if stack.is_gated:
            halves = self._enter(part, self._halves[:rows])
            self._ops.gated_activation(halves, inner, stack.activation, 1 / stack.headroom)
        else:
            self._enter(part, inner, activation=stack.activation, scale=1 / stack.headroom)
        self._leave(part, inner, stack.headroom)
