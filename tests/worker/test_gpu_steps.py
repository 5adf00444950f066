"""The steps that a GPU is given, run here by the reference ops in their own buffers."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from encoderq_kernels import reference
from encoderq_worker import ModelSpec, WorkerConfig
from encoderq_worker.backends import check
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.backends.cuda.bounds import bounds
from encoderq_worker.backends.cuda.fp8 import narrow
from encoderq_worker.backends.cuda.gemm.base import FP8, Problem
from encoderq_worker.backends.cuda.graphs import token_buckets
from encoderq_worker.backends.cuda.plan import half_type, plan_steps
from encoderq_worker.backends.cuda.steps import Gemm, Kernel, assign_buffers, split
from encoderq_worker.backends.cuda.weights import device_bytes, place
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.network import Activate, Attention, Linear, Network, RoPE
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.fp8 import restore
from tests.support.models import MINILM, source, write_saved_model
from tests.support.steps import last_states

PLANS = {
    "auto": {},
    "cublaslt": {"matmul": "cublaslt"},
    "fp8": {"matmul": "cublaslt", "precision": "fp8"},
}


def plan(spec, network, way, scales_by_row=True):
    config = WorkerConfig(**{"precision": spec.architecture.precision} | PLANS[way])
    return plan_steps(spec, network, config, scales_by_row)


@pytest.fixture(scope="module")
def spec():
    return ModelSpec.load(source(MINILM))


@pytest.fixture(scope="module")
def network(spec):
    return load_network(spec)


@pytest.fixture(scope="module")
def batch(spec):
    return PackedBatch.of(Tokenizer(spec).encode(check.PROBE_TEXTS)[0])


def run(network, steps, batch, half=np.float16):
    states = last_states(network, steps, batch, np.dtype(half))
    return reference.pool(batch.offsets, batch.normalize, states, "mean")


def tiny_network(name, folder):
    """Its spec and network, a batch, and what `run` should give."""
    spec = ModelSpec.load(write_saved_model(name, folder))
    spec = replace(spec, tasks=("embed",), pooling="mean", layers=())
    network, (texts, _) = load_network(spec), Tokenizer(spec).encode(check.PROBE_TEXTS)
    batch = PackedBatch.of(texts)
    return spec, network, batch, CpuEncoder(spec, network).forward(batch).pooled


@pytest.mark.parametrize(
    ("way", "least"), [("auto", 0.99999), ("cublaslt", 0.99999), ("fp8", 0.98)]
)
def test_the_steps_compute_the_network(spec, network, batch, way, least):
    expected = CpuEncoder(spec, network).forward(batch).pooled
    assert check.cosines(run(network, plan(spec, network, way), batch), expected).min() > least


@pytest.mark.parametrize(
    ("way", "activation"), [("auto", "gelu"), ("cublaslt", "gelu_tanh"), ("fp8", "gelu_tanh")]
)
def test_gelu_is_exact_unless_a_flag_asks_otherwise(spec, network, way, activation):
    gemms = [step for step in plan(spec, network, way) if isinstance(step, Gemm)]
    assert {step.activation for step in gemms} == {"identity", activation}


@pytest.mark.parametrize("way", PLANS)
@pytest.mark.parametrize("name", ["mpnet-masked", "modernbert-masked", "with-biases", "gte"])
def test_the_steps_compute_the_other_architectures(tmp_path, name, way):
    spec, network, batch, expected = tiny_network(name, tmp_path)
    steps, least = plan(spec, network, way), 0.95 if way == "fp8" else 0.99999
    assert check.cosines(run(network, steps, batch), expected).min() > least
    assert buffers_of(network, steps) <= 8


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *product(["llama-classifier", "qwen3-embedding", "gemma-classifier"], PLANS),
        ("gemma-overflowing", "auto"),
        ("gemma-overflowing", "cublaslt"),
    ],
)
def test_the_steps_compute_a_decoder_in_bf16(tmp_path, name, way):
    spec, network, batch, expected = tiny_network(name, tmp_path)
    steps, least = plan(spec, network, way), 0.95 if way == "fp8" else 0.999
    pooled = run(network, steps, batch, half_type(spec, "fp8"))
    assert check.cosines(pooled, expected).min() > least
    assert buffers_of(network, steps) <= 8


@pytest.mark.parametrize("scales_by_row", [True, False])
def test_an_input_with_no_bound_is_scaled_by_token_where_the_gpu_can(tmp_path, scales_by_row):
    spec, network, batch, expected = tiny_network("qwen3-embedding", tmp_path)
    steps = plan(spec, network, "fp8", scales_by_row)
    *bounded, down = [step for step in steps if isinstance(step, Gemm)][:4]
    assert [(x.weights[0].dtype, x.token_scales) for x in bounded] == [(np.uint8, None)] * 3
    assert (down.weights[0].dtype == np.uint8) == bool(down.token_scales) == scales_by_row
    assert not [step for step in steps if step.name.startswith("quantise")]

    half, alone = half_type(spec, "fp8"), PackedBatch.of([batch.ids[: batch.offsets[1]]])
    pooled = run(network, steps, batch, half)
    assert check.cosines(pooled, expected).min() > 0.95
    assert check.cosines(run(network, steps, alone, half), pooled[:1]) > 0.9999


@np.errstate(all="ignore")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_overflowing_model_does_overflow_fp16(tmp_path):
    _, network, batch, _ = tiny_network("gemma-overflowing", tmp_path)
    assert np.isnan(run(network, split(network), batch)).all()


@pytest.mark.parametrize("way", PLANS)
def test_no_buffer_is_written_while_its_value_is_still_needed(spec, network, way):
    assert buffers_of(network, plan(spec, network, way)) <= 5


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


@pytest.mark.parametrize("way", PLANS)
def test_a_norm_joins_the_gemm_whose_sum_it_alone_reads(spec, network, way):
    names = [step.name for step in plan(spec, network, way)]
    assert sum(name.endswith(" + residual + norm") for name in names) == 12
    assert "norm" not in names


def test_a_norm_stays_apart_if_its_input_is_the_next_residual(tmp_path):
    spec, network, *_ = tiny_network("modernbert-masked", tmp_path)
    gemms = [step for step in plan(spec, network, "auto") if isinstance(step, Gemm)]
    assert {step.norm_eps for step in gemms[:-1] if step.residual} == {None}


def test_in_fp8_every_product_is_narrow_and_only_the_embeddings_need_a_copy(spec, network):
    steps = plan(spec, network, "fp8")
    products = [step for step in steps if isinstance(step, Gemm)]
    assert [step.weights[0].dtype for step in products] == [np.uint8] * 24
    assert [step.inputs for step in steps if step.name == "quantise"] == [(network.input,)]


def test_a_product_with_a_loose_bound_or_none_stays_in_fp16(spec, network, batch):
    known = bounds(network)
    first, second, *_ = (op.out for op in network.ops if isinstance(op, Activate))
    del known[first]
    known[second] = 1e5
    steps = narrow(split(network), known, scales_by_row=False)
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


def test_the_bound_of_grouped_attention_is_that_of_its_values(tmp_path):
    _, network, *_ = tiny_network("qwen3-embedding", tmp_path)
    norm, qkv = network.ops[:2]
    attention = next(op for op in network.ops if isinstance(op, Attention))
    assert attention.heads.keys < attention.heads.queries
    weight = np.asarray(qkv.weight)[-attention.heads.keys * attention.heads.size :]
    worst = reference.norm(weight * norm.gain, norm.gain, None, 0) @ weight.T
    assert np.abs(worst).max() == pytest.approx(bounds(network)[attention.out], rel=1e-4)


def test_what_fp8_cannot_hold_becomes_nan():
    stored = reference.quantise(np.float32([1.0, -224, 225, np.inf, np.nan]), 2)
    np.testing.assert_array_equal(restore(stored, 2), [1, -224, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("way", PLANS)
@pytest.mark.parametrize("percent", [0, 10, 25, 100])
def test_the_share_of_weights_on_the_gpu_is_as_asked(spec, network, way, percent):
    steps, words = plan(spec, network, way), network.embeddings.token_embeddings.astype(np.float16)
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


@pytest.mark.parametrize("width", [384, 512, 768, 1024])
def test_in_fp8_every_bucket_applies_a_norm_in_the_same_way(width):
    pytest.importorskip("cupy", reason="CuPy has no build for this platform")
    from encoderq_worker.backends.cuda.gemm.fused import HopperKernel, hopper_kernels

    ways = {
        each.tile.columns if isinstance(each, HopperKernel) else "apart"
        for tokens in token_buckets(32768, fine=True)
        for each in hopper_kernels(
            Problem(tokens, 64, width, FP8, "float16", None, True, "identity", False, has_norm=True)
        )
    }
    assert ways == {{384: 192, 512: 128, 768: 192, 1024: "apart"}[width]}
