"""Proves how large each value of a network can be, whatever the text.

A norm's rows have a fixed length before their gain, and all else follows from that. So FP8's
scales need no sample texts, never depend on a batch, and leave no text a way to overflow.
"""

import math

import numpy as np

from encoderq_kernels.reference import Floats
from encoderq_worker.models.network import (
    Activate,
    Attention,
    Embeddings,
    GatedActivation,
    Linear,
    Network,
    Norm,
    RoPE,
    Value,
)

# GELU makes nothing larger, but for the dip below zero.
_GELU_DIP = 0.17


def bounds(network: Network) -> dict[Value, float]:
    """The largest magnitude, for the values that have a useful bound."""
    makers = {
        network.input: network.embeddings,
        **{x.out: x for x in network.ops if isinstance(x, Norm)},
    }
    norms = {
        value: (np.abs(each.gain), np.abs(0 * each.gain if each.bias is None else each.bias))
        for value, each in makers.items()
        if isinstance(each, Norm | Embeddings) and each.gain is not None
    }
    columns: dict[Value, Floats] = {
        value: math.sqrt(value.width) * gain + bias for value, (gain, bias) in norms.items()
    }
    # Their bound would be the product of two loose ones, and is not worth reading the weights for.
    gated = {op.inputs[0] for op in network.ops if isinstance(op, GatedActivation)}
    for op in network.ops:
        x = op.inputs[0]
        match op:
            case Linear() if x in norms and op.out not in gated:
                (gain, bias), weight = norms[x], np.abs(np.asarray(op.weight))
                # By the Cauchy-Schwarz inequality.
                lengths = np.sqrt(np.square(weight) @ np.square(gain) * x.width)
                columns[op.out] = lengths + weight @ bias + (0 if op.bias is None else abs(op.bias))
            case Activate(activation="gelu") if x in columns:
                columns[op.out] = np.maximum(columns[x], _GELU_DIP)
            case RoPE() if x in columns:
                # Only the attention's values are bounded, and they stay as they are.
                turned = x.width - op.heads.keys * op.heads.size
                columns[op.out] = np.append(np.full(turned, np.inf), columns[x][turned:])
            case Attention() if x in columns:
                # A weighted mean of the values.
                columns[op.out] = columns[x][-op.heads.keys * op.heads.size :]
    return {value: float(each.max()) for value, each in columns.items()}
