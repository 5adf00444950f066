"""Runs a GPU's steps with the reference ops, in the buffers and types that the GPU would use."""

import numpy as np

from encoderq_kernels import reference
from encoderq_worker.backends.cpu.numpy_encoder import NumpyEncoder
from encoderq_worker.backends.cuda.steps import (
    Fp8,
    Gemm,
    Kernel,
    TokenScales,
    assign_buffers,
    type_of,
)
from tests.support.fp8 import restore


def last_states(network, steps, batch, half):
    owners, encoder = assign_buffers(network.input, steps), NumpyEncoder(network)
    memory = {network.input: reference.embed(batch.offsets, batch.ids, **vars(network.embeddings))}
    for step in steps:
        out = run_step(encoder, step, [memory[owners[x]] for x in step.inputs], batch.offsets)
        for tensor in step.outputs:
            memory[owners[tensor]] = _rounded(out, tensor, half)
    return memory[owners[network.output]]


def run_step(encoder, step, inputs, offsets):
    match step:
        case Gemm():
            weight = np.asarray(step.weights[0])
            weight = restore(weight, 1) if weight.dtype == np.uint8 else np.float32(weight)
            out = step.factor * inputs[0] @ weight.T
            if step.token_scales:
                out *= inputs[-1] * step.weights[-1].T
            out += 0 if step.bias is None else np.float32(step.bias)
            out += inputs[1] if step.residual else 0
            if step.norm_eps is not None:
                return reference.norm(out, *map(np.float32, step.weights[-2:]), step.norm_eps)
            return reference.activate(out, step.activation)
        case Kernel(op=None):
            return inputs[0]
        case Kernel(accumulates=True):
            return encoder.apply(step.op, inputs[:1], offsets, None) + inputs[1]
        case Kernel():
            return encoder.apply(step.op, inputs, offsets, None)


def _rounded(values, tensor, half):
    match tensor:
        case TokenScales():
            return reference.quantise_rows(values)[1]
        case Fp8(scale=None):
            return restore(reference.quantise_rows(values)[0], 1)
        case Fp8():
            return restore(reference.quantise(values, tensor.scale), 1)
    return np.float32(values.astype(type_of(tensor, half)))
