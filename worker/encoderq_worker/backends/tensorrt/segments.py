"""Cuts a network into steps: token-wise segments for TensorRT, and the ops that are kernels."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from encoderq_worker.models.network import (
    AddNorm,
    Attention,
    Gelu,
    Linear,
    Network,
    Op,
    Value,
    Weight,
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


@dataclass(frozen=True, eq=False)
class Segment:
    shape: Shape
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    #: Two for each layer.
    weights: tuple[Weight, ...]


Step = Segment | Gelu | Attention


def split(network: Network) -> list[Step]:
    last_reader = {value: op for op in network.ops for value in op.inputs}
    steps: list[Step] = []
    for _, group in groupby(network.ops, key=_is_token_wise):
        ops = list(group)
        steps += [op for op in ops if isinstance(op, Gelu | Attention)]
        if token_wise := [op for op in ops if isinstance(op, Linear | AddNorm)]:
            kept = tuple(op.out for op in ops if last_reader.get(op.out) not in ops)
            steps.append(_segment(token_wise, kept))
    return steps


def assign_buffers(network: Network, steps: list[Step]) -> dict[Value, Value]:
    """Maps each value to the value whose memory it uses, so that all layers share a few arrays."""
    last_step = {value: step for step in steps for value in step.inputs}
    owners = {network.input: network.input}
    free: list[Value] = []
    for step in steps:
        if isinstance(step, Gelu):
            owners[step.out] = owners[step.inputs[0]]
            continue
        for value in step.outputs if isinstance(step, Segment) else [step.out]:
            owners[value] = next((other for other in free if other.width == value.width), value)
            if owners[value] in free:
                free.remove(owners[value])
        free += [owners[value] for value in step.inputs if last_step[value] is step]
    return owners


def _is_token_wise(op: Op) -> bool:
    # TensorRT has a GELU, but the products that it fuses it into are slower than the two apart.
    return isinstance(op, Linear | AddNorm)


def _segment(ops: list[Linear | AddNorm], outputs: tuple[Value, ...]) -> Segment:
    made = [op.out for op in ops]
    inputs = tuple(dict.fromkeys(x for op in ops for x in op.inputs if x not in made))
    place = {value: number for number, value in enumerate([*inputs, *made])}
    layers, weights = [], []
    for op in ops:
        sources = tuple(place[value] for value in op.inputs)
        if isinstance(op, Linear):
            layers.append(Layer("linear", sources, op.out.width))
            weights += [op.weight, op.bias]
        else:
            layers.append(Layer("add_norm", sources, op.out.width, op.eps))
            weights += [op.gain, op.bias]
    widths = tuple(value.width for value in inputs)
    shape = Shape(widths, tuple(layers), tuple(place[value] for value in outputs))
    return Segment(shape, inputs, outputs, tuple(weights))
