"""Reads what a sentence-transformers folder adds to a transformers checkpoint."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from encoderq_kernels.reference import Activation, SparsePooling
from encoderq_worker.core.errors import ModelError, one_of
from encoderq_worker.models.chat import ChatTemplate
from encoderq_worker.models.files import read_json
from encoderq_worker.models.heads import Dense, Layer, LayerNorm, Normalize
from encoderq_worker.models.late_interaction import PYLATE_SETTINGS, from_modules, is_pylate
from encoderq_worker.models.weights import Weights

_PYLATE_DENSE = "pylate.models.Dense.Dense"
_LAYERS = ("Dense", "LayerNorm", "Normalize")
_SUPPORTED = (
    "supported are Transformer, Pooling, and any of Dense, LayerNorm, Dropout and Normalize; "
    "Transformer and SpladePooling; a cross-encoder's Transformer, alone or with LogitScore; and a "
    "multi-vector encoder's Transformer, Dense layers, MultiVectorMask and Normalize"
)
# In the order in which their vectors are joined.
_OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SETTINGS_FILES = [
    f"sentence_{x}_config.json" for x in ("bert", "roberta", "distilbert", "xlm-roberta")
]
_MODEL_TYPES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
_MULTI_VECTOR_TYPES = ("MultiVectorEncoder", "ColBERT")
_LENGTHS = {"query_length", "document_length", "query_expansion"}
_WIDTHS = {"embedding_dimension", "word_embedding_dimension"}
# These go to transformers' `apply_chat_template` itself, not to the template.
_NOT_VARIABLES = {"padding", "truncation", "max_length", "restore_suffix", "continue_final_message"}
_NOT_VARIABLES |= {"chat_template"}
_ENDS = {"module_input_name", "module_output_name"}
# Those that we apply, and those that change no answer. Any other might, and must be unset.
_KNOWN_SETTINGS = {
    "model": {
        *("model_type", "prompts", "default_prompt_name", "truncate_dim", "max_active_dims"),
        *("activation_fn", "similarity_fn_name", "keep_in_fp32_modules"),
        *("__version__", "requirements", "max_seq_length", "do_lower_case"),
    },
    "Transformer": {
        *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
        *("module_output_name", "unpad_inputs", "processing_kwargs"),
    },
    "Pooling": {"pooling_mode", "include_prompt", *_OLD_POOLING_FLAGS, *_WIDTHS},
    "SpladePooling": {"pooling_strategy", "activation_function", "chunk_size", *_WIDTHS},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual", *_ENDS},
    "LayerNorm": {"dimension"},
    "Normalize": _ENDS,
    "LogitScore": {"true_token_id", "false_token_id", "module_input_name"},
    "MultiVectorMask": {"skiplist_words", "skiplist_tasks", "keep_only_token_ids"},
}


def read_modules(root: Path) -> dict[str, Any]:
    """The fields of `ModelSpec` that the folder sets. A plain checkpoint sets only `folder`."""
    modules = read_json(root / "modules.json", [])
    if not modules:
        return {"folder": root}
    # Dropout does nothing outside training.
    listed = [(_kind(module["type"]), root / module["path"]) for module in modules]
    listed = [(kind, folder) for kind, folder in listed if kind != "Dropout"]
    extras = read_json(root / "config_sentence_transformers.json", {})
    kinds = (*_MODEL_TYPES, *_MULTI_VECTOR_TYPES)
    kind = one_of(kinds, extras.get("model_type") or _MODEL_TYPES[0], "the model_type")
    is_cross_encoder = kind == "CrossEncoder"
    is_late = kind in _MULTI_VECTOR_TYPES or any(x["type"] == _PYLATE_DENSE for x in modules)
    found = (read_json(listed[0][1] / name, {}) for name in _SETTINGS_FILES)
    transformer: dict[str, Any] = next(filter(None, found), {})
    more = PYLATE_SETTINGS if is_late else ()
    _refuse_unknown(extras, "model", "config_sentence_transformers.json", more)
    _refuse_unknown(
        transformer, "Transformer", "the Transformer module", _LENGTHS if is_late else ()
    )
    for kind, folder in listed[1:]:
        if kind in _KNOWN_SETTINGS:
            _refuse_unknown(read_json(folder / "config.json", {}), kind, f"the {kind} module")

    match [kind for kind, _ in listed]:
        case ["Transformer", *rest] if is_late and set(rest) <= {*_LAYERS, "MultiVectorMask"}:
            fields = _multi_vector(transformer, listed[1:], extras)
        case ["Transformer"] if is_cross_encoder:
            fields = {}
        case ["Transformer", "LogitScore"] if is_cross_encoder:
            config = read_json(listed[1][1] / "config.json")
            ids = config["true_token_id"], config.get("false_token_id")
            fields = {"score_tokens": tuple(each for each in ids if each is not None)}
        case ["Transformer" | "MLMTransformer", "SpladePooling"]:
            fields = _sparse(read_json(listed[1][1] / "config.json", {}))
        case ["Transformer", "Pooling", *rest] if (
            _are_layers(rest, is_cross_encoder) and not is_late
        ):
            fields = _pooling(read_json(listed[1][1] / "config.json")) | _layers(listed[2:])
            fields["tasks"] = ("rerank" if is_cross_encoder else "embed", "encode")
        case others:
            raise ModelError(f"modules.json lists {', '.join(others)}; {_SUPPORTED}")
    return _transformer(listed[0][1], transformer) | _extras(extras) | fields


def _kind(path: str) -> str:
    """A module's kind. A class from another package is custom code, whatever it is called."""
    is_known = path.startswith("sentence_transformers.") or path == _PYLATE_DENSE
    return path.rpartition(".")[2] if is_known else path


