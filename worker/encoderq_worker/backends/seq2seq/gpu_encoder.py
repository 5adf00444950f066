"""An encoder-decoder's encoder on the GPU, and what it shares with the decoder."""

from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from encoderq_kernels import decoder_launch, gemm_launch, launch
from encoderq_kernels.decoder_reference import HOP_SAMPLES
from encoderq_kernels.gemm_sources import LARGE_TILE
from encoderq_kernels.reference import Floats
from encoderq_worker.backends.cuda import pinned
from encoderq_worker.backends.cuda.activations import allocate_values, launch_kernel
from encoderq_worker.backends.cuda.graphs import Graphs, token_buckets
from encoderq_worker.backends.cuda.loader import Loader
from encoderq_worker.backends.cuda.steps import HALF_TYPES, Gemm, Kernel, split
from encoderq_worker.backends.cuda.weights import DeviceWeights
from encoderq_worker.backends.seq2seq.base import EncoderInput, places_of
from encoderq_worker.backends.seq2seq.passes import AudioPass, DecoderPass
from encoderq_worker.models.stacks import Stacks, map_weights

# With fewer tokens, the large tiles of Hopper's GEMM kernel leave most of the GPU idle.
_MANY_TOKENS = 1024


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


def in_fp16(part: Any, loader: Loader) -> Any:
    """The same tuples, with each weight on the device."""
    return map_weights(part, lambda weight: loader.upload([weight.astype(np.float16)])[0])


#: The launchers, for `AudioPass` and `DecoderPass`.
OPS = SimpleNamespace(**vars(launch) | vars(decoder_launch))


class GpuEncoder:
    """Runs the encoder, and leaves its states' keys and values with the decoder.

    Its products run on our own kernels, which sum into the FP32 residual and need no build.
    """

    def __init__(
        self,
        model: Stacks,
        decoder: DecoderPass,
        most_tokens: int,
        stream: cupy.cuda.Stream,
        direct: bool,
    ) -> None:
        self._network, self._decoder, self._stream = model.encoder, decoder, stream
        self._done = cupy.cuda.Event(disable_timing=True)
        _, slots, self._slot_tokens, _ = decoder.memory.shape
        steps, half = split(model.encoder), HALF_TYPES["fp16"]
        with Loader(direct) as loader:
            self._weights = DeviceWeights(model.encoder, steps, half, loader)
            audio = in_fp16(model.audio_frontend, loader)
        self._values = allocate_values(model.encoder, steps, half, most_tokens)
        self._ids, self._places = (Staged((most_tokens,), np.int32) for _ in range(2))
        self._places.host[:] = -1
        # How many sources there are, and their offsets.
        self._texts = Staged((2 + slots,), np.int32)
        self._tiles = launch.allocate_tiles(most_tokens, slots)
        self._hidden = pinned.empty((most_tokens, model.encoder.output.width), np.float16)
        self._wanted: list[slice] = []
        self._audio = None
        sizes = token_buckets(most_tokens, fine=True)
        if model.audio_frontend:
            shape = most_tokens // self._slot_tokens, self._slot_tokens
            self._audio = AudioPass(OPS, audio, allocate, np.float16, shape)
            self._filters = cupy.asarray(model.audio_frontend.filters)
            windows, frames, _ = self._audio.features.shape
            self._samples = Staged((windows, frames * HOP_SAMPLES), np.int16)
            self._features = pinned.empty(self._audio.features.shape, np.float32)
            sizes = [self._slot_tokens * count for count in range(1, 1 + windows)]
        self._graphs = Graphs(self._stream, sizes, self._enqueue)

    def start(self, sources: list[EncoderInput]) -> None:
        offsets = [0, *accumulate(len(source.ids) for source in sources)]
        tokens = offsets[-1]
        # The last pass may not have read its input yet.
        self._done.synchronize()
        if self._audio:
            with self._stream:
                self._send_audio(sources, self._audio)
        self._texts.host[: 1 + len(offsets)] = [len(sources), *offsets]
        self._ids.host[:tokens] = np.concatenate([source.ids for source in sources])
        self._places.host[:tokens] = places_of(sources, self._slot_tokens)
        self._places.host[tokens : self._graphs.padded(tokens)] = -1
        self._graphs.launch(tokens)
        spans = zip(sources, offsets, offsets[1:], strict=False)
        self._wanted = [slice(start, end) for source, start, end in spans if source.slot is None]
        if self._wanted:
            states = self._values[self._network.output]
            pinned.copy(states.data.ptr, self._hidden[:tokens], self._stream, up=False)
        self._done.record(self._stream)

    def wanted_states(self) -> list[Floats]:
        if self._wanted:
            self._done.synchronize()
        return [self._hidden[span].copy() for span in self._wanted]

    def _enqueue(self, tokens: int) -> None:
        sent, network = self._texts.send(), self._network
        texts = launch.Texts(sent[:1], sent[1:])
        values = {tensor: array[:tokens] for tensor, array in self._values.items()}
        launch.plan_tiles(texts, self._tiles)
        launch.embed(
            texts, self._ids.send(tokens), values[network.input], **self._weights.embeddings
        )
        if self._audio:
            self._audio.add_to(values[network.input])
        for step, weights in self._weights.each(0):
            if isinstance(step, Kernel):
                launch_kernel(step, values, weights, texts, self._tiles)
            elif isinstance(step, Gemm):
                _launch_gemm(step, values[step.inputs[0]], values[step.outputs[0]], *weights)
        self._decoder.remember(values[network.output], self._places.send(tokens))

    def _send_audio(self, sources: list[EncoderInput], audio: AudioPass) -> None:
        for number, (_, audio_features, _) in enumerate(sources):
            features = audio.features[number]
            if audio_features is not None and audio_features.ndim == 1:
                staged, samples = self._samples.host[number], self._samples.device[number]
                staged[: len(audio_features)] = audio_features
                pinned.copy(samples.data.ptr, staged[: len(audio_features)], self._stream, up=True)
                decoder_launch.log_mel(samples[: len(audio_features)], self._filters, features)
            else:
                self._features[number] = audio_features
                pinned.copy(features.data.ptr, self._features[number], self._stream, up=True)


def _launch_gemm(
    step: Gemm,
    x: cupy.ndarray,
    out: cupy.ndarray,
    weight: cupy.ndarray,
    bias: cupy.ndarray | None = None,
) -> None:
    arguments = x, out, weight, bias, step.activation, step.factor
    if step.residual is None and len(x) >= _MANY_TOKENS and gemm_launch.can_write(out):
        gemm_launch.gemm(LARGE_TILE, *arguments)
    else:
        launch.linear(*arguments, accumulate=step.residual is not None)
