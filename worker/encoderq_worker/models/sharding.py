"""Tensor parallelism: cuts any network into one part for each rank.

Attention and the MLP each lie between two products. The first is split by its outputs, so that a
rank has whole heads or whole columns, and the second by its inputs. An all-reduce then sums the
ranks' results. All else, such as embeddings and norms, is the same on every rank.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from encoderq_kernels.reference import Heads
from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.network import (
    Activate,
    AllReduce,
    Attention,
    GatedActivation,
    Linear,
    Network,
    Op,
    RoPE,
    Value,
)
from encoderq_worker.models.weights import Matrix, TensorRef, stacked


def shard(network: Network, rank: int, ranks: int) -> Network:
    """One rank's part. No matrix is read.

    Raises:
        ModelError: The heads or the MLP's width do not divide.
    """
    ops: list[Op] = []
    place, spare = 0, len(network.ops)
    biases: dict[int, Any] = {}
    while place < len(network.ops):
        if not (block := _block(network.ops, place)):
            ops.append(network.ops[place])
            place += 1
            continue
        first, inner, last = block
        columns, kept, inner = _shard_inner(inner, rank, ranks, biases)
        ops += [_by_outputs(first, columns), *inner]
        part = Value(spare := spare + 1, last.out.width)
        # Rank 0 adds the bias. The others add zeros, so that all run the same engines.
        bias = last.bias if last.bias is None or not rank else np.zeros_like(last.bias)
        weight = _columns(last.weight, kept)
        ops += [
            Linear((inner[-1].out,), part, weight, bias, last.scale),
            AllReduce((part,), last.out),
        ]
        place += len(inner) + 2
    return replace(network, ops=ops)


def _block(ops: Sequence[Op], place: int) -> tuple[Linear, list[Op], Linear] | None:
    """The two products that start here, with the ops between them."""
    match ops[place : place + 4]:
        case [Linear() as first, RoPE(), Attention(), Linear() as last]:
            return first, list(ops[place + 1 : place + 3]), last
        case [
            Linear() as first,
            Attention() | Activate() | GatedActivation() as op,
            Linear() as last,
            *_,
        ]:
            return first, [op], last
    return None


def _shard_inner(
    inner: list[Op], rank: int, ranks: int, biases: dict[int, Any]
) -> tuple[list[range], range, list[Op]]:
    """The first product's outputs that a rank needs, the second's inputs, and the ops between."""
    match op := inner[-1]:
        case Attention(heads=heads):
            queries, keys = _own_heads(heads, rank, ranks)
            own = Heads(len(queries), len(keys), heads.size)
            starts = (0, queries), (heads.queries, keys), (heads.queries + heads.keys, keys)
            columns = [
                range((at + x.start) * own.size, (at + x.stop) * own.size) for at, x in starts
            ]
            inner = [
                replace(
                    x,
                    inputs=(_narrow(x.inputs[0], own.qkv_width),),
                    heads=own,
                    out=_narrow(x.out, own.qkv_width),
                )
                for x in inner[:-1]
                if isinstance(x, RoPE)
            ]
            # Layers that share a table must go on sharing it.
            bias = op.bias if op.bias is None else biases.setdefault(id(op.bias), op.bias[queries])
            qkv, out = _narrow(op.inputs[0], own.qkv_width), _narrow(op.out, own.width)
            return (
                columns,
                columns[0],
                [*inner, replace(op, inputs=(qkv,), out=out, heads=own, bias=bias)],
            )
        case Activate() | GatedActivation():
            if (width := op.out.width) % ranks:
                raise ModelError(f"the MLP's width, {width}, cannot be split among {ranks} ranks")
            kept = _part(width, rank, ranks)
            halves = range(0, op.inputs[0].width, width)
            x, out = _narrow(op.inputs[0], len(halves) * len(kept)), _narrow(op.out, len(kept))
            columns = [range(at + kept.start, at + kept.stop) for at in halves]
            return columns, kept, [replace(op, inputs=(x,), out=out)]
    raise NotImplementedError(f"{type(op).__name__} cannot be sharded")


def _own_heads(heads: Heads, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads, and its heads of keys and values, which several ranks may repeat."""
    if heads.queries % ranks:
        raise ModelError(f"{heads.queries} attention heads cannot be split among {ranks} ranks")
    if heads.keys % ranks and ranks % heads.keys:
        raise ModelError(
            f"{heads.keys} key and value heads can be neither split among {ranks} ranks nor "
            "repeated evenly over them"
        )
    first_key = rank * heads.keys // ranks
    return _part(heads.queries, rank, ranks), range(
        first_key, first_key + max(heads.keys // ranks, 1)
    )


def _by_outputs(op: Linear, runs: list[range]) -> Linear:
    weight: Matrix
    if isinstance(op.weight, TensorRef):
        weight = stacked(op.weight[run.start : run.stop] for run in runs)
    else:
        weight = op.weight[np.concatenate(runs)]
    bias = None if op.bias is None else op.bias[np.concatenate(runs)]
    return replace(op, out=_narrow(op.out, len(weight)), weight=weight, bias=bias)


def _columns(weight: Matrix, kept: range) -> Matrix:
    return (
        weight.columns(kept.start, kept.stop) if isinstance(weight, TensorRef) else weight[:, kept]
    )


def _part(size: int, rank: int, ranks: int) -> range:
    return range(rank * size // ranks, (rank + 1) * size // ranks)


def _narrow(value: Value, width: int) -> Value:
    return value._replace(width=width)
