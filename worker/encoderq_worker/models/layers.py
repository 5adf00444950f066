"""Reads the folders of sentence-transformers' Dense, LayerNorm and Normalize modules."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from encoderq_kernels.twins import Activation
from encoderq_worker.errors import ModelError, one_of
from encoderq_worker.models.files import read_json
from encoderq_worker.models.heads import Dense, Layer, LayerNorm, Normalize
from encoderq_worker.models.weights import Weights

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
    """A class from outside torch is custom code, whatever it is called."""
    name = class_path.rpartition(".")[2] if class_path.startswith("torch.") else class_path
    return _TORCH_ACTIVATIONS[one_of(_TORCH_ACTIVATIONS, name, "the activation")]


def read_layers(folders: Iterable[Path], width: int) -> list[Layer]:
    """`width` is that of the first layer's input."""
    layers = []
    for folder in folders:
        layers.append(_read_layer(folder, width))
        width = layers[-1].width
    return layers


def has_weights(folder: Path) -> bool:
    """A Normalize has none, and its folder is often left out for being empty."""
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
