"""The steps that a GPU is given, run here by the reference ops in their own buffers."""

from dataclasses import replace

import numpy as np
import pytest

from encoderq_kernels import reference
from encoderq_worker import ModelSpec
from encoderq_worker.backends import check
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.backends.cpu.numpy_encoder import NumpyEncoder
from encoderq_worker.backends.cuda.cublaslt.bounds import bounds
from encoderq_worker.backends.cuda.cublaslt.fp8 import narrow
from encoderq_worker.backends.cuda.graphs import token_buckets
from encoderq_worker.backends.cuda.steps import (
    HALF_TYPES,
    Fp8,
    Gemm,
    Kernel,
    assign_buffers,
    split,
    type_of,
)
from encoderq_worker.backends.cuda.tensorrt import builder
from encoderq_worker.backends.cuda.weights import device_bytes, place
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.network import Activate, Linear, Network, RoPE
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


def run_step(encoder, step, inputs, offsets):
    match step:
        case Gemm():
            weight, *bias = map(np.asarray, step.weights)
            weight = restore(weight, 1) if weight.dtype == np.uint8 else np.float32(weight)
            out = step.factor * inputs[0] @ weight.T + sum(map(np.float32, bias)) + sum(inputs[1:])
            return reference.activate(out, step.activation)
        case Kernel(op=None):
            return inputs[0]
        case Kernel(accumulates=True):
            return encoder.apply(step.op, inputs[:1], offsets, None) + inputs[1]
        case Kernel():
            return encoder.apply(step.op, inputs, offsets, None)


def run(network, steps, batch, precision="fp16"):
    """The mean of each text's last states. Every value is rounded as the GPU stores it."""
    owners, encoder = assign_buffers(network.input, steps), NumpyEncoder(network)
    memory = {network.input: reference.embed(batch.offsets, batch.ids, **vars(network.embeddings))}
    for step in steps:
        out = run_step(encoder, step, [memory[owners[x]] for x in step.inputs], batch.offsets)
        for tensor in step.outputs:
            if isinstance(tensor, Fp8):
                memory[owners[tensor]] = restore(reference.quantise(out, tensor.scale), 1)
            else:
                rounded = out.astype(type_of(tensor, HALF_TYPES[precision]))
                memory[owners[tensor]] = np.float32(rounded)
    return reference.pool(batch.offsets, batch.normalize, memory[owners[network.output]], "mean")


def tiny_network(name, folder):
    """Its network, a batch, and what `run` should give."""
    spec = ModelSpec.load(write_saved_model(name, folder))
    spec = replace(spec, tasks=("embed",), pooling="mean", layers=())
    network, (texts, _) = load_network(spec), Tokenizer(spec).encode(check.PROBE_TEXTS)
    batch = PackedBatch.of(texts)
    return network, batch, CpuEncoder(spec, network).forward(batch).pooled


@pytest.mark.parametrize(
    ("way", "least"), [("tensorrt", 0.99999), ("cublaslt", 0.99999), ("fp8", 0.98)]
)
def test_the_steps_compute_the_network(spec, network, batch, way, least):
    expected = CpuEncoder(spec, network).forward(batch).pooled
    assert check.cosines(run(network, PLANS[way](network), batch), expected).min() > least


@pytest.mark.parametrize("way", PLANS)
@pytest.mark.parametrize("name", ["mpnet-masked", "modernbert-masked", "with-biases", "gte"])
def test_the_steps_compute_the_other_architectures(tmp_path, name, way):
    network, batch, expected = tiny_network(name, tmp_path)
    steps, least = PLANS[way](network), 0.95 if way == "fp8" else 0.99999
    assert check.cosines(run(network, steps, batch), expected).min() > least
    assert buffers_of(network, steps) <= 8


@pytest.mark.parametrize("way", ["tensorrt", "cublaslt"])
@pytest.mark.parametrize("name", ["llama-classifier", "qwen3-embedding", "gemma-overflowing"])
def test_the_steps_compute_a_decoder_in_bf16(tmp_path, name, way):
    network, batch, expected = tiny_network(name, tmp_path)
    steps = PLANS[way](network, HALF_TYPES["bf16"])
    assert check.cosines(run(network, steps, batch, "bf16"), expected).min() > 0.999
    assert buffers_of(network, steps) <= 8


@np.errstate(all="ignore")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_overflowing_model_does_overflow_fp16(tmp_path):
    network, batch, _ = tiny_network("gemma-overflowing", tmp_path)
    assert np.isnan(run(network, split(network), batch)).all()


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
        if isinstance(step, Kernel) and isinstance(step.op, Activate | RoPE):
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
    first, second, *_ = (op.out for op in network.ops if isinstance(op, Activate))
    del known[first]
    known[second] = 1e5
    steps = narrow(split(network), known)
    wide = [x for x in steps if isinstance(x, Gemm) and x.weights[0].dtype != np.uint8]
    assert [step.inputs[0] for step in wide] == [first, second]
    expected = CpuEncoder(spec, network).forward(batch).pooled
    assert check.cosines(run(network, steps, batch), expected).min() > 0.98


def test_the_worst_row_for_each_column_stays_within_the_bound_and_comes_near_it(network):
    tables, linear = network.embeddings, next(x for x in network.ops if isinstance(x, Linear))
    alone = Network(tables)
    out = alone.linear(alone.input, linear.weight, linear.bias)
    weight = np.asarray(linear.weight)
    rows = np.concatenate([weight * tables.gain, np.eye(alone.input.width)])
    x = reference.norm(np.concatenate([rows, -rows]), tables.gain, tables.bias, tables.eps)
    known = bounds(alone)
    assert 0.9 < np.abs(x).max() / known[alone.input] <= 1
    assert 0.7 < np.abs(x @ weight.T + linear.bias).max() / known[out] <= 1


def test_what_fp8_cannot_hold_becomes_nan():
    stored = reference.quantise(np.float32([1.0, -224, 225, np.inf, np.nan]), 2)
    np.testing.assert_array_equal(restore(stored, 2), [1, -224, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("way", PLANS)
@pytest.mark.parametrize("percent", [0, 10, 25, 100])
def test_the_share_of_weights_on_the_gpu_is_as_asked(network, way, percent):
    steps, words = PLANS[way](network), network.embeddings.token_embeddings.astype(np.float16)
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
