"""GTE: a BERT with rotary positions and a gated MLP. Its published files call it `new`."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from encoderq_worker.models.architectures.base import RotaryArchitecture
from encoderq_worker.models.heads import Dense, Layer, LayerNorm
from encoderq_worker.models.network import Embeddings, Network, equal_heads
from encoderq_worker.models.rope import cos_sin_cache
from encoderq_worker.models.weights import Matrix, TensorRef, Weight, stacked


class Gte(RotaryArchitecture):
    prefix = "gte."
    classes: ClassVar[tuple[str, ...]] = ("Gte", "New")
    tokenizer = "XLMRobertaTokenizer"
    fixed: ClassVar[Mapping[str, object]] = {
        "position_embedding_type": "rope",
        "layer_norm_type": "layer_norm",
        "logn_attention_scale": False,
    }
    masked_lm_dense: ClassVar[str | None] = "lm_head.dense"
    #: The names in the published files, and transformers' own for them.
    renames: ClassVar[Mapping[str, str]] = {
        r"^new\.": "",
        r"^encoder\.layer\.": "layers.",
        r"\.attention\.": ".self_attn.",
        "attn_ln": "post_attention_layernorm",
        "mlp_ln": "post_mlp_layernorm",
        r"lm_head\.norm": "lm_head.layer_norm",
    }
    default_theta = 160_000.0
    default_activation = "gelu"
    default_segments = 1
    has_biases = True

    @property
    def eps(self) -> float:
        return float(self.config.get("layer_norm_eps", 1e-12))

    def encoder(self, pairs: bool, max_tokens: int) -> Network:
        config, width, weights = self.config, self.width, self.weights
        heads = equal_heads(width, config["num_attention_heads"])
        inner = config["intermediate_size"]
        table = cos_sin_cache(self.rope, heads.size, max_tokens)
        activation = self.activation(config.get("hidden_act", self.default_activation))
        net, bias = Network(self._embeddings(pairs, max_tokens)), self.has_biases
        x = net.input
        for number in range(config["num_hidden_layers"]):
            layer = f"layers.{number}"
            y = net.rotate(net.linear(x, *self._qkv(f"{layer}.self_attn")), heads, table)
            y = net.attention(y, heads)
            y = net.linear(y, *weights.linear(f"{layer}.self_attn.o_proj", width, width, bias=bias))
            x = net.add_norm(y, x, *self._norm(f"{layer}.post_attention_layernorm"))
            y = net.gated_activation(
                net.linear(x, self._gate_up(f"{layer}.mlp", inner)), activation
            )
            y = net.linear(y, *weights.linear(f"{layer}.mlp.down_proj", width, inner, bias=bias))
            x = net.add_norm(y, x, *self._norm(f"{layer}.post_mlp_layernorm"))
        return net

    def text_classifier(self, labels: int) -> list[Layer]:
        return [
            Dense(*self.weights.affine("pooler.dense", self.width, self.width), "tanh"),
            Dense(*self.weights.affine("classifier", labels, self.width)),
        ]

    def masked_lm(self, token_embeddings: Matrix) -> list[Layer]:
        bias = self.weights.get("lm_head.decoder.bias", len(token_embeddings))
        return [
            Dense(*self.weights.affine("lm_head.dense", self.width, self.width), "gelu"),
            LayerNorm(*self._norm("lm_head.layer_norm")),
            Dense(self.decoder("lm_head.decoder.weight", token_embeddings), bias),
        ]

    def _embeddings(self, pairs: bool, max_tokens: int) -> Embeddings:
        name, width = "embeddings.{}_embeddings.weight".format, self.width
        words = self.weights.matrix(name("word"), self.config["vocab_size"], width)
        positions = second_segment = None
        if count := self.config.get("type_vocab_size", self.default_segments):
            # Every position adds the first segment's row, as in BERT.
            segments = self.weights.get(name("token_type"), count, width)
            positions = np.broadcast_to(segments[0], (max_tokens, width))
            second_segment = segments[1] - segments[0] if pairs and count > 1 else None
        norm = self._norm("embeddings.LayerNorm")
        return Embeddings(words, positions, *norm, second_segment=second_segment)

    def _qkv(self, name: str) -> tuple[TensorRef, Weight | None]:
        is_packed = self.weights.has(f"{name}.qkv_proj.weight")
        parts = {"qkv": 3 * self.width} if is_packed else dict.fromkeys("qkv", self.width)
        named = {f"{name}.{part}_proj": size for part, size in parts.items()}
        return self.weights.joined(named, self.width, self.has_biases)

    def _gate_up(self, name: str, inner: int) -> TensorRef:
        if self.weights.has(packed := f"{name}.up_gate_proj.weight"):
            both = self.weights.matrix(packed, 2 * inner, self.width)
            return stacked([both[inner:], both[:inner]])
        parts = {f"{name}.{part}_proj": inner for part in ("gate", "up")}
        return self.weights.joined(parts, self.width, bias=False)[0]

    def _norm(self, name: str) -> tuple[Weight, Weight, float]:
        return *self.weights.affine(name, self.width), self.eps
