"""Finds a model's files, in a folder or on the Hugging Face hub, and reads them."""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from encoderq_worker.core.errors import ModelError
from encoderq_worker.core.memo import Memo

_WANTED = ["*.json", "*vocab.txt", "*merges.txt", "*model.safetensors", "*model-*.safetensors"]
_WANTED += ["*chat_template.jinja", "artifact.metadata"]
_EXPORTS = ["onnx/*", "openvino/*", "coreml/*"]
_REMEMBERED_BYTES, _SETTLED_S = 1 << 24, 3.0
_DIGESTS: dict[str, Path | None] = {"cache": None}


def locate(source: str, revision: str | None) -> tuple[Path, str | None]:
    """The model's folder, downloaded if need be, and its commit if it is from the hub."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision:
            raise ModelError(f"{source} is a folder, so it has no revision {revision}")
        return folder.absolute(), None
    if folder.is_absolute() or source.startswith("."):
        raise ModelError(f"there is no folder {source}")
    try:
        snapshot = snapshot_download(
            source, revision=revision, allow_patterns=_WANTED, ignore_patterns=_EXPORTS
        )
    except Exception as error:  # the hub's client raises those of its HTTP library too
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{source} is not a folder, and the Hugging Face hub did not give it ({cause}). "
            "Check the id, which has the form owner/name; a private model needs HF_TOKEN"
        ) from error
    return Path(snapshot), Path(snapshot).name


def read_json(path: Path, default: Any = None) -> Any:
    """A JSON file's content. Without a default, it must exist and hold an object."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if default is None:
            raise ModelError(f"{path} is missing; is this a model's folder?") from None
        return default
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict if default is None else type(default)):
        raise ModelError(f"{path} does not have the expected form")
    return content


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = read_json(folder / "model.safetensors.index.json", {})
    if shards := sorted(set(index.get("weight_map", {}).values())):
        return [folder / shard for shard in shards]
    raise ModelError(
        f"{folder} has no model.safetensors. Pickled weights (pytorch_model.bin) can run code and "
        "are never loaded; save the model again with a current transformers to convert them"
    )


def remember_digests(folder: Path) -> None:
    """From now on, a large file is hashed only if this cache has no digest of it as it is."""
    _DIGESTS["cache"] = folder


def digest(paths: list[Path]) -> str:
    with ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(threads.map(_digest_of, paths))).hexdigest()


def _digest_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            # No program can set the time of the last change back. But the clock has coarse ticks.
            is_settled = time.time() - stat.st_ctime > _SETTLED_S
            cache = _DIGESTS["cache"] if is_settled and stat.st_size >= _REMEMBERED_BYTES else None
            state = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            memo = Memo(cache, "digest", str(path.resolve()), state)
            if not (found := memo.read()):
                memo.write(found := hashlib.file_digest(file, "sha256").digest())
            return bytes(found)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from error
