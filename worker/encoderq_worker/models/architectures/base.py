"""What an architecture must say about a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from encoderq_kernels.reference import PoolingMode
from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.files import read_json
from encoderq_worker.models.heads import Dense, Layer
from encoderq_worker.models.network import Network
from encoderq_worker.models.stacks import GenerationConfig, Stacks
from encoderq_worker.models.weights import Weight, Weights


class Architecture(ABC):
    """Reads one checkpoint. No tensor is read before a method needs it."""

    #: Comes before the names of the encoder's tensors in a checkpoint that has a head.
    prefix: ClassVar[str]
    #: The tokenizer class that transformers takes where the model's files name none.
    tokenizer: ClassVar[str]
    #: Settings in config.json that change the answers, and the one value that each may have.
    fixed: ClassVar[Mapping[str, object]]
    #: Only a checkpoint with a masked-language head has a tensor of this name, plus `.weight`.
    masked_lm_dense: ClassVar[str]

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
        return Weights(self._folder, self.prefix)

    @property
    def width(self) -> int:
        return int(self.config["hidden_size"])

    @property
    def positions(self) -> int:
        """The most tokens that a text can have."""
        return int(self.config["max_position_embeddings"])

    @property
    def classifier_pooling(self) -> PoolingMode:
        return "cls"

    @abstractmethod
    def encoder(self, pairs: bool) -> Network:
        """Describe the encoder. `pairs` says whether a text may be a pair of texts."""

    @abstractmethod
    def text_classifier(self, labels: int) -> list[Layer]:
        """From a text's pooled state to its logits."""

    def token_classifier(self, labels: int) -> list[Layer]:
        """From a token's state to its logits."""
        return [Dense(*self.weights.affine("classifier", labels, self.width))]

    @abstractmethod
    def masked_lm(self, token_embeddings: Weight) -> list[Layer]:
        """The layers from a token's state to a logit for each word of the vocabulary."""

    def decoder(self, name: str, token_embeddings: Weight) -> Weight:
        """A masked-language head's last matrix, which is mostly not stored a second time."""
        if self.config.get("tie_word_embeddings", True) and not self.weights.has(name):
            return token_embeddings
        return self.weights.get(name, *token_embeddings.shape)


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

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ModelError(
            f"{self.config['model_type']} is an encoder-decoder, and this is for encoders alone. "
            "It has no engines to build: encoderq worker serves it as it is"
        )

    encoder = text_classifier = masked_lm = _refuse