def _are_layers(kinds: list[str], is_cross_encoder: bool) -> bool:
    return set(kinds) <= set(_LAYERS) and not (is_cross_encoder and kinds[-1:] == ["Normalize"])


def _refuse_unknown(
    settings: dict[str, Any], kind: str, where: str, more: Iterable[str] = ()
) -> None:
    for name, value in settings.items():
        if value and name not in {*_KNOWN_SETTINGS[kind], *more}:
            raise ModelError(f"{where} sets {name}, which is not supported")


def _transformer(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    modalities, template = settings.get("modality_config", {}), None
    for modality, way in modalities.items():
        one_of(["text", "message"], modality, "the Transformer module's modality")
        one_of(["last_hidden_state", "logits"], way["method_output_name"], "its output")
    processing = dict(settings.get("processing_kwargs") or {})
    variables = processing.pop("chat_template", {})
    if unknown := [*processing, *_NOT_VARIABLES & variables.keys()]:
        raise ModelError(f"processing_kwargs sets {unknown[0]}, which is not supported")
    if "message" in modalities:
        template = ChatTemplate.find(folder, modalities["message"].get("format"), **variables)
        if template is None:
            raise ModelError(f"the model takes messages, but {folder} has no chat_template.jinja")
    return {
        "folder": folder,
        "max_tokens": settings.get("max_seq_length"),
        "lowercase": bool(settings.get("do_lower_case")),
        "chat_template": template,
    }


def _multi_vector(
    transformer: dict[str, Any], listed: list[tuple[str, Path]], extras: dict[str, Any]
) -> dict[str, Any]:
    masks = [read_json(x / "config.json", {}) for kind, x in listed if kind == "MultiVectorMask"]
    if len(masks) > 1:
        raise ModelError(f"modules.json lists MultiVectorMask twice; {_SUPPORTED}")
    fields = from_modules(transformer, next(iter(masks), None), extras)
    fields |= _layers([x for x in listed if x[0] != "MultiVectorMask"], "token_embeddings")
    return fields | {"normalize": fields["normalize"] or is_pylate(extras)}


def _extras(extras: dict[str, Any]) -> dict[str, Any]:
    activation = extras.get("activation_fn")
    return {
        "prompts": {name: text or "" for name, text in (extras.get("prompts") or {}).items()},
        "default_prompt_name": extras.get("default_prompt_name"),
        "truncate_dim": extras.get("truncate_dim"),
        "max_active_dims": extras.get("max_active_dims"),
        "score_activation": activation and activation_of(activation),
    }


def _pooling(config: dict[str, Any]) -> dict[str, Any]:
    flagged = [mode for flag, mode in _OLD_POOLING_FLAGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else named
    return {
        "pooling": modes[0] if len(modes) == 1 else tuple(modes),
        "include_prompt": bool(config.get("include_prompt", True)),
    }


def _layers(listed: list[tuple[str, Path]], on: str = "sentence_embedding") -> dict[str, Any]:
    for _, folder in listed:
        config = read_json(folder / "config.json", {})
        reads = config.get("module_input_name", on)
        one_of([on], reads, f"the input of {folder.name}")
        writes = config.get("module_output_name") or reads
        one_of([reads, "scores"], writes, f"the output of {folder.name}")
    # A request can turn the last Normalize off, and no other.
    normalize = [kind for kind, _ in listed[-1:]] == ["Normalize"]
    layers = listed[:-1] if normalize else listed
    return {"layers": tuple(folder for _, folder in layers), "normalize": normalize}


def _sparse(config: dict[str, Any]) -> dict[str, Any]:
    pooling = SparsePooling(
        config.get("pooling_strategy", "max"), config.get("activation_function", "relu")
    )
    return {"sparse_pooling": pooling, "tasks": ("embed_sparse", "encode")}


_TORCH_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
}
_TORCH_NORM_EPS = 1e-5


def activation_of(class_path: str) -> Activation:
    """The activation of this class name. One from outside torch is custom code."""
    name = class_path.rpartition(".")[2] if class_path.startswith("torch.") else class_path
    return _TORCH_ACTIVATIONS[one_of(_TORCH_ACTIVATIONS, name, "the activation")]


def read_layers(folders: Iterable[Path], width: int) -> list[Layer]:
    """Read the layers in these folders. `width` is that of the first one's input."""
    layers = []
    for folder in folders:
        layers.append(_read_layer(folder, width))
        width = layers[-1].width
    return layers


def has_weights(folder: Path) -> bool:
    """Whether a layer's folder has weights. That of a Normalize is often left out altogether."""
    return not folder.name.endswith("Normalize")


def _read_layer(folder: Path, width: int) -> Layer:
    if not has_weights(folder):
        return Normalize(width)
    config, weights = read_json(folder / "config.json"), Weights(folder)
    if (takes := config.get("dimension") or config["in_features"]) != width:
        raise ModelError(f"{folder} takes {takes} dimensions, but is given {width}")
    if "dimension" in config:
        return LayerNorm(*weights.affine("norm", width), _TORCH_NORM_EPS)

    shape = config["out_features"], width
    shortcut = None
    if config.get("use_residual"):
        is_square = shape[0] == width
        shortcut = (
            np.eye(width, dtype=np.float32) if is_square else weights.get("residual.weight", *shape)
        )
    activation = activation_of(config.get("activation_function", "Tanh"))
    return Dense(
        *weights.affine("linear", *shape, bias=config.get("bias", True)), activation, shortcut
    )
