"""DistilBERT: BERT without segments, under other names."""

from collections.abc import Mapping
from typing import ClassVar

from encoderq_worker.models.architectures.bert import Bert, LayerNames
from encoderq_worker.models.heads import Dense, Layer


class DistilBert(Bert):
    prefix = "distilbert."
    classes = ("DistilBert",)
    fixed: ClassVar[Mapping[str, object]] = {"activation": "gelu"}
    names = LayerNames(
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        norm="output_layer_norm",
    )
    has_segments = False
    masked_lm_dense = "vocab_transform"
    masked_lm_norm = "vocab_layer_norm"
    masked_lm_decoder = "vocab_projector"
    masked_lm_bias = "vocab_projector.bias"

    @property
    def width(self) -> int:
        return int(self.config["dim"])

    @property
    def eps(self) -> float:
        return 1e-12

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.config["n_layers"], self.config["n_heads"], self.config["hidden_dim"]

    def text_classifier(self, labels: int) -> list[Layer]:
        return [
            Dense(*self.weights.affine("pre_classifier", self.width, self.width), "relu"),
            Dense(*self.weights.affine("classifier", labels, self.width)),
        ]
