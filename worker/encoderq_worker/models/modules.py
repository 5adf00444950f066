"""Reads what a sentence-transformers folder adds to a transformers checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from encoderq_kernels.twins import POOLING_MODES, PoolingMode
from encoderq_worker.errors import ModelError
from encoderq_worker.models.files import read_json

log = structlog.get_logger()

_LAYOUTS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_OLD_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Modules:
    encoder_folder: Path
    pooling: PoolingMode
    normalize: bool


def read_modules(folder: Path) -> Modules:
    modules = read_json(folder / "modules.json", [])
    if not modules:
        log.info("no modules.json, so mean pooling is used", folder=str(folder))
        return Modules(folder, "mean", normalize=False)

    kinds = [_kind(module["type"]) for module in modules]
    if kinds not in _LAYOUTS:
        raise ModelError(
            f"modules.json lists {', '.join(kinds)}; supported is Transformer, Pooling and "
            "optionally Normalize"
        )
    encoder, pooling = (folder / module["path"] for module in modules[:2])
    return Modules(encoder, _pooling(read_json(pooling / "config.json")), "Normalize" in kinds)


def _kind(path: str) -> str:
    """A class from another package is custom code, whatever it is called."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _pooling(config: dict[str, Any]) -> PoolingMode:
    flagged = [mode for flag, mode in _OLD_POOLING_FLAGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else named
    if not config.get("include_prompt", True):
        raise ModelError("pooling that leaves out the prompt (include_prompt) is not supported")
    for mode in POOLING_MODES:
        if modes == [mode]:
            return mode
    raise ModelError(f"pooling by {modes} is not supported; one of {', '.join(POOLING_MODES)} is")
