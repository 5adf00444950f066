"""The end of every pass: from a text's states to its vector, or to a classifier's logits."""

import cupy
import numpy as np

from encoderq_kernels import launch
from encoderq_worker.backends.base import ALL_SLOTS
from encoderq_worker.backends.gpu.layers import Layers
from encoderq_worker.backends.gpu.slot import Buffers
from encoderq_worker.models.network import Network
from encoderq_worker.models.spec import ModelSpec


class TextHead:
    def __init__(self, spec: ModelSpec, network: Network, max_texts: int) -> None:
        self._modes = spec.pooling_modes
        self._skips_prompt = not spec.include_prompt
        self._is_plain = len(self._modes) == 1 and not network.text_layers
        self._layers = Layers(network.text_layers, exact_end=True)
        self._room = [self._layers.allocate(max_texts) for _ in range(ALL_SLOTS)]
        shape = (
            ALL_SLOTS,
            0 if self._is_plain else max_texts,
            len(self._modes) * network.output.width,
        )
        self._joined = cupy.zeros(shape, np.float16)

    def launch(self, buffers: Buffers, hidden: cupy.ndarray) -> None:
        """Enqueue on the current stream. It writes `buffers.pooled`."""
        texts, out = buffers.texts, buffers.pooled
        skips = buffers.splits if self._skips_prompt else None
        if self._is_plain:
            launch.pool(texts, buffers.normalize, hidden, out, self._modes[0], skips)
            return
        # Rows past the last text go through the layers too, and no other row reads them.
        joined, width = self._joined[buffers.slot, : len(out)], hidden.shape[1]
        for number, mode in enumerate(self._modes):
            part = joined[:, number * width : (number + 1) * width]
            launch.pool(texts, None, hidden, part, mode, skips)
        rows = self._layers.launch(joined, self._room[buffers.slot])
        launch.normalize_rows(texts, buffers.normalize, rows, out)
