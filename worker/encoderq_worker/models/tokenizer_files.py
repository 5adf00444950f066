"""Builds the tokenizer that transformers' AutoTokenizer would build from a model's files."""

from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    CompiledTokenizer,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from encoderq_worker.errors import ModelError
from encoderq_worker.models.files import read_json

_BERT_CLASSES = (None, "BertTokenizer", "BertTokenizerFast")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(folder: Path, lowercase: bool) -> CompiledTokenizer:
    config = read_json(folder / "tokenizer_config.json", {})
    if config.get("truncation_side", "right") != "right":
        raise ModelError("a tokenizer that truncates on the left is not supported")
    try:
        if config.get("tokenizer_class") in _BERT_CLASSES:
            tokenizer = _bert(folder, config)
        else:
            tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
        if lowercase:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"cannot read the tokenizer in {folder}: {error!r}") from error


def _bert(folder: Path, config: dict[str, Any]) -> Tokenizer:
    """Only the vocabulary comes from tokenizer.json: where the two differ, the config wins."""
    if saved := read_json(folder / "tokenizer.json", {}):
        vocab, added = saved["model"]["vocab"], saved["added_tokens"]
    else:
        lines = (folder / "vocab.txt").read_text(encoding="utf-8").removesuffix("\n").split("\n")
        vocab = {token: number for number, token in enumerate(lines)}
        listed = read_json(folder / "added_tokens.json", {})
        added = [{"id": number, "content": token} for token, number in listed.items()]
    if decoder := config.get("added_tokens_decoder"):
        added = [{"id": int(number), **token} for number, token in decoder.items()]

    special = {}
    for role in ("unk", "cls", "sep", "pad", "mask"):
        token = config.get(f"{role}_token") or f"[{role.upper()}]"
        special[role] = token if isinstance(token, str) else token["content"]

    # transformers relies on the default of tokenizers 0.x, which 1.0 no longer has.
    model = models.WordPiece(vocab, unk_token=special["unk"], max_input_chars_per_word=100)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    cls, sep = ({"ids": [vocab[special[role]]]} for role in ("cls", "sep"))
    tokenizer.post_processor = processors.TemplateProcessing(single=[cls, {"seq": "A"}, sep])
    tokenizer.add_tokens(
        [
            AddedToken(token["content"], **{k: token[k] for k in _TOKEN_FLAGS if k in token})
            for token in sorted(added, key=lambda token: token["id"])
        ]
    )
    tokenizer.add_special_tokens(list(special.values()))
    return tokenizer
