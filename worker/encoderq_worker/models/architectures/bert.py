"""BERT: learned positions, and a layer norm after each residual sum."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from encoderq_worker.models.architectures.base import Architecture
from encoderq_worker.models.heads import Dense, Layer, LayerNorm
from encoderq_worker.models.network import Embeddings, Network, equal_heads
from encoderq_worker.models.weights import Matrix, Weight


class LayerNames(NamedTuple):
    """What a checkpoint calls a layer, and the parts within it."""

    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    norm: str = "output.LayerNorm"


class Bert(Architecture):
    prefix = "bert."
    classes: ClassVar[tuple[str, ...]] = ("Bert",)
    tokenizer = "BertTokenizer"
    fixed: ClassVar[Mapping[str, object]] = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
    }
    names = LayerNames()
    has_segments = True
    # The two matrices of the text classifier, and the parts of the masked-language head.
    classifier = ("pooler.dense", "classifier")
    masked_lm_dense: ClassVar[str] = "cls.predictions.transform.dense"
    masked_lm_norm = "cls.predictions.transform.LayerNorm"
    masked_lm_decoder = "cls.predictions.decoder"
    masked_lm_bias = "cls.predictions.bias"

    @property
    def eps(self) -> float:
        return float(self.config.get("layer_norm_eps", 1e-12))

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of layers, the number of heads and the inner width."""
        config = self.config
        return (
            config["num_hidden_layers"],
            config["num_attention_heads"],
            config["intermediate_size"],
        )

    @property
    def padding_id(self) -> int | None:
        """The padding token's id, if positions are counted on from it."""
        return None

    @property
    def positions(self) -> int:
        return super().positions - (0 if self.padding_id is None else self.padding_id + 1)

    def relative_bias(self) -> Weight | None:
        return None

    def encoder(self, pairs: bool, max_tokens: int) -> Network:  # noqa: ARG002
        affine, names, width, eps = self.weights.affine, self.names, self.width, self.eps
        linear, (layers, heads, inner) = self.weights.linear, self.sizes
        net, bias = Network(self._embeddings(pairs)), self.relative_bias()
        x = net.input
        for number in range(layers):
            layer = f"{names.layer}.{number}."
            qkv = net.linear(x, *self.weights.joined({layer + n: width for n in names.qkv}, width))
            y = net.attention(qkv, equal_heads(width, heads), bias=bias)
            y = net.linear(y, *linear(layer + names.attention_out, width, width))
            x = net.add_norm(y, x, *affine(layer + names.attention_norm, width), eps)
            y = net.activate(net.linear(x, *linear(layer + names.up, inner, width)), "gelu")
            y = net.linear(y, *linear(layer + names.down, width, inner))
            x = net.add_norm(y, x, *affine(layer + names.norm, width), eps)
        return net

    def text_classifier(self, labels: int) -> list[Layer]:
        first, last = self.classifier
        return [
            Dense(*self.weights.affine(first, self.width, self.width), "tanh"),
            Dense(*self.weights.affine(last, labels, self.width)),
        ]

    def masked_lm(self, token_embeddings: Matrix) -> list[Layer]:
        weights, own_bias = self.weights, f"{self.masked_lm_decoder}.bias"
        bias = weights.get(
            own_bias if weights.has(own_bias) else self.masked_lm_bias, len(token_embeddings)
        )
        return [
            Dense(*weights.affine(self.masked_lm_dense, self.width, self.width), "gelu"),
            LayerNorm(*weights.affine(self.masked_lm_norm, self.width), self.eps),
            Dense(self.decoder(f"{self.masked_lm_decoder}.weight", token_embeddings), bias),
        ]

    def _embeddings(self, pairs: bool) -> Embeddings:
        def table(name: str, rows: int) -> Weight:
            return self.weights.get(f"embeddings.{name}_embeddings.weight", rows, self.width)

        shape = self.config["vocab_size"], self.width
        words = self.weights.matrix("embeddings.word_embeddings.weight", *shape)
        positions = table("position", self.config["max_position_embeddings"])[self.padding_id :]
        second_segment = None
        if self.has_segments:
            # Most tokens are of segment 0, so that row is added to the positions once, here.
            segments = table("token_type", self.config.get("type_vocab_size", 2))
            positions = positions + segments[0]
            if pairs and len(segments) > 1:
                second_segment = segments[1] - segments[0]
        norm = self.weights.affine("embeddings.LayerNorm", self.width)
        return Embeddings(
            words,
            positions,
            *norm,
            self.eps,
            padding_id=self.padding_id,
            second_segment=second_segment,
        )
