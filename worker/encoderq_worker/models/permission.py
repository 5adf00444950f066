"""Which models a worker may load on the word of whoever can write to its Redis."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from encoderq_worker.core.errors import ModelError


class NotPermitted(ModelError):
    """No pattern of `--allow-model` matches. It does not tell whether there is such a folder."""


def permitted_source(source: str, patterns: Sequence[str]) -> str:
    """What to load: a valid id as it is, or a folder by its resolved path."""
    if not patterns:
        raise NotPermitted("it was started without --allow-model")
    # A folder comes before an id of the same name, as it does for `ModelSpec.load`.
    if Path(source).is_absolute() or os.path.isdir(source):  # noqa: PTH112 (it never raises)
        source, patterns = os.path.realpath(source), [*map(_for_folders, patterns)]
    else:
        try:
            validate_repo_id(source)
        except HFValidationError:
            raise NotPermitted("that is neither a valid Hugging Face id nor a full path") from None
    if not any(fnmatchcase(source, pattern) for pattern in patterns):
        raise NotPermitted("its --allow-model does not permit that model")
    return source


def _for_folders(pattern: str) -> str:
    """One that is meant for folders is resolved as they are. Of the others, only `*` fits one."""
    if pattern.startswith(("/", ".", "~")):
        return os.path.realpath(Path(pattern).expanduser())
    return pattern if pattern == "*" else ""
