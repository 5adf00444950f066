"""What an architecture must say about a checkpoint."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from encoderq_kernels.reference import Activation, PoolingMode
from encoderq_worker.core.errors import ModelError, one_of
from encoderq_worker.models.files import read_json
from encoderq_worker.models.heads import Dense, Layer
from encoderq_worker.models.network import Network
from encoderq_worker.models.rope import rope_settings, rope_type
from encoderq_worker.models.stacks import GenerationConfig, Stacks
from encoderq_worker.models.weights import Matrix, Weights

#: A GPU's buffers hold a whole text, so no model takes longer ones, whatever it was trained for.
MOST_TOKENS = 32_768
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}


class Architecture(ABC):
    """Describes one checkpoint. No matrix is read before a back end places it."""

    #: Comes before the names of the encoder's tensors in a checkpoint that has a head.
    prefix: ClassVar[str]
    #: Patterns for other spellings of tensors' names, and ours for each.
    renames: ClassVar[Mapping[str, str]] = {r"\.gamma": ".weight", r"\.beta": ".bias"}
    #: How its classes' names start. A model's own code for them is ignored, and other code refused.
    classes: ClassVar[tuple[str, ...]] = ()
    #: The tokenizer class that transformers takes where the model's files name none.
    tokenizer: ClassVar[str]
    #: Whether it takes the class that they name. For some architectures it believes none.
    heeds_tokenizer_class: ClassVar[bool] = True
    #: Settings in config.json that change the answers, and the one value that each may have.
    fixed: ClassVar[Mapping[str, object]]
    #: Only a checkpoint with a masked-language head has a tensor of this name, plus `.weight`.
    masked_lm_dense: ClassVar[str | None] = None
    #: What `--precision auto` takes on a GPU.
    precision: ClassVar[Literal["fp16", "bf16"]] = "fp16"
    #: Whether it goes to the CPU unasked, where there is a GPU that it cannot use.
    falls_back: ClassVar[bool] = True

    def __init__(self, config: Mapping[str, Any], folder: Path) -> None:
        for setting, supported in self.fixed.items():
            if config.get(setting, supported) != supported:
                raise ModelError(
                    f"{setting} is {config[setting]!r}; {config['model_type']} supports only "
                    f"{supported!r}"
                )
        self.config = config
        self._folder = folder

    @cached_property
    def weights(self) -> Weights:
        def rename(name: str) -> str:
            name = name.removeprefix(self.prefix)
            for pattern, ours in self.renames.items():
                name = re.sub(pattern, ours, name)
            return name

        return Weights(self._folder, rename)

    @property
    def width(self) -> int:
        return int(self.config["hidden_size"])

    @property
    def positions(self) -> int:
        """The most tokens that a text can have."""
        return int(self.config["max_position_embeddings"])

    @property
    def default_max_tokens(self) -> int:
        """The most tokens of a text, unless the model's files give a limit of their own."""
        return self.positions

    @property
    def classifier_pooling(self) -> PoolingMode:
        return "cls"

    @property
    def classifier_skips_id(self) -> int | None:
        """If set, a classifier reads the last token that has another id than this."""
        return None

    @abstractmethod
    def encoder(self, pairs: bool, max_tokens: int) -> Network:
        """Describe the encoder, for texts up to `max_tokens`, which with `pairs` may be pairs."""

    def text_classifier(self, labels: int) -> list[Layer]:  # noqa: ARG002
        """The layers from a text's pooled state to its logits."""
        raise self._lacks("a classifier of texts")

    def token_classifier(self, labels: int) -> list[Layer]:
        """The layers from a token's state to its logits."""
        return [Dense(*self.weights.affine("classifier", labels, self.width))]

    def masked_lm(self, token_embeddings: Matrix) -> list[Layer]:  # noqa: ARG002
        """The layers from a token's state to a logit for each word of the vocabulary."""
        raise self._lacks("a masked-language head")

    def logit_score(self, token_ids: tuple[int, ...]) -> list[Layer]:  # noqa: ARG002
        """The layers from the last token's state to one token's logit, less another's if given."""
        raise self._lacks("a score from the next token's logits")

    def decoder(self, name: str, token_embeddings: Matrix) -> Matrix:
        """A masked-language head's last matrix, which is mostly not stored a second time."""
        if self.config.get("tie_word_embeddings", True) and not self.weights.has(name):
            return token_embeddings
        return self.weights.matrix(name, *token_embeddings.shape)

    @staticmethod
    def activation(name: object) -> Activation:
        """Our name for an activation that a config names."""
        return _ACTIVATIONS[one_of(_ACTIVATIONS, name, "the activation")]

    def _lacks(self, head: str) -> ModelError:
        return ModelError(f"{head} is not supported for {self.config['model_type']}")


class RotaryArchitecture(Architecture):
    """An architecture with rotary positions, so that no table of weights bounds a text's length."""

    default_theta: ClassVar[float] = 10_000.0
    # On the CPU these models are too slow for that to pass unnoticed.
    falls_back = False

    @cached_property
    def rope(self) -> Mapping[str, Any]:
        return rope_settings(self.config, self.default_theta)

    @property
    def default_max_tokens(self) -> int:
        return min(super().positions, MOST_TOKENS)

    @property
    def positions(self) -> int:
        # Past the trained length, dynamic scaling would make each text's angles its own.
        return self.default_max_tokens if rope_type(self.rope) == "dynamic" else MOST_TOKENS


class EncoderDecoder(Architecture):
    tasks: ClassVar[tuple[str, ...]]

    @property
    def width(self) -> int:
        return int(self.config["d_model"])

    @cached_property
    def generation(self) -> Mapping[str, Any]:
        """generation_config.json, or config.json for what that lacks."""
        return {**self.config, **read_json(self._folder / "generation_config.json", {})}

    @property
    @abstractmethod
    def search(self) -> GenerationConfig: ...

    @abstractmethod
    def stacks(self) -> Stacks: ...

    def encoder(self, pairs: bool, max_tokens: int) -> Network:  # noqa: ARG002
        return self.stacks().encoder
