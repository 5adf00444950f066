"""BERT: learned positions, and a layer norm after each residual sum."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from encoderq_worker.errors import ModelError
from encoderq_worker.models.files import Weights
from encoderq_worker.models.network import Embeddings, Network, Weight

_SUPPORTED = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}


def build(config: Mapping[str, Any], folder: Path) -> Network:
    for setting, supported in _SUPPORTED.items():
        if config.get(setting, supported) != supported:
            raise ModelError(f"{setting} is {config[setting]!r}; BERT supports only {supported!r}")
    weights = Weights(folder, prefix="bert.")
    width, inner = config["hidden_size"], config["intermediate_size"]
    eps = config.get("layer_norm_eps", 1e-12)

    def affine(name: str, *shape: int) -> tuple[Weight, Weight]:
        return weights.get(f"{name}.weight", *shape), weights.get(f"{name}.bias", shape[0])

    def table(name: str, rows: int) -> Weight:
        return weights.get(f"embeddings.{name}_embeddings.weight", rows, width)

    # A lone text is all of segment 0, so that row is added to the positions once, here.
    segments = table("token_type", config.get("type_vocab_size", 2))
    positions = table("position", config["max_position_embeddings"]) + segments[0]
    words = table("word", config["vocab_size"])
    net = Network(Embeddings(words, positions, *affine("embeddings.LayerNorm", width), eps))

    x = net.input
    for number in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{number}"
        parts = [
            affine(f"{layer}.attention.self.{part}", width, width)
            for part in ("query", "key", "value")
        ]
        qkv = net.linear(x, *(np.concatenate(each) for each in zip(*parts, strict=True)))
        y = net.attention(qkv, config["num_attention_heads"])
        y = net.linear(y, *affine(f"{layer}.attention.output.dense", width, width))
        x = net.add_norm(y, x, *affine(f"{layer}.attention.output.LayerNorm", width), eps)
        y = net.gelu(net.linear(x, *affine(f"{layer}.intermediate.dense", inner, width)))
        y = net.linear(y, *affine(f"{layer}.output.dense", width, inner))
        x = net.add_norm(y, x, *affine(f"{layer}.output.LayerNorm", width), eps)
    return net
