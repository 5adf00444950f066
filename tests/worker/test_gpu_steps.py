"""The steps that a GPU is given, run here by the reference ops in their own buffers."""

from dataclasses import replace

import numpy as np
import pytest

from encoderq_kernels import reference
from encoderq_worker import ModelSpec
from encoderq_worker.backends import check
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.backends.cuda.cublaslt.bounds import bounds
from encoderq_worker.backends.cuda.cublaslt.fp8 import narrow
from encoderq_worker.backends.cuda.graphs import token_buckets
from encoderq_worker.backends.cuda.steps import Fp8, Gemm, Kernel, assign_buffers, split
from encoderq_worker.backends.cuda.tensorrt import builder
from encoderq_worker.backends.cuda.weights import device_bytes, place
from encoderq_worker.models.network import (
    AddNorm,
    Attention,
    GatedGelu,
    Gelu,
    Network,
    Norm,
    RoPE,
)
from encoderq_worker.models.spec import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.fp8 import restore
from tests.support.models import MINILM, source, write_saved_model

PLANS = {
    "tensorrt": builder.split_for_tensorrt,
    "cublaslt": split,
    "fp8": lambda network: narrow(split(network), bounds(network)),
}


@pytest.fixture(scope="module")
def spec():
    return ModelSpec.load(source(MINILM))


@pytest.fixture(scope="module")
def network(spec):
    return load_network(spec)


@pytest.fixture(scope="module")
def batch(spec):
    return PackedBatch.of(Tokenizer(spec).encode(check.PROBE_TEXTS)[0])


def run_step(step, inputs, offsets):
    match step:
        case Gemm():
            weight, bias = step.weights
            weight = restore(weight, 1) if weight.dtype == np.uint8 else weight
            out = step.factor * inputs[0] @ weight.T + bias + sum(inputs[1:])
            return reference.gelu(out) if step.gelu else out
        case Kernel(op=AddNorm(eps=eps) | Norm(eps=eps)):
            return reference.layer_norm(sum(inputs), *step.weights, eps)
        case Kernel(op=Attention(heads=heads, window=window)):
            return reference.attention(offsets, inputs[0], heads, window, *step.tables)
        case Kernel(op=RoPE()):
            return reference.rotate(offsets, inputs[0], *step.tables)
        case Kernel(op=GatedGelu()):
            return reference.gated_gelu(inputs[0])
        case Kernel(op=Gelu()):
            return reference.gelu(inputs[0])
        case Kernel(op=None):
            return inputs[0]


def run(network, steps, batch):
    owners = assign_buffers(network.input, steps)
    memory = {
        network.input: reference.embed(batch.offsets, batch.ids, **network.embedding_arguments)
    }
    for step in steps:
        out = run_step(step, [memory[owners[x]] for x in step.inputs], batch.offsets)
        for tensor in step.outputs:
            is_fp8 = isinstance(tensor, Fp8)
            stored = restore(reference.quantise(out, tensor.scale), 1) if is_fp8 else out
            memory[owners[tensor]] = stored
    return reference.pool(batch.offsets, batch.normalize, memory[owners[network.output]], "mean")


@pytest.mark.parametrize(
    ("way", "least"), [("tensorrt", 0.999999), ("cublaslt", 0.999999), ("fp8", 0.98)]
)
def test_the_steps_compute_the_network(spec, network, batch, way, least):
    expected = CpuEncoder(spec, network).forward(batch).pooled
    assert check.cosines(run(network, PLANS[way](network), batch), expected).min() > least


@pytest.mark.parametrize("way", PLANS)
@pytest.mark.parametrize("name", ["mpnet-masked", "modernbert-masked", "with-biases"])
def test_the_steps_compute_the_other_architectures(tmp_path, name, way):
    spec = replace(ModelSpec.load(write_saved_model(name, tmp_path)), tasks=("embed",))
    network, batch = (
        load_network(spec),
        PackedBatch.of(Tokenizer(spec).encode(check.PROBE_TEXTS)[0]),
    )
    steps, expected = PLANS[way](network), CpuEncoder(spec, network).forward(batch).pooled
    least = 0.95 if way == "fp8" else 0.999999
    assert check.cosines(run(network, steps, batch), expected).min() > least
    assert buffers_of(network, steps) <= 8


