"""What an architecture that generates must say about a checkpoint."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from encoderq_worker.errors import ModelError
from encoderq_worker.models.architectures.base import Architecture
from encoderq_worker.models.files import read_json
from encoderq_worker.models.stacks import Search, Stacks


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
    def search(self) -> Search: ...

    @abstractmethod
    def stacks(self) -> Stacks: ...

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ModelError(
            f"{self.config['model_type']} is an encoder-decoder, and this is for encoders alone. "
            "It has no engines to build: encoderq worker serves it as it is"
        )

    encoder = text_classifier = masked_lm = _refuse
