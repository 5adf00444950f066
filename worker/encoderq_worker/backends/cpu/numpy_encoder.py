"""Runs a network op by op with the kernels' NumPy references, on threads of our own.

It needs no set-up and holds one matrix at a time, so it can check a model of any size. It can also
pause between ops, which an ONNX Runtime session cannot.
"""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from encoderq_kernels import reference
from encoderq_kernels.reference import Activation, Floats, Heads, Ints
from encoderq_worker.models.network import (
    Activate,
    Add,
    AllReduce,
    Attention,
    GatedActivation,
    Linear,
    Network,
    Norm,
    Op,
    RoPE,
)
from encoderq_worker.models.weights import Matrix

# Fewer multiplications than this are done before another thread has woken.
_LEAST_SHARE = 2_000_000
# NumPy takes about as long for one as BLAS does for so many.
_MULTIPLICATIONS_AN_ACTIVATION = 100


class ThreadedOps:
    """The costly ops, on our threads. BLAS's own spin: 20 times slower on shared cores."""

    def __init__(self, give_way: Callable[[], None] = lambda: None) -> None:
        """Start the threads. `give_way` is called before each large op, and may wait."""
        self._give_way = give_way
        threadpool_limits(1, "blas")
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        self._cores = usable or os.cpu_count() or 1
        self._threads = ThreadPoolExecutor(self._cores, thread_name_prefix="numpy")

    def linear(
        self,
        x: Floats,
        weight: Matrix,
        bias: Floats | None,
        activation: Activation = "identity",
        scale: float = 1.0,
    ) -> Floats:
        out = np.empty((len(x), len(weight)), np.float32)

        def columns(part: slice) -> None:
            shift = None if bias is None else bias[part]
            out[:, part] = reference.linear(x, np.asarray(weight[part]), shift, activation, scale)

        self._share(columns, len(weight), x.size * len(weight))
        return out

    def activate(self, x: Floats, activation: Activation) -> Floats:
        """Apply an activation in place."""

        def rows(part: slice) -> None:
            x[part] = reference.activate(x[part], activation)

        self._share(rows, len(x), _MULTIPLICATIONS_AN_ACTIVATION * x.size)
        return x

    def attention(
        self, offsets: Ints, qkv: Floats, heads: Heads, bias: Floats | None, **options: Any
    ) -> Floats:
        rows, one = qkv.reshape(len(qkv), -1, heads.size), Heads(1, 1, heads.size)
        out = np.empty((len(qkv), heads.queries, heads.size), np.float32)

        def some_heads(numbers: range, part: slice) -> None:
            for head in numbers[part]:
                key = heads.queries + head * heads.keys // heads.queries
                own = rows[:, [head, key, key + heads.keys]].reshape(len(qkv), -1)
                own_bias = None if bias is None else bias[head, None]
                out[:, head] = reference.attention(offsets, own, one, bias=own_bias, **options)

        # The longest op by far, so large heads go in rounds, between which it can give way.
        work = int(np.square(np.diff(offsets)).sum()) * heads.size
        at_once = self._cores if work >= _LEAST_SHARE else heads.queries
        for first in range(0, heads.queries, at_once):
            numbers = range(heads.queries)[first : first + at_once]
            self._share(partial(some_heads, numbers), len(numbers), len(numbers) * work)
        return out.reshape(len(qkv), -1)

    def _share(self, do: Callable[[slice], None], size: int, multiplications: int) -> None:
        def quietly(part: slice) -> None:
            with np.errstate(all="ignore"):
                do(part)

        self._give_way()
        count = min(self._cores, size, multiplications // _LEAST_SHARE)
        if count < 2:
            do(slice(0, size))
        else:
            edges = [size * number // count for number in range(count + 1)]
            list(self._threads.map(quietly, [slice(*pair) for pair in pairwise(edges)]))


class NumpyEncoder:
    """Runs a network's ops in FP32. A matrix that is still in its file is read at each use."""

    def __init__(self, network: Network, ops: ThreadedOps | None = None) -> None:
        self._network, self._ops = network, ops or ThreadedOps()

    def run(self, tokens: Floats, offsets: Ints, attended: Ints | None = None) -> Floats:
        network = self._network
        values = {network.input: tokens}
        readers = Counter(x for op in network.ops for x in op.inputs)
        for op in network.ops:
            readers.subtract(op.inputs)
            inputs = [values[x] if readers[x] else values.pop(x) for x in op.inputs]
            values[op.out] = self.apply(op, inputs, offsets, attended)
        return values[network.output]

    def apply(self, op: Op, inputs: list[Floats], offsets: Ints, attended: Ints | None) -> Floats:
        x = inputs[0] if len(inputs) == 1 else np.add(*inputs)
        match op:
            case AllReduce():
                raise NotImplementedError("the CPU runs only whole networks")
            case Add():
                return x
            case Linear():
                return self._ops.linear(x, op.weight, op.bias, scale=op.scale)
            case Norm():
                return reference.norm(x, op.gain, op.bias, op.eps)
            case Activate():
                return self._ops.activate(x, op.activation)
            case GatedActivation():
                return reference.gated_activation(x, op.activation, op.scale)
            case RoPE():
                return reference.rotate(offsets, x, op.heads, op.cos_sin_cache, op.gains, op.eps)
            case Attention():
                options = {**op.options, "attended": attended}
                return self._ops.attention(offsets, x, op.heads, op.bias, **options)
