"""What a transformers checkpoint implies, where nothing else is said."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from encoderq_kernels.reference import Activation
from encoderq_worker.core.errors import ModelError
from encoderq_worker.models import late_interaction
from encoderq_worker.models.architectures import Architecture, EncoderDecoder
from encoderq_worker.models.chat import ChatTemplate
from encoderq_worker.models.files import read_json
from encoderq_worker.models.modules import activation_of

# Settings that only say where and by what a file was written.
_INCIDENTAL = ("_name_or_path", "transformers_version")
# How the names of the tensors start that we know: those of encoders and of the heads that they were
# pretrained with, and those of classifiers.
_ENCODERS = {"embeddings", "encoder", "transformer", "layers", "final_norm", "pooler"}
_ENCODERS |= {"embed_tokens", "norm", "rotary_emb"}
_PRETRAINING = {"cls", "lm_head", "head", "decoder"}
_PRETRAINING |= {"vocab_transform", "vocab_layer_norm", "vocab_projector"}
_CLASSIFIERS = {"classifier", "pre_classifier", "score"}


def refuse_code(architecture: Architecture, folder: Path) -> None:
    """Refuse a model whose own code has other classes than those that we implement."""
    starts, kind = "|".join(architecture.classes), architecture.config["model_type"]
    ours = re.compile(rf".*\.({starts})(Config|Model|For[A-Z]\w*|Tokenizer(Fast)?)")
    for name in ("config.json", "tokenizer_config.json"):
        auto_map = read_json(folder / name, {}).get("auto_map") or {}
        for named in auto_map.values() if isinstance(auto_map, dict) else auto_map:
            for each in named if isinstance(named, list) else [named]:
                if each and not ours.fullmatch(each):
                    raise ModelError(
                        f"the model brings its own code ({each}, by auto_map in {name}), which is "
                        f"never run, and which may compute something else than {kind}"
                    )


def defaults(architecture: Architecture, folder: Path) -> dict[str, Any]:
    """The fields of `ModelSpec` that sentence-transformers would give a plain checkpoint."""
    if is_colbert(architecture):
        return late_interaction.from_stanford(folder)
    if isinstance(architecture, EncoderDecoder):
        return {}
    template, kind = ChatTemplate.find(folder), _class_name(architecture)
    reranks = template is not None and template.names_pair_roles()
    if kind.endswith("ForSequenceClassification"):
        # transformers ignores the template, which most of these have only from their base model.
        if reranks and len(labels(architecture.config)) == 1:
            return {"chat_template": template, "tasks": ("rerank", "encode")}
        return {}
    if kind.endswith("ForCausalLM") and reranks:
        vocabulary = read_json(folder / "tokenizer.json")["model"]["vocab"]
        return {"chat_template": template, "score_tokens": (vocabulary["yes"], vocabulary["no"])}
    is_causal = kind.endswith("ForCausalLM") and architecture.config.get("is_causal", True)
    return {"chat_template": template, "pooling": "lasttoken" if is_causal else "mean"}


def is_colbert(architecture: Architecture) -> bool:
    return _class_name(architecture) == "HF_ColBERT"


def _class_name(architecture: Architecture) -> str:
    return str((architecture.config.get("architectures") or [""])[0])


def tasks(architecture: Architecture) -> tuple[str, ...]:
    """The tasks of a checkpoint. A classifier does not embed: its states are not for comparing."""
    if isinstance(architecture, EncoderDecoder):
        return architecture.tasks
    kind = _class_name(architecture)
    _refuse_unknown_head(architecture, kind)
    if kind.endswith("ForSequenceClassification"):
        has_one_label = len(labels(architecture.config)) == 1
        return ("rerank", "classify", "encode") if has_one_label else ("classify", "encode")
    if kind.endswith("ForTokenClassification"):
        return ("tag", "encode")
    # Many checkpoints keep the name of a head that they were saved without.
    has_head = architecture.weights.has(f"{architecture.masked_lm_dense}.weight")
    if kind.endswith("ForMaskedLM") and has_head:
        return ("embed", "encode", "embed_sparse")
    return ("embed", "encode")


def refuse_colbert(architecture: Architecture) -> None:
    """Refuse a ColBERT that is not served as one, as where a modules.json ignores its head."""
    kind = _class_name(architecture)
    if "colbert" in kind.lower():
        _refuse_unknown_head(architecture, kind)


def _refuse_unknown_head(architecture: Architecture, kind: str) -> None:
    """Refuse an unknown head, or the bare encoder's states would pass for the model's answers."""
    is_classifier = kind.endswith(("ForSequenceClassification", "ForTokenClassification"))
    known = _ENCODERS | _PRETRAINING | (_CLASSIFIERS if is_classifier else set())
    if unknown := sorted(architecture.weights.roots - known):
        raise ModelError(
            f"this {kind or 'checkpoint'} has a head that is not supported (the tensors "
            f"{', '.join(f'{root}.*' for root in unknown[:4])}), and would give other answers "
            "without it. Supported are ColBERT's, masked-language heads, and classifiers. "
            "To serve its bare encoder all the same, save it again with sentence-transformers"
        )


def labels(config: Mapping[str, Any]) -> tuple[str, ...]:
    if names := config.get("id2label"):
        numbers = list(map(str, range(len(names))))
        if set(names) != set(numbers):
            raise ModelError(f"id2label in config.json must count from 0 to {numbers[-1]}")
        return tuple(str(names[number]) for number in numbers)
    return tuple(f"LABEL_{number}" for number in range(config.get("num_labels", 2)))


def score_activation(config: Mapping[str, Any]) -> Activation | None:
    """The score activation that config.json names, as older cross-encoders do."""
    named = (config.get("sentence_transformers") or {}).get("activation_fn")
    named = named or config.get("sbert_ce_default_activation_function")
    return activation_of(named) if named else None


def token_limit(folder: Path) -> int | None:
    """The limit in tokenizer_config.json. The reference overrides that of tokenizer.json."""
    tokenizer = read_json(folder / "tokenizer_config.json", {})
    limit = tokenizer.get("model_max_length") or tokenizer.get("max_len")
    return int(limit) if limit and limit != math.inf else None


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _INCIDENTAL}
