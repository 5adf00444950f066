"""ModernBERT: rotary positions, a sliding window in most layers, a gated MLP, and norms first."""

from collections.abc import Mapping
from typing import Any, ClassVar

from encoderq_kernels.reference import ACTIVATIONS, PoolingMode
from encoderq_worker.core.errors import one_of
from encoderq_worker.models.architectures.base import Architecture
from encoderq_worker.models.heads import Dense, Layer, LayerNorm
from encoderq_worker.models.network import Embeddings, Network, equal_heads
from encoderq_worker.models.rope import cos_sin_cache, rope_type
from encoderq_worker.models.weights import Matrix, TensorRef, Weight

_FULL, _SLIDING = "full_attention", "sliding_attention"
# Where files from before transformers 5 keep each kind of layer's base, and its default.
_THETAS = {_FULL: ("global_rope_theta", 160_000.0), _SLIDING: ("local_rope_theta", 10_000.0)}
# The layers' running sum passes 31,000 in ModernBERT-base, and FP16 ends at 65,504. So it is kept
# this much smaller, which the norms that read it undo.
_SHRINK = 16.0


class ModernBert(Architecture):
    prefix = "model."
    classes = ("ModernBert",)
    tokenizer = "TokenizersBackend"
    heeds_tokenizer_class = False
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

    def encoder(self, pairs: bool, max_tokens: int) -> Network:  # noqa: ARG002 (it has no segments)
        config, width, inner = self.config, self.width, self.config["intermediate_size"]
        heads, layers = (
            equal_heads(width, config["num_attention_heads"]),
            config["num_hidden_layers"],
        )
        every = config.get("global_attn_every_n_layers", 3)
        kinds = config.get("layer_types") or [
            _SLIDING if n % every else _FULL for n in range(layers)
        ]
        tables = {
            kind: cos_sin_cache(self._rope(kind), heads.size, max_tokens) for kind in {*kinds}
        }

        shape = config["vocab_size"], width
        token_embeddings = self.weights.matrix("embeddings.tok_embeddings.weight", *shape)
        gain, shift, eps = self._norm("embeddings.norm")
        net = Network(Embeddings(token_embeddings, None, gain / _SHRINK, shift / _SHRINK, eps))
        x = normed = net.input
        for number in range(layers):
            layer, kind = f"layers.{number}", kinds[number]
            window = config.get("local_attention", 128) // 2 if kind == _SLIDING else None
            weight, bias = self._linear(f"{layer}.attn.Wqkv", "attention", 3 * width, width)
            # The first layer has no norm, so it reads the shrunk sum itself.
            y = net.linear(normed, weight if number else weight * _SHRINK, bias)
            y = net.attention(net.rotate(y, heads, tables[kind]), heads, window=window)
            x = net.add(net.linear(y, *self._into_sum(f"{layer}.attn.Wo", "attention", width)), x)
            y = net.norm(x, *self._norm_of_sum(f"{layer}.mlp_norm"))
            y = net.linear(y, *self._linear(f"{layer}.mlp.Wi", "mlp", 2 * inner, width))
            y = net.gated_activation(y, "gelu")
            y = net.linear(y, *self._into_sum(f"{layer}.mlp.Wo", "mlp", inner))
            x = net.add(y, x)
            after = f"layers.{number + 1}.attn_norm" if number + 1 < layers else "final_norm"
            normed = net.norm(x, *self._norm_of_sum(after))
        return net

    def text_classifier(self, labels: int) -> list[Layer]:
        return self.token_classifier(labels)

    def token_classifier(self, labels: int) -> list[Layer]:
        return [*self._transform(), *super().token_classifier(labels)]

    def masked_lm(self, token_embeddings: Matrix) -> list[Layer]:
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

    def _linear(self, name: str, group: str, *shape: int) -> tuple[TensorRef, Weight | None]:
        return self.weights.linear(name, *shape, bias=self.config.get(f"{group}_bias", False))

    def _into_sum(self, name: str, group: str, in_width: int) -> tuple[TensorRef, Weight | None]:
        weight, bias = self._linear(name, group, self.width, in_width)
        return weight * (1 / _SHRINK), None if bias is None else bias / _SHRINK

    def _norm_of_sum(self, name: str) -> tuple[Weight, Weight, float]:
        gain, bias, eps = self._norm(name)
        return gain, bias, eps / _SHRINK**2

    def _rope(self, kind: str) -> dict[str, Any]:
        by_kind = self.config.get("rope_parameters") or {}
        rope = by_kind.get(one_of(_THETAS, kind, "a layer's type")) or {}
        for settings in (by_kind, rope):
            one_of(["default"], rope_type(settings), "rope_type")
        return {"rope_theta": rope.get("rope_theta") or self.config.get(*_THETAS[kind])}
