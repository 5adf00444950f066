"""Builds the tokenizer that transformers' AutoTokenizer would build from a model's files.

For a class that it knows, it takes only the vocabulary from tokenizer.json, and the rest from the
class and tokenizer_config.json. So where those differ, tokenizer.json loses here too.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, normalizers, processors

from encoderq_worker.core.errors import ModelError, one_of
from encoderq_worker.models.architectures import Architecture
from encoderq_worker.models.files import read_json

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SQUARE = {role: f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
_ANGLED = {"cls": "<s>", "sep": "</s>", "bos": "<s>", "eos": "</s>"}
_ANGLED |= {role: f"<{role}>" for role in ("unk", "pad", "mask")}

Json = dict[str, Any]


class LoadedTokenizer(NamedTuple):
    tokenizer: Tokenizer
    #: Whether the model is told which text of a pair a token is from.
    gives_segments: bool
    #: Whether decoded text loses the spaces before punctuation.
    tidies: bool
    #: The special tokens by role, such as `mask`.
    special: dict[str, str]
    pads_left: bool


def load_tokenizer(
    folder: Path, architecture: Architecture, lowercase: bool, markers: Sequence[str] = ()
) -> LoadedTokenizer:
    """Build a model's tokenizer. Each of `markers` becomes one token, if the vocabulary has it."""
    config, saved = (
        read_json(folder / name, {}) for name in ("tokenizer_config.json", "tokenizer.json")
    )
    try:
        _refuse_unsupported(config, saved)
        if "added_tokens_decoder" not in config:
            config |= read_json(folder / "special_tokens_map.json", {})
        name = _class_name(config, architecture)
        parts, defaults = _CLASSES[name]
        special = _special_tokens(config, defaults)
        tokenizer = Tokenizer.from_str(json.dumps(parts(folder, config, saved, special)))
        _add_tokens(tokenizer, _added_tokens(folder, config, saved), special)
        _add_markers(tokenizer, markers)
        if defaults:
            tokenizer.post_processor = _template(tokenizer, special, defaults is _SQUARE)
        if lowercase:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        tokenizer.padding = tokenizer.truncation = None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"cannot read the tokenizer in {folder}: {error!r}") from error
    inputs = config.get("model_input_names", ["token_type_ids"] * (name == "BertTokenizer"))
    tidies = name == "T5Tokenizer" and bool(config.get("clean_up_tokenization_spaces"))
    contents = {role: token["content"] for role, token in special.items()}
    usual_side = "left" if name in ("LlamaTokenizer", "GemmaTokenizer") else "right"
    pads_left = config.get("padding_side", usual_side) == "left"
    return LoadedTokenizer(tokenizer, "token_type_ids" in inputs, tidies, contents, pads_left)


def _refuse_unsupported(config: Json, saved: Json) -> None:
    side = config.get("truncation_side") or (saved.get("truncation") or {}).get(
        "direction", "right"
    )
    one_of(["right"], side.lower(), "the tokenizer's truncation_side")
    if config.get("split_special_tokens"):
        raise ModelError("a tokenizer that sets split_special_tokens is not supported")


def _class_name(config: Json, architecture: Architecture) -> str:
    if not architecture.heeds_tokenizer_class:
        return architecture.tokenizer
    named = config.get("tokenizer_class") or architecture.config.get("tokenizer_class")
    return one_of(
        _CLASSES, (named or architecture.tokenizer).removesuffix("Fast"), "tokenizer_class"
    )


