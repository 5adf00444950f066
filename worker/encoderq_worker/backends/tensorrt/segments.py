"""Cuts a network into steps: token-wise segments for TensorRT, and the ops that are kernels."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from encoderq_worker.backends.gpu.steps import Step, kernel_of
from encoderq_worker.models.network import (
    AddNorm,
    Linear,
    Network,
    Op,
    Value,
)


class Layer(NamedTuple):
    """An op without its weights. `inputs` count through the segment's inputs, then its layers."""

    kind: str
    inputs: tuple[int, ...]
    width: int
    eps: float = 0.0


class Shape(NamedTuple):
    """All that an engine depends on. Weights are inputs, so every layer shares a few engines."""

    input_widths: tuple[int, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Segment(Step):
    """It has two weights for each layer."""

    shape: Shape


def split(network: Network) -> list[Step]:
    last_reader = {value: op for op in network.ops for value in op.inputs}
    steps: list[Step] = []
    for _, group in groupby(network.ops, key=_is_token_wise):
        ops = list(group)
        if token_wise := [op for op in ops if isinstance(op, Linear | AddNorm)]:
            kept = tuple(op.out for op in ops if last_reader.get(op.out) not in ops)
            steps.append(_segment(token_wise, kept))
        else:
            steps += map(kernel_of, ops)
    return steps


def _is_token_wise(op: Op) -> bool:
    # TensorRT has a GELU, but the products that it fuses it into are slower than the two apart.
    return isinstance(op, Linear | AddNorm)


def _segment(ops: list[Linear | AddNorm], outputs: tuple[Value, ...]) -> Segment:
    made = [op.out for op in ops]
    inputs = tuple(dict.fromkeys(x for op in ops for x in op.inputs if x not in made))
    place = {value: number for number, value in enumerate([*inputs, *made])}
    layers, weights, names = [], [], []
    for op in ops:
        sources = tuple(place[value] for value in op.inputs)
        if isinstance(op, Linear):
            layers.append(Layer("linear", sources, op.out.width))
            weights += [op.weight, op.bias]
            names.append(f"linear {op.inputs[0].width}x{op.out.width}")
        else:
            layers.append(Layer("add_norm", sources, op.out.width, op.eps))
            weights += [op.gain, op.bias]
            names.append("residual + norm")
    widths = tuple(value.width for value in inputs)
    shape = Shape(widths, tuple(layers), tuple(place[value] for value in outputs))
    return Segment(
        name=" + ".join(names), inputs=inputs, outputs=outputs, weights=tuple(weights), shape=shape
    )
