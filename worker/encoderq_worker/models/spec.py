"""`ModelSpec`: all that decides what a served model answers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from encoderq.keys import check_model_name
from encoderq_kernels.twins import POOLING_MODES, PoolingMode
from encoderq_worker.errors import ModelError
from encoderq_worker.models import architectures, files
from encoderq_worker.models.modules import read_modules
from encoderq_worker.models.network import Network


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model, and the way it is served.

    `load` reads one from a model's own files; `dataclasses.replace` then changes any part. Only
    `name` and `folder` are needed to write one by hand. A spec that cannot be served raises
    `ModelError`.

    Attributes:
        name: The name that requests are sent to.
        folder: Holds config.json, model.safetensors and the tokenizer's files.
        max_tokens: Texts are cut to this many tokens, special ones included. By default, as many
            as the model has positions for.
        pooling: How a text's tokens become one vector.
        normalize: Whether vectors have unit length, unless a request says otherwise.
        lowercase: Whether texts are lower-cased even if the tokenizer keeps case.
        prompts: The prefixes that a request can choose by `prompt_name`.
        default_prompt_name: The one used when a request chooses none.
        revision: Reported in every reply. By default, a digest of the weights.
    """

    name: str
    folder: Path
    max_tokens: int = 0
    pooling: PoolingMode = "mean"
    normalize: bool = False
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    revision: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder))
        try:
            check_model_name(self.name)
        except ValueError as error:
            raise ModelError(f"{error}; choose one with --model NAME=ID") from None
        architectures.find(self.config.get("model_type"))
        if self.config.get("auto_map"):
            raise ModelError(f"{self.name} brings its own code (auto_map), which is never run")
        positions = self.config.get("max_position_embeddings", 0)
        object.__setattr__(self, "max_tokens", self.max_tokens or positions)
        if not 2 < self.max_tokens <= positions:
            raise ModelError(f"max_tokens is {self.max_tokens}, but must be 3 to {positions}")
        if self.pooling not in POOLING_MODES:
            raise ModelError(f"pooling must be one of {', '.join(POOLING_MODES)}")
        if self.default_prompt_name not in (None, *self.prompts):
            raise ModelError(f"the default prompt {self.default_prompt_name!r} is not in prompts")
        object.__setattr__(self, "revision", self.revision or f"sha256:{self._weights_digest[:16]}")

    @classmethod
    def load(cls, source: str | Path, name: str | None = None, revision: str | None = None) -> Self:
        """Describe a folder or a Hugging Face model as sentence-transformers would read it.

        `name` defaults to the last part of `source`. `revision` is a branch, tag or commit.
        """
        root, commit = files.locate(str(source), revision)
        try:
            modules = read_modules(root)
            folder = modules.encoder_folder
            settings = files.read_json(folder / "sentence_bert_config.json", {})
            extras = files.read_json(root / "config_sentence_transformers.json", {})
            return cls(
                name=name or (str(source).rpartition("/")[2] if commit else root.resolve().name),
                folder=folder,
                max_tokens=settings.get("max_seq_length") or _token_limit(folder),
                pooling=modules.pooling,
                normalize=modules.normalize,
                lowercase=bool(settings.get("do_lower_case")),
                prompts={"query": "", "document": "", **(extras.get("prompts") or {})},
                default_prompt_name=extras.get("default_prompt_name"),
                revision=commit or "",
            )
        except (KeyError, TypeError) as error:
            raise ModelError(f"a setting of {source} is missing or malformed: {error!r}") from error

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The content of config.json."""
        return dict(files.read_json(self.folder / "config.json"))

    @property
    def dimensions(self) -> int:
        return int(self.config["hidden_size"])

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two specs with the same weights and settings, wherever their files lie."""
        prompts = sorted(item for item in self.prompts.items() if item[1])
        settings = (self.max_tokens, self.pooling, self.normalize, self.lowercase, prompts)
        whole = (self._weights_digest, *settings, self.default_prompt_name)
        return hashlib.sha256(repr(whole).encode()).hexdigest()[:32]

    @cached_property
    def _weights_digest(self) -> str:
        return files.digest(files.weight_files(self.folder))


def load_network(spec: ModelSpec) -> Network:
    try:
        return architectures.find(spec.config["model_type"])(spec.config, spec.folder)
    except KeyError as error:
        raise ModelError(f"{spec.folder / 'config.json'} lacks the setting {error}") from error


def _token_limit(folder: Path) -> int:
    """The limit in tokenizer.json is never used: the reference overrides it on every call."""
    positions = files.read_json(folder / "config.json").get("max_position_embeddings", 0)
    tokenizer = files.read_json(folder / "tokenizer_config.json", {})
    return int(min(tokenizer.get("model_max_length") or positions, positions))
