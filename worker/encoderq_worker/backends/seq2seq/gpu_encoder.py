"""What both passes need on the GPU: weights and runtime buffers."""

from itertools import accumulate
from typing import Any

import cupy
import numpy as np

from encoderq_kernels import decoder_launch, launch
from encoderq_kernels.decoder_reference import HOP_SAMPLES
from encoderq_kernels.reference import Floats
from encoderq_worker.backends.cuda import pinned
from encoderq_worker.backends.cuda.graphs import Graphs, token_buckets
from encoderq_worker.backends.seq2seq.base import EncoderInput, places_of
from encoderq_worker.backends.seq2seq.passes import EncoderPass
from encoderq_worker.models.stacks import AudioFrontend, Stacks


class Staged:
    """A runtime buffer: pinned memory that the host fills, and its copy on the device."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.host = pinned.empty(shape, dtype)
        self.host[:] = 0
        self.device = allocate(shape, dtype)

    def send(self, count: int | None = None) -> cupy.ndarray:
        stream = cupy.cuda.get_current_stream()
        pinned.copy(self.device.data.ptr, self.host[:count], stream, up=True)
        return self.device[:count]


def allocate(shape: tuple[int, ...], dtype: Any) -> cupy.ndarray:
    """Records become rows of int32."""
    if (kind := np.dtype(dtype)).names:
        return cupy.zeros((*shape, kind.itemsize // 4), np.int32)
    return cupy.zeros(shape, kind)


def upload(part: Any) -> Any:
    """The same tuples, with each array on the device in FP16."""
    if isinstance(part, np.ndarray):
        return cupy.asarray(np.ascontiguousarray(part, np.float16))
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(map(upload, part))
    return part


class GpuEncoder:
    """Runs the encoder, and leaves its states' keys and values in `memory`, on the device."""

    def __init__(
        self, model: Stacks, memory: cupy.ndarray, most_tokens: int, stream: cupy.cuda.Stream
    ) -> None:
        self._hearing, self._memory, self._stream = model.audio_frontend, memory, stream
        self._done = cupy.cuda.Event(disable_timing=True)
        _, slots, self._slot_tokens, _ = memory.shape
        self._pass = EncoderPass(decoder_launch, model, allocate, np.float16, most_tokens)
        self._ids, self._places = (Staged((most_tokens,), np.int32) for _ in range(2))
        self._places.host[:] = -1
        # How many sources there are, and their offsets.
        self._texts = Staged((2 + slots,), np.int32)
        self._tiles = launch.allocate_tiles(most_tokens, slots)
        self._hidden = pinned.empty((most_tokens, model.token_embeddings.shape[1]), np.float16)
        self._wanted: list[slice] = []
        sizes = token_buckets(most_tokens, fine=True)
        if self._hearing:
            windows, frames, _ = self._pass.features.shape
            self._samples = Staged((windows, frames * HOP_SAMPLES), np.int16)
            self._features = pinned.empty(self._pass.features.shape, np.float32)
            sizes = [self._slot_tokens * count for count in range(1, 1 + windows)]
        self._graphs = Graphs(self._stream, sizes, self._enqueue)

    def start(self, sources: list[EncoderInput]) -> None:
        offsets = [0, *accumulate(len(source.ids) for source in sources)]
        tokens = offsets[-1]
        # The last pass may not have read its input yet.
        self._done.synchronize()
        if self._hearing:
            with self._stream:
                self._hear(sources, self._hearing)
        self._texts.host[: 1 + len(offsets)] = [len(sources), *offsets]
        self._ids.host[:tokens] = np.concatenate([source.ids for source in sources])
        self._places.host[:tokens] = places_of(sources, self._slot_tokens)
        self._places.host[tokens : self._graphs.padded(tokens)] = -1
        self._graphs.launch(tokens)
        spans = zip(sources, offsets, offsets[1:], strict=False)
        self._wanted = [slice(start, end) for source, start, end in spans if source.slot is None]
        if self._wanted:
            pinned.copy(self._states.data.ptr, self._hidden[:tokens], self._stream, up=False)
        self._done.record(self._stream)

    def wanted_states(self) -> list[Floats]:
        if self._wanted:
            self._done.synchronize()
        return [self._hidden[span].copy() for span in self._wanted]

    def _enqueue(self, tokens: int) -> None:
        texts = self._texts.send()
        launch.plan_tiles(launch.Texts(texts[:1], texts[1:]), self._tiles)
        ids, places = self._ids.send(tokens), self._places.send(tokens)
        self._states = self._pass.run(ids, self._tiles, places, self._memory)

    def _hear(self, sources: list[EncoderInput], audio_frontend: AudioFrontend) -> None:
        for number, (_, audio_features, _) in enumerate(sources):
            features = self._pass.features[number]
            if audio_features is not None and audio_features.ndim == 1:
                staged, samples = self._samples.host[number], self._samples.device[number]
                staged[: len(audio_features)] = audio_features
                pinned.copy(samples.data.ptr, staged[: len(audio_features)], self._stream, up=True)
                decoder_launch.log_mel(
                    samples[: len(audio_features)], audio_frontend.filters, features
                )
            else:
                self._features[number] = audio_features
                pinned.copy(features.data.ptr, self._features[number], self._stream, up=True)
