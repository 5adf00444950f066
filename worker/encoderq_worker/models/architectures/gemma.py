"""Gemma 3's text model, and EmbeddingGemma: a Llama with norms after attention and the MLP too."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from encoderq_worker.models.architectures.llama import FULL, SLIDING, Llama
from encoderq_worker.models.network import Embeddings, Network, Value
from encoderq_worker.models.weights import Weight

# Where files from before transformers 5 keep each kind of layer's base, and its default.
_THETAS = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}


class Gemma3(Llama):
    classes = ("Gemma3Text", "Gemma3")
    tokenizer = "GemmaTokenizer"
    activation_setting = "hidden_activation"
    defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
    }
    has_head_norms = True

    @cached_property
    def is_causal(self) -> bool:
        return not self._is_bidirectional and bool(self.config.get("is_causal", True))

    @cached_property
    def rope(self) -> Mapping[str, Any]:
        return self.rope_of(FULL)

    @property
    def _is_bidirectional(self) -> bool:
        return bool(self.config.get("use_bidirectional_attention"))

    def layer_types(self) -> list[str]:
        every = self.config.get("sliding_window_pattern", 6)
        layers = range(1, 1 + self.config["num_hidden_layers"])
        return list(
            self.config.get("layer_types") or [SLIDING if n % every else FULL for n in layers]
        )

    def has_bias(self, part: str) -> bool:
        return part != "mlp" and bool(self.config.get("attention_bias"))

    def rope_of(self, layer_type: str) -> Mapping[str, Any]:
        return {
            "rope_theta": self.config.get(*_THETAS[layer_type]),
            "original_max_position_embeddings": self.config["max_position_embeddings"],
            **((self.config.get("rope_parameters") or {}).get(layer_type) or {}),
            **((self.config.get("rope_scaling") or {}) if layer_type == FULL else {}),
        }

    def attention_options(self, layer_type: str) -> dict[str, Any]:
        options = super().attention_options(layer_type)
        if self._is_bidirectional and layer_type == SLIDING:
            options["window"] //= 2  # its size counts both sides
        return options | {"scale": self.setting("query_pre_attn_scalar") ** -0.5}

    def embeddings(self) -> Embeddings:
        return replace(super().embeddings(), scale=math.sqrt(self.width))

    def layer(self, net: Network, x: Value, name: str, kind: str, table: Weight) -> Value:
        y = self.attention(net, self.norm(net, x, f"{name}.input_layernorm"), name, kind, table)
        x = net.add(self.norm(net, y, f"{name}.post_attention_layernorm"), x)
        y = self.mlp(net, self.norm(net, x, f"{name}.pre_feedforward_layernorm"), name)
        return net.add(self.norm(net, y, f"{name}.post_feedforward_layernorm"), x)

    def gain(self, name: str, size: int) -> Weight:
        return 1 + super().gain(name, size)