@pytest.mark.parametrize("way", PLANS)
def test_no_buffer_is_written_while_its_value_is_still_needed(network, way):
    assert buffers_of(network, PLANS[way](network)) <= 5


def buffers_of(network, steps):
    """How many the steps use. It fails if one is written too early."""
    owners = assign_buffers(network.input, steps)
    holds = {owners[network.input]: network.input}
    for step in steps:
        assert all(holds[owners[tensor]] == tensor for tensor in step.inputs)
        guarded = {owners[tensor] for tensor in step.inputs if tensor != step.overwrites}
        assert not guarded & {owners[tensor] for tensor in step.outputs}
        if isinstance(step, Kernel) and isinstance(step.op, Gelu | RoPE):
            assert owners[step.outputs[0]] == owners[step.inputs[0]]
        holds |= {owners[tensor]: tensor for tensor in step.outputs}
    return len(holds)


def test_in_fp8_every_product_is_narrow_and_only_the_embeddings_need_a_copy(network):
    steps = PLANS["fp8"](network)
    products = [step for step in steps if isinstance(step, Gemm)]
    assert [step.weights[0].dtype for step in products] == [np.uint8] * 24
    assert [step.inputs for step in steps if step.name == "quantise"] == [(network.input,)]


def test_a_product_with_a_loose_bound_or_none_stays_in_fp16(spec, network, batch):
    known = bounds(network)
    first, second, *_ = (op.out for op in network.ops if isinstance(op, Gelu))
    del known[first]
    known[second] = 1e5
    steps = narrow(split(network), known)
    wide = [x for x in steps if isinstance(x, Gemm) and x.weights[0].dtype != np.uint8]
    assert [step.inputs[0] for step in wide] == [first, second]
    expected = CpuEncoder(spec, network).forward(batch).pooled
    assert check.cosines(run(network, steps, batch), expected).min() > 0.98


def test_the_worst_row_for_each_column_stays_within_the_bound_and_comes_near_it(network):
    tables, linear = network.embeddings, next(x for x in network.ops if len(x.inputs) == 1)
    alone = Network(tables)
    out = alone.linear(alone.input, linear.weight, linear.bias)
    rows = np.concatenate([linear.weight * tables.gain, np.eye(alone.input.width)])
    x = reference.layer_norm(np.concatenate([rows, -rows]), tables.gain, tables.bias, tables.eps)
    known = bounds(alone)
    assert 0.9 < np.abs(x).max() / known[alone.input] <= 1
    assert 0.7 < np.abs(x @ linear.weight.T + linear.bias).max() / known[out] <= 1


def test_what_fp8_cannot_hold_becomes_nan():
    stored = reference.quantise(np.float32([1.0, -224, 225, np.inf, np.nan]), 2)
    np.testing.assert_array_equal(restore(stored, 2), [1, -224, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("way", PLANS)
@pytest.mark.parametrize("percent", [0, 10, 25, 100])
def test_the_share_of_weights_on_the_gpu_is_as_asked(network, way, percent):
    steps, words = PLANS[way](network), network.embeddings.token_embeddings
    embeddings_on_host, streamed = place(steps, words, percent)
    total = device_bytes(words, *(weight for step in steps for weight in step.weights))
    on_host = device_bytes(*(weight for step in streamed for weight in step.weights))
    on_host += embeddings_on_host * device_bytes(words)
    assert percent - 4 < 100 * (1 - on_host / total) < percent + 0.1


def test_buckets_end_at_the_limit_and_fine_ones_pad_little():
    assert token_buckets(100) == token_buckets(100, fine=True) == [32, 64, 100]
    fine = np.array(token_buckets(16384, fine=True))
    assert fine[-1] == 16384
    assert (fine[1:] / fine[:-1])[fine[:-1] >= 512].max() <= 1.25