def _word_piece(folder: Path, config: Json, saved: Json, special: dict[str, Json]) -> Json:
    if saved:
        vocab = saved["model"]["vocab"]
    else:
        vocab = {token: number for number, token in enumerate(_lines(folder / "vocab.txt"))}
    return _whole(
        model={
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": special["unk"]["content"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
    )


def _byte_pairs(folder: Path, config: Json, saved: Json, _special: dict[str, Json]) -> Json:
    if saved:
        vocab, merges = saved["model"]["vocab"], saved["model"]["merges"]
    else:
        vocab = read_json(folder / "vocab.json")
        merges = [line for line in _lines(folder / "merges.txt") if not line.startswith("#version")]
    add_space = bool(config.get("add_prefix_space"))
    return _whole(
        model={"type": "BPE", "vocab": vocab, "merges": merges},
        pre_tokenizer={"type": "ByteLevel", "add_prefix_space": add_space, "trim_offsets": True},
    )


def _sentence_piece(folder: Path, config: Json, saved: Json, special: dict[str, Json]) -> Json:
    normalizer = _as_saved(folder, config, saved, special)["normalizer"] or {}
    steps = normalizer.get("normalizers", [normalizer])
    scheme = "always" if config.get("add_prefix_space", True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
    return _whole(
        model={"type": "Unigram", "vocab": saved["model"]["vocab"], "unk_id": 3},
        normalizer=next((step for step in steps if step.get("type") == "Precompiled"), None),
        pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
    )


def _t5(folder: Path, config: Json, saved: Json, special: dict[str, Json]) -> Json:
    parts = _sentence_piece(folder, config | {"add_prefix_space": True}, saved, special)
    parts["model"]["unk_id"] = 2
    spaces = parts["pre_tokenizer"]["pretokenizers"][1]
    return parts | {"decoder": spaces, "post_processor": saved["post_processor"]}


def _llama(folder: Path, config: Json, saved: Json, special: dict[str, Json]) -> Json:
    """Older files put a space before every text. The class puts none before one that has it."""
    if "ByteLevel" in json.dumps(_as_saved(folder, config, saved, special).get("decoder")):
        return saved
    scheme = "always" if config.get("legacy") else "first"
    scheme = "never" if config.get("add_prefix_space") is False else scheme
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return saved | {"normalizer": None, "pre_tokenizer": spaces}


def _gpt2(folder: Path, config: Json, saved: Json, special: dict[str, Json]) -> Json:
    parts = _byte_pairs(folder, config, saved, special)
    return parts | {"post_processor": saved.get("post_processor")}


def _as_saved(folder: Path, _config: Json, saved: Json, _special: dict[str, Json]) -> Json:
    if not saved:
        raise ModelError(
            f"{folder} has no tokenizer.json; saving the tokenizer again with a current "
            "transformers writes one"
        )
    return saved


def _whole(**parts: Json | None) -> Json:
    return {"version": "1.0", "added_tokens": [], **parts}


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")


def _special_tokens(config: Json, defaults: dict[str, str]) -> dict[str, Json]:
    """The special tokens by role. Those that have no role are numbered."""
    named = {
        name.removesuffix("_token"): token
        for name, token in config.items()
        if name.endswith("_token")
    }
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named |= extra if isinstance(extra, dict) else {str(n): token for n, token in enumerate(extra)}
    tokens = defaults | {role: x for role, x in named.items() if isinstance(x, str | dict)}
    return {role: {"content": x} if isinstance(x, str) else x for role, x in tokens.items()}


def _added_tokens(folder: Path, config: Json, saved: Json) -> list[Json]:
    if "added_tokens_decoder" in config:
        by_id = {int(number): token for number, token in config["added_tokens_decoder"].items()}
    else:
        listed = read_json(folder / "added_tokens.json", {})
        by_id = {number: {"content": content} for content, number in listed.items()}
        by_id |= {token["id"]: token for token in saved.get("added_tokens", [])}
    return [by_id[number] for number in sorted(by_id)]


def _add_tokens(tokenizer: Tokenizer, added: list[Json], special: dict[str, Json]) -> None:
    tokens = {token["content"]: token for token in added}
    for token in special.values():
        tokens[token["content"]] = {**tokens.get(token["content"], token), "special": True}
    tokenizer.add_tokens(
        [
            AddedToken(content, **{flag: token[flag] for flag in _TOKEN_FLAGS if flag in token})
            for content, token in tokens.items()
        ]
    )


def _add_markers(tokenizer: Tokenizer, markers: Sequence[str]) -> None:
    for marker in markers:
        compiled = tokenizer.compile()
        for token in (marker, *marker.split()[:1]):
            if (number := compiled.token_to_id(token)) is not None:
                if compiled.encode(token, add_special_tokens=False).ids != [number]:
                    tokenizer.add_tokens([AddedToken(token, normalized=False, special=True)])
                break


def _template(
    tokenizer: Tokenizer, special: dict[str, Json], is_bert: bool
) -> processors.PostProcessor:
    id_of = tokenizer.compile().token_to_id
    cls, sep = ({"ids": [id_of(special[role]["content"])]} for role in ("cls", "sep"))
    single: list[Json] = [cls, {"seq": "A"}, sep]
    if is_bert:
        second: list[Json] = [{"seq": "B", "type_id": 1}, {**sep, "type_id": 1}]
        return processors.TemplateProcessing(single=single, pair=[*single, *second])
    return processors.TemplateProcessing(single=single, pair=[*single, sep, {"seq": "B"}, sep])


# What builds each class, and its special tokens unless the model names others.
_CLASSES: dict[str, tuple[Callable[[Path, Json, Json, dict[str, Json]], Json], dict[str, str]]] = {
    "BertTokenizer": (_word_piece, _SQUARE),
    "DistilBertTokenizer": (_word_piece, _SQUARE),
    "MPNetTokenizer": (_word_piece, _ANGLED | {"unk": "[UNK]"}),
    "RobertaTokenizer": (_byte_pairs, _ANGLED),
    "XLMRobertaTokenizer": (_sentence_piece, _ANGLED),
    "T5Tokenizer": (_t5, {}),
    "LlamaTokenizer": (_llama, {}),
    "GPT2Tokenizer": (_gpt2, {}),
    "Qwen2Tokenizer": (_as_saved, {}),
    "GemmaTokenizer": (_as_saved, {}),
    "PreTrainedTokenizer": (_as_saved, {}),
    "TokenizersBackend": (_as_saved, {}),
}
