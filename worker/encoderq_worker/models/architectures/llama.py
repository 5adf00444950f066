"""Llama and its relatives. As embedders and rerankers they keep no cache, so they are encoders.

Each layer has an RMSNorm before attention and before a gated MLP, and grouped-query attention.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from encoderq_kernels.reference import Heads, PoolingMode
from encoderq_worker.core.errors import ModelError, one_of
from encoderq_worker.models.architectures.base import RotaryArchitecture
from encoderq_worker.models.heads import Dense, Layer
from encoderq_worker.models.network import Embeddings, Network, Value
from encoderq_worker.models.rope import cos_sin_cache
from encoderq_worker.models.weights import Weight

FULL, SLIDING = "full_attention", "sliding_attention"


class Llama(RotaryArchitecture):
    prefix = "model."
    classes: ClassVar[tuple[str, ...]] = ("Llama",)
    tokenizer = "TokenizersBackend"
    # Users' texts take these models' activations past FP16's range.
    precision = "bf16"
    fixed: ClassVar[Mapping[str, object]] = {"attn_logit_softcapping": None}
    activation_setting = "hidden_act"
    #: What transformers takes for the settings that config.json leaves out.
    defaults: ClassVar[Mapping[str, Any]] = {"hidden_act": "silu", "rms_norm_eps": 1e-6}
    has_head_norms = False

    @cached_property
    def heads(self) -> Heads:
        queries = self.config["num_attention_heads"]
        keys = self.config.get("num_key_value_heads") or queries
        if queries < 1 or keys < 1 or queries % keys:
            raise ModelError(f"{queries} attention heads cannot share {keys} heads of keys")
        return Heads(queries, keys, self.setting("head_dim") or self.width // queries)

    @cached_property
    def is_causal(self) -> bool:
        is_causal = bool(self.config.get("is_causal", True))
        if is_causal and self.config.get("use_bidirectional_attention"):
            raise ModelError(
                "config.json sets use_bidirectional_attention, which transformers ignores for "
                f'{self.config["model_type"]}. Set "is_causal": false if the model was trained '
                "so, and else remove that setting"
            )
        return is_causal

    @property
    def classifier_pooling(self) -> PoolingMode:
        return "cls" if self.classifier_skips_id is not None else "lasttoken"

    @property
    def classifier_skips_id(self) -> int | None:
        padding_id: int | None = self.setting("pad_token_id")
        return padding_id

    def setting(self, name: str) -> Any:
        return self.config.get(name, self.defaults.get(name))

    def layer_types(self) -> list[str]:
        return [FULL] * int(self.config["num_hidden_layers"])

    def has_bias(self, part: str) -> bool:
        """Whether the linear layers of `qkv`, `out` or `mlp` have biases."""
        return bool(self.config.get("mlp_bias" if part == "mlp" else "attention_bias"))

    def rope_of(self, _layer_type: str) -> Mapping[str, Any]:
        return self.rope

    def attention_options(self, layer_type: str) -> dict[str, Any]:
        # A causal window's size counts the query itself.
        window = self.setting("sliding_window") - self.is_causal if layer_type == SLIDING else None
        return {"causal": self.is_causal, "window": window}

    def encoder(self, pairs: bool, max_tokens: int) -> Network:  # noqa: ARG002 (it has no segments)
        kinds = [one_of([FULL, SLIDING], kind, "a layer's type") for kind in self.layer_types()]
        tables = {x: cos_sin_cache(self.rope_of(x), self.heads.size, max_tokens) for x in {*kinds}}
        net = Network(self.embeddings(), has_fp32_residual=True)
        x = net.input
        for number in range(self.config["num_hidden_layers"]):
            x = self.layer(net, x, f"layers.{number}", kinds[number], tables[kinds[number]])
        self.norm(net, x, "norm")
        return net

    def embeddings(self) -> Embeddings:
        shape = self.config["vocab_size"], self.width
        return Embeddings(self.weights.matrix("embed_tokens.weight", *shape))

    def layer(self, net: Network, x: Value, name: str, kind: str, table: Weight) -> Value:
        y = self.attention(net, self.norm(net, x, f"{name}.input_layernorm"), name, kind, table)
        x = net.add(y, x)
        y = self.mlp(net, self.norm(net, x, f"{name}.post_attention_layernorm"), name)
        return net.add(y, x)

    def attention(self, net: Network, x: Value, layer: str, kind: str, table: Weight) -> Value:
        heads, name = self.heads, f"{layer}.self_attn"
        sizes = {"q": heads.width, "k": heads.keys * heads.size, "v": heads.keys * heads.size}
        parts = {f"{name}.{part}_proj": size for part, size in sizes.items()}
        qkv = net.linear(x, *self.weights.joined(parts, self.width, self.has_bias("qkv")))
        gains = None
        if self.has_head_norms:
            gains = np.stack([self.gain(f"{name}.{part}_norm", heads.size) for part in "qk"])
        qkv = net.rotate(qkv, heads, table, gains, self.setting("rms_norm_eps"))
        y = net.attention(qkv, heads, **self.attention_options(kind))
        shape = self.width, heads.width
        return net.linear(
            y, *self.weights.linear(f"{name}.o_proj", *shape, bias=self.has_bias("out"))
        )

    def mlp(self, net: Network, x: Value, layer: str) -> Value:
        inner, bias = self.config["intermediate_size"], self.has_bias("mlp")
        parts = {f"{layer}.mlp.{part}_proj": inner for part in ("gate", "up")}
        y = net.linear(x, *self.weights.joined(parts, self.width, bias))
        y = net.gated_activation(y, self.activation(self.setting(self.activation_setting)))
        return net.linear(
            y, *self.weights.linear(f"{layer}.mlp.down_proj", self.width, inner, bias=bias)
        )

    def norm(self, net: Network, x: Value, name: str) -> Value:
        return net.norm(x, self.gain(name, self.width), None, self.setting("rms_norm_eps"))

    def gain(self, name: str, size: int) -> Weight:
        return self.weights.get(f"{name}.weight", size)

    def text_classifier(self, labels: int) -> list[Layer]:
        return [Dense(*self.weights.affine("score", labels, self.width, bias=False))]

    def logit_score(self, token_ids: tuple[int, ...]) -> list[Layer]:
        """Only these rows of the language-model head are read, and no other logit is computed."""
        if self.config.get("final_logit_softcapping"):
            raise self._lacks("final_logit_softcapping")
        is_tied = self.setting("tie_word_embeddings") and not self.weights.has("lm_head.weight")
        name = "embed_tokens.weight" if is_tied else "lm_head.weight"
        matrix = self.weights.matrix(name, self.config["vocab_size"], self.width)
        true, *false = matrix[np.array(token_ids)]
        return [Dense((true - sum(false))[None], np.zeros(1, np.float32))]


class Mistral(Llama):
    classes = ("Mistral",)
    heeds_tokenizer_class = False
    defaults: ClassVar[Mapping[str, Any]] = {**Llama.defaults, "sliding_window": 4096}

    def layer_types(self) -> list[str]:
        kind = SLIDING if self.setting("sliding_window") else FULL
        return [kind] * int(self.config["num_hidden_layers"])

    def has_bias(self, _part: str) -> bool:
        return False


class Qwen2(Mistral):
    classes = ("Qwen2",)
    tokenizer = "Qwen2Tokenizer"

    def layer_types(self) -> list[str]:
        has_window = self.config.get("use_sliding_window") and self.setting("sliding_window")
        first = self.config.get("max_window_layers", 28)
        layers = range(self.config["num_hidden_layers"])
        implied = [SLIDING if has_window and number >= first else FULL for number in layers]
        return list(self.config.get("layer_types") or implied)

    def has_bias(self, part: str) -> bool:
        return part == "qkv"


class Qwen3(Qwen2):
    classes = ("Qwen3",)
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}
    heeds_tokenizer_class = True
    has_head_norms = True

    def has_bias(self, part: str) -> bool:
        return part != "mlp" and bool(self.config.get("attention_bias"))
