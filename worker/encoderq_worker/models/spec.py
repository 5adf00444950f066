"""`ModelSpec`: all that decides what a served model answers."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import structlog

from encoderq.keys import check_model_name
from encoderq_kernels.reference import (
    ACTIVATIONS,
    POOLING_MODES,
    Activation,
    PoolingMode,
    SparsePooling,
)
from encoderq_worker.core.errors import ModelError, one_of
from encoderq_worker.models import architectures, checkpoint, files
from encoderq_worker.models.architectures.whisper import Whisper
from encoderq_worker.models.chat import ChatTemplate
from encoderq_worker.models.heads import Dense, Layer
from encoderq_worker.models.late_interaction import LateInteraction
from encoderq_worker.models.modules import has_weights, read_layers, read_modules
from encoderq_worker.models.tokenization.files import TOKENIZER_FILES

log = structlog.get_logger()

# The tasks that can share a model: it has one kind of output for a text, and one for a token.
_FAMILIES = (
    ("embed", "embed_sparse", "encode"),
    ("rerank", "classify", "encode"),
    ("embed", "tag", "encode"),
)
_LATE_INTERACTION = ("embed_tokens", "rerank", "encode")
# Workers of version 0.1, which may share a name with us, do not know these settings.
_SINCE_0_2 = ("max_active_dims", "chat_template", "score_tokens", "late_interaction")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model, and the way it is served.

    `load` reads one from a model's own files; `dataclasses.replace` then changes any part. Only
    `name` and `folder` are needed to write one by hand. A spec that cannot be served raises
    `ModelError`.

    Attributes:
        name: The name that requests are sent to.
        folder: Holds config.json, model.safetensors and the tokenizer's files.
        tasks: What it serves. By default, what the checkpoint's head was trained for.
        max_tokens: Texts are cut to this many tokens, special ones included. By default, as many
            as the model has positions for, and at most 32,768.
        pooling: How a text's tokens become one vector. The vectors of several modes are joined.
        include_prompt: Whether the prompt's tokens are pooled too.
        layers: Folders of sentence-transformers' Dense, LayerNorm and Normalize modules, applied in
            turn after pooling; with `late_interaction`, to each token.
        normalize: Whether vectors have unit length, unless a request says otherwise.
        truncate_dim: Vectors are cut to this width at the very end.
        sparse_pooling: For `embed_sparse`: `max` or `sum`, and `relu` or `log1p_relu`.
        max_active_dims: For `embed_sparse`: only this many of a text's largest weights are kept.
        score_activation: Turns a one-label model's logit into its score. By default, the one that
            config.json names, if any.
        lowercase: Whether texts are lower-cased even if the tokenizer keeps case.
        prompts: The prefixes that a request can choose by `prompt_name`.
        default_prompt_name: The one used when a request chooses none.
        revision: Reported in every reply. By default, a digest of the weights.
        chat_template: If set, `embed` and `rerank` give the model their texts through it.
        score_tokens: For `rerank` by a causal model: the score is the first id's logit after the
            last token, less the second id's. They mostly stand for "yes" and "no".
        late_interaction: If set, the model gives a vector for each token, and reranks by MaxSim.
    """

    name: str
    folder: Path
    tasks: tuple[str, ...] = ()
    max_tokens: int = 0
    pooling: PoolingMode | tuple[PoolingMode, ...] = "mean"
    include_prompt: bool = True
    layers: tuple[Path, ...] = ()
    normalize: bool = False
    truncate_dim: int | None = None
    sparse_pooling: SparsePooling = SparsePooling()  # noqa: RUF009 (it is a tuple)
    score_activation: Activation | None = None
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    revision: str = ""
    max_active_dims: int | None = None
    chat_template: ChatTemplate | None = None
    score_tokens: tuple[int, ...] = ()
    late_interaction: LateInteraction | None = None

    def __post_init__(self) -> None:
        try:
            check_model_name(self.name)
        except ValueError as error:
            raise ModelError(f"{error}; choose one with --model NAME=ID") from None
        with reading(self.folder):
            self._set(folder=Path(self.folder), layers=tuple(map(Path, self.layers)))
            checkpoint.refuse_code(self.architecture, self.folder)
            self._set(
                tasks=tuple(self.tasks or self._default_tasks()),
                max_tokens=self.max_tokens or self.architecture.default_max_tokens,
                sparse_pooling=SparsePooling(*self.sparse_pooling),
                score_activation=self.score_activation or checkpoint.score_activation(self.config),
                revision=self.revision or f"sha256:{self._weights_digest[:16]}",
            )
            self._check_settings()
            self._check_tasks()
            self._check_inputs()

    @classmethod
    def load(cls, source: str | Path, name: str | None = None, revision: str | None = None) -> Self:
        """Describe a folder or a Hugging Face model as sentence-transformers would read it.

        `name` defaults to the last part of `source`. `revision` is a branch, tag or commit.
        """
        root, commit = files.locate(str(source), revision)
        # A link's own name, and not its target's, which in a hub's cache is a digest.
        name = name or Path(source if commit else os.path.normpath(root)).name
        with reading(source):
            found = read_modules(root)
            folder = found["folder"]
            architecture = _architecture(files.read_json(folder / "config.json"), folder)
            checkpoint.refuse_code(architecture, folder)
            if is_plain := len(found) == 1:
                found |= checkpoint.defaults(architecture, folder)
            if "late_interaction" not in found:
                checkpoint.refuse_colbert(architecture)
            found["max_tokens"] = _token_limit(architecture, found)
            found["prompts"] = {"query": "", "document": "", **found.get("prompts", {})}
        spec = cls(name=name, revision=commit or "", **found)
        if is_plain and "embed" in spec.tasks:
            log.info(f"no modules.json, so {spec.pooling} pooling is used", model=name)
        if spec.config.get("auto_map"):
            log.info("the model's own code is not run; encoderq has its architecture", model=name)
        return spec

    def adjusted(
        self, *, prompts: Mapping[str, str] | None = None, max_model_len: int | None = None
    ) -> Self:
        """With more prompts, and with texts cut at `max_model_len` tokens if that is earlier."""
        changes: dict[str, Any] = {"prompts": {**self.prompts, **prompts}} if prompts else {}
        if max_model_len and max_model_len < self.max_tokens and not self.takes_audio:
            changes["max_tokens"] = max_model_len
        return replace(self, **changes) if changes else self

    def __getstate__(self) -> dict[str, Any]:
        """Only its fields cross to another process, and not what it has read from its files."""
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        return state | {"chat_template": self.chat_template and replace(self.chat_template)}

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The content of config.json."""
        return dict(files.read_json(self.folder / "config.json"))

    @cached_property
    def architecture(self) -> architectures.Architecture:
        return _architecture(self.config, self.folder)

    @cached_property
    def has_decoder(self) -> bool:
        return isinstance(self.architecture, architectures.EncoderDecoder)

    @cached_property
    def takes_audio(self) -> bool:
        return isinstance(self.architecture, Whisper)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """What a classifier's logits stand for."""
        return checkpoint.labels(self.config)

    @cached_property
    def scores_texts(self) -> bool:
        """Whether a text's output is logits, and not a vector. Such a model also takes pairs."""
        return not self.late_interaction and ("rerank" in self.tasks or "classify" in self.tasks)

    @cached_property
    def classifier_skips_id(self) -> int | None:
        """If set, a text's logits come from its last token that has another id than this."""
        has_own_head = self.scores_texts and not (self.layers or self.score_tokens)
        return self.architecture.classifier_skips_id if has_own_head else None

    @cached_property
    def scores_last_token(self) -> bool:
        """Whether a text's logits come from one token at its end."""
        is_last = self.pooling_modes == ("lasttoken",) or self.classifier_skips_id is not None
        return self.scores_texts and is_last and self.include_prompt

    @cached_property
    def pools_from_split(self) -> bool:
        """Whether a batch's `splits` say where each text's pooling starts."""
        return not self.include_prompt or self.classifier_skips_id is not None

    @cached_property
    def attends_to_split(self) -> bool:
        """Whether they say how many of a text's tokens are attended to."""
        expansion = self.late_interaction and self.late_interaction.expansion
        return bool(expansion and not expansion.attend)

    @cached_property
    def pooling_modes(self) -> tuple[PoolingMode, ...]:
        if self.score_tokens:
            return ("lasttoken",)
        if self.scores_texts and not self.layers:
            return (self.architecture.classifier_pooling,)
        return (self.pooling,) if isinstance(self.pooling, str) else tuple(self.pooling)

    @cached_property
    def pooled_width(self) -> int:
        """The width of a text's output, before `truncate_dim`."""
        if self.head_layers and not self.late_interaction:
            return self.head_layers[-1].width
        if self.scores_texts:
            return 1 if self.score_tokens else len(self.labels)
        return self.architecture.width * len(self.pooling_modes)

    @cached_property
    def dimensions(self) -> int:
        """The width of its vectors or, for a model that has none, of a token's state."""
        if "embed" not in self.tasks and not self.late_interaction:
            return self.architecture.width
        width = self.head_layers[-1].width if self.head_layers else self.pooled_width
        return min(self.truncate_dim or width, width)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two specs with the same weights and settings, wherever their files lie."""
        settings = {each.name: getattr(self, each.name) for each in fields(self)}
        tokenizer = [self.folder / name for name in TOKENIZER_FILES]
        settings |= {
            "name": None,
            "revision": self._weights_digest,
            "folder": files.digest([path for path in tokenizer if path.exists()]),
            "config": checkpoint.settings(self.config),
            "tasks": sorted(self.tasks),
            "pooling": self.pooling_modes,
            "layers": [
                files.read_json(folder / "config.json") if has_weights(folder) else "Normalize"
                for folder in self.layers
            ],
            "prompts": {name: text for name, text in self.prompts.items() if text},
        }
        settings = {k: value for k, value in settings.items() if value or k not in _SINCE_0_2}
        described = json.dumps(settings, sort_keys=True, default=asdict)
        return hashlib.sha256(described.encode()).hexdigest()[:32]

    @cached_property
    def head_layers(self) -> list[Layer]:
        """The weights of `layers`, or of the one that a ColBERT checkpoint holds itself."""
        architecture = self.architecture
        if self.late_interaction and not self.layers and checkpoint.is_colbert(architecture):
            weights = architecture.weights
            shape = weights.shape("linear.weight")[0], architecture.width
            return [Dense(*weights.affine("linear", *shape, bias=False))]
        return read_layers(self.layers, architecture.width * len(self.pooling_modes))

    @cached_property
    def _weights_digest(self) -> str:
        folders = (self.folder, *filter(has_weights, self.layers))
        return files.digest([path for folder in folders for path in files.weight_files(folder)])

    def _default_tasks(self) -> tuple[str, ...]:
        if self.late_interaction:
            return _LATE_INTERACTION
        tasks = ("rerank", "encode") if self.score_tokens else checkpoint.tasks(self.architecture)
        # transformers would classify without the template, and the two would disagree.
        return tuple(
            x for x in tasks if not (x == "classify" and "rerank" in tasks and self.chat_template)
        )

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _check_settings(self) -> None:
        for name in ("max_tokens", "truncate_dim", "max_active_dims"):
            if not isinstance(value := getattr(self, name), int | None):
                raise ModelError(f"{name} is {value!r}, but must be an integer")
        positions = self.architecture.positions
        if not 2 < self.max_tokens <= positions:
            raise ModelError(f"max_tokens is {self.max_tokens}, but must be 3 to {positions}")
        if self.takes_audio and self.max_tokens != positions:
            raise ModelError(f"max_tokens is {self.max_tokens}, but a window has {positions}")
        for mode in self.pooling_modes or [None]:
            one_of(POOLING_MODES, mode, "pooling")
        one_of(("max", "sum"), self.sparse_pooling.reduce, "the sparse pooling")
        one_of(("relu", "log1p_relu"), self.sparse_pooling.activation, "the sparse activation")
        one_of(ACTIVATIONS, self.score_activation or "identity", "score_activation")
        for name, prompt in self.prompts.items():
            if not isinstance(prompt, str):
                raise ModelError(f"the prompt {name!r} is not text")
        if self.default_prompt_name not in (None, *self.prompts):
            raise ModelError(f"the default prompt {self.default_prompt_name!r} is not in prompts")
        if self.dimensions < 1:
            raise ModelError(f"truncate_dim is {self.truncate_dim}, but must be positive")

    def _check_tasks(self) -> None:
        if (most := self.max_active_dims) is not None:
            if most < 1:
                raise ModelError(f"max_active_dims is {most}, but must be positive")
            if "embed_sparse" not in self.tasks:
                raise ModelError("max_active_dims is supported only for embed_sparse")
        possible = [checkpoint.tasks(self.architecture)] if self.has_decoder else _FAMILIES
        possible = [_LATE_INTERACTION] if self.late_interaction else possible
        if not any(set(self.tasks) <= set(family) for family in possible):
            families = "; ".join(map(", ".join, possible))
            raise ModelError(f"tasks are {self.tasks}, but must be within one of: {families}")
        if "rerank" in self.tasks and self.scores_texts and self.pooled_width != 1:
            raise ModelError(f"rerank needs one score, and this model gives {self.pooled_width}")
        if "classify" in self.tasks and self.pooled_width != len(self.labels):
            raise ModelError(f"config.json does not name {self.pooled_width} labels")
        if self.scores_texts and not self.include_prompt:
            raise ModelError("a classifier that leaves the prompt out of pooling is not supported")

    def _check_inputs(self) -> None:
        if self.chat_template and (self.late_interaction or "embed_sparse" in self.tasks):
            raise ModelError("a chat template is supported only for embed and for cross-encoders")
        if self.chat_template and {"embed", "rerank"} & set(self.tasks):
            self.chat_template.check(2 if self.scores_texts else 1)
        words = range(self.config["vocab_size"] if self.score_tokens else 0)
        if len(self.score_tokens) > 2 or any(each not in words for each in self.score_tokens):
            raise ModelError(f"score_tokens are {self.score_tokens}, not one or two of its ids")


def _token_limit(architecture: architectures.Architecture, found: Mapping[str, Any]) -> int:
    """The limit that the reference uses, given the fields that were `found` in a model's files."""
    if isinstance(architecture, Whisper):
        return architecture.positions  # its tokenizer is for the decoder alone
    most = architecture.default_max_tokens
    limit = found.get("max_tokens") or min(checkpoint.token_limit(found["folder"]) or most, most)
    if late := found.get("late_interaction"):
        limit = max(late.query_length or limit, late.document_length or limit)
    return min(limit, architecture.positions)


def _architecture(config: Mapping[str, Any], folder: Path) -> architectures.Architecture:
    return architectures.find(config.get("model_type"))(config, folder)


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn what a missing or malformed setting raises into a `ModelError`."""
    try:
        yield
    except KeyError as error:
        raise ModelError(f"the model in {source} lacks the setting {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise ModelError(f"a setting of the model in {source} is malformed: {error}") from error
