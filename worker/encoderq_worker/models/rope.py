"""Rotary position embeddings: a config's settings, as a table of cosines and sines."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from encoderq_worker.core.errors import ModelError, one_of
from encoderq_worker.models.weights import Weight

Settings = Mapping[str, Any]


def rope_settings(config: Settings, default_theta: float) -> dict[str, Any]:
    """RoPE's settings, from where transformers 5 keeps them or where older files do."""
    outside = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    return {
        "rope_theta": default_theta,
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **{name: config[name] for name in outside if config.get(name)},
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }


def rope_type(settings: Settings) -> str:
    return str(settings.get("rope_type", settings.get("type", "default")))


def cos_sin_cache(settings: Settings, head_size: int, positions: int) -> Weight:
    """RoPE's table. Its angles are rounded to FP32 step by step, as they were in training."""
    if settings.get("partial_rotary_factor", 1) != 1 or head_size % 2:
        raise ModelError("rotary positions are supported only for whole heads of an even size")
    kind = one_of(_SCALINGS, rope_type(settings), "rope_type")
    exponents = np.arange(0, head_size, 2) / head_size
    plain = np.asarray(float(settings["rope_theta"]) ** exponents, np.float32)
    speeds = _SCALINGS[kind](np.reciprocal(plain), settings).astype(np.float32)
    angles = np.arange(positions, dtype=np.float32)[:, None] * speeds
    table: Weight = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return table * np.float32(_yarn_gain(settings)) if kind == "yarn" else table


def _blend(speeds: Weight, factor: float, slowed: Weight) -> Weight:
    """Divide each speed by `factor`: not at all where `slowed` is 0, and wholly from 1 on."""
    share = slowed.clip(0, 1)
    return np.asarray(speeds / factor * share + speeds * (1 - share))


def _llama3(speeds: Weight, settings: Settings) -> Weight:
    turns = settings["original_max_position_embeddings"] * speeds / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return _blend(speeds, settings["factor"], (high - turns) / (high - low))


def _yarn(speeds: Weight, settings: Settings) -> Weight:
    def index_with(turns: float) -> float:
        """Which of the speeds makes so many turns in the length that the model was trained for."""
        wavelength = settings["original_max_position_embeddings"] / (2 * math.pi * turns)
        return len(speeds) * math.log(wavelength, settings["rope_theta"])

    first = index_with(settings.get("beta_fast") or 32)
    last = index_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(speeds) - 1)
    slowed = (np.arange(len(speeds), dtype=np.float32) - first) / (last - first or 0.001)
    return _blend(speeds, settings["factor"], slowed)


def _yarn_gain(settings: Settings) -> float:
    if (given := settings.get("attention_factor")) is not None:
        return float(given)
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return float((1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"]))
    return 1 + growth


def _ntk(speeds: Weight, settings: Settings) -> Weight:
    """The scaling of GTE's published models, which raises the base and slows all a little."""
    if settings.get("mixed_b") is not None:
        raise ModelError("NTK scaling with mixed_b is not supported")
    return np.asarray(speeds / settings["factor"] ** (np.arange(1, 1 + len(speeds)) / len(speeds)))


_SCALINGS: dict[str, Callable[[Weight, Settings], Weight]] = {
    "default": lambda speeds, _: speeds,
    # It changes nothing up to the trained length, at which `RotaryArchitecture` then cuts texts.
    "dynamic": lambda speeds, _: speeds,
    "linear": lambda speeds, settings: speeds / settings["factor"],
    "llama3": _llama3,
    "yarn": _yarn,
    "ntk": _ntk,
}
