"""ModernBERT: rotary positions, a sliding window in most layers, a gated MLP, and norms first."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from encoderq_kernels.reference import ACTIVATIONS, PoolingMode
from encoderq_worker.core.errors import one_of
from encoderq_worker.models.architectures.base import Architecture
from encoderq_worker.models.heads import Dense, Layer, LayerNorm
from encoderq_worker.models.network import Embeddings, Network
from encoderq_worker.models.weights import Weight

_FULL, _SLIDING = "full_attention", "sliding_attention"
# Where files from before transformers 5 keep each kind of layer's base, and its default.
_THETAS = {_FULL: ("global_rope_theta", 160_000.0), _SLIDING: ("local_rope_theta", 10_000.0)}
# The layers' running sum passes 31,000 in ModernBERT-base, and FP16 ends at 65,504. So it is kept
# this much smaller, which the norms that read it undo.
_SHRINK = np.float32(16)


class ModernBert(Architecture):
    prefix = "model."
    tokenizer = "TokenizersBackend"
    fixed: ClassVar[Mapping[str, object]] = {
        "hidden_activation": "gelu",
        "rope_scaling": None,
        "is_causal": False,
    }
    masked_lm_dense = "head.dense"

    @property
    def classifier_pooling(self) -> PoolingMode:
        modes: tuple[PoolingMode, ...] = ("cls", "mean")
        return one_of(modes, self.config.get("classifier_pooling", "cls"), "classifier_pooling")

    def encoder(self, pairs: bool) -> Network:  # noqa: ARG002 (it has no segments)
        config, width, inner = self.config, self.width, self.config["intermediate_size"]
        heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
        every = config.get("global_attn_every_n_layers", 3)
        kinds = config.get("layer_types") or [
            _SLIDING if n % every else _FULL for n in range(layers)
        ]
        cos_sin_cache = {
            kind: self._cos_sin_cache(one_of(_THETAS, kind, "a layer's type"))
            for kind in set(kinds)
        }

        token_embeddings = self.weights.get(
            "embeddings.tok_embeddings.weight", config["vocab_size"], width
        )
        gain, bias, eps = self._norm("embeddings.norm")
        net = Network(Embeddings(token_embeddings, None, gain / _SHRINK, bias / _SHRINK, eps))
        x = normed = net.input
        for number in range(layers):
            layer, kind = f"layers.{number}", kinds[number]
            window = config.get("local_attention", 128) // 2 if kind == _SLIDING else None
            weight, bias = self._affine(f"{layer}.attn.Wqkv", "attention", 3 * width, width)
            # The first layer has no norm, so it reads the shrunk sum itself.
            y = net.linear(normed, weight if number else weight * _SHRINK, bias)
            y = net.attention(net.rotate(y, cos_sin_cache[kind]), heads, window=window)
            x = net.add(net.linear(y, *self._into_sum(f"{layer}.attn.Wo", "attention", width)), x)
            y = net.norm(x, *self._norm_of_sum(f"{layer}.mlp_norm"))
            y = net.linear(y, *self._affine(f"{layer}.mlp.Wi", "mlp", 2 * inner, width))
            y = net.linear(net.gated_gelu(y), *self._into_sum(f"{layer}.mlp.Wo", "mlp", inner))
            x = net.add(y, x)
            after = f"layers.{number + 1}.attn_norm" if number + 1 < layers else "final_norm"
            normed = net.norm(x, *self._norm_of_sum(after))
        return net

    def text_classifier(self, labels: int) -> list[Layer]:
        return self.token_classifier(labels)

    def token_classifier(self, labels: int) -> list[Layer]:
        return [*self._transform(), *super().token_classifier(labels)]

    def masked_lm(self, token_embeddings: Weight) -> list[Layer]:
        bias = self.weights.bias(
            "decoder", len(token_embeddings), self.config.get("decoder_bias", True)
        )
        return [*self._transform(), Dense(self.decoder("decoder.weight", token_embeddings), bias)]

    def _transform(self) -> list[Layer]:
        named = self.config.get("classifier_activation", "gelu")
        activation = one_of(ACTIVATIONS, named, "classifier_activation")
        dense = self._affine("head.dense", "classifier", self.width, self.width)
        return [Dense(*dense, activation), LayerNorm(*self._norm("head.norm"))]

    def _affine(self, name: str, group: str, *shape: int) -> tuple[Weight, Weight]:
        return self.weights.affine(name, *shape, bias=self.config.get(f"{group}_bias", False))

    def _norm(self, name: str) -> tuple[Weight, Weight, float]:
        return *self._affine(name, "norm", self.width), self.config.get("norm_eps", 1e-5)

    def _into_sum(self, name: str, group: str, in_width: int) -> tuple[Weight, Weight]:
        weight, bias = self._affine(name, group, self.width, in_width)
        return weight / _SHRINK, bias / _SHRINK

    def _norm_of_sum(self, name: str) -> tuple[Weight, Weight, float]:
        gain, bias, eps = self._norm(name)
        return gain, bias, eps / float(_SHRINK) ** 2

    def _cos_sin_cache(self, kind: str) -> Weight:
        """RoPE's table. Its angles are rounded to FP32 step by step, as they were in training."""
        by_kind = self.config.get("rope_parameters") or {}
        rope = by_kind.get(kind) or {}
        for settings in (by_kind, rope):
            # `type` is its older name.
            one_of(
                ["default"], settings.get("rope_type", settings.get("type", "default")), "rope_type"
            )
        theta = rope.get("rope_theta") or self.config.get(*_THETAS[kind])
        size = self.width // self.config["num_attention_heads"]
        speeds = 1 / (float(theta) ** (np.arange(0, size, 2) / size)).astype(np.float32)
        angles = np.arange(self.positions, dtype=np.float32)[:, None] * speeds
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)
