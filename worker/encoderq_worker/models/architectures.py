"""The architectures, by the `model_type` in a model's config.json."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from encoderq_worker.errors import ModelError
from encoderq_worker.models import bert
from encoderq_worker.models.network import Network

Builder = Callable[[Mapping[str, Any], Path], Network]

ARCHITECTURES: dict[str, Builder] = {
    "bert": bert.build,
}


def find(model_type: object) -> Builder:
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise ModelError(
            f"the architecture {model_type!r} is not supported; these are: "
            + ", ".join(ARCHITECTURES)
        )
    return ARCHITECTURES[model_type]
