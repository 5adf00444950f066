"""Each rank's part of a network, run here side by side, gives the whole network's answers."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from encoderq_kernels import reference
from encoderq_kernels.reference import Heads
from encoderq_worker import ModelSpec, StartupError, WorkerConfig
from encoderq_worker.backends import check, devices, select
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cpu.numpy_encoder import NumpyEncoder
from encoderq_worker.backends.cuda.steps import HALF_TYPES, assign_buffers, type_of
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.network import AllReduce, Attention, Embeddings, Linear, Network
from encoderq_worker.models.sharding import shard
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import write_saved_model
from tests.support.steps import run_step
from tests.worker.test_gpu_steps import buffers_of, plan

FAMILIES = [
    *("bert-masked", "roberta-masked", "xlm-roberta-masked", "distilbert-masked", "mpnet-masked"),
    *("modernbert-masked", "with-biases", "nomic", "gte", "llama-classifier", "mistral"),
    *("qwen2-two-way", "qwen3-embedding", "gemma-classifier"),
]


def with_four_heads(name, parent):
    """A family's network and a batch. Most of the tiny models have fewer heads."""
    folder = write_saved_model(name, parent)
    config = json.loads((folder / "config.json").read_bytes())
    setting = "n_heads" if "n_heads" in config else "num_attention_heads"
    if config[setting] != 4:
        config.pop("head_dim", None)
        (folder / "config.json").write_text(json.dumps(config | {setting: 4}))
    if name.startswith("mpnet"):
        tensors = load_file(folder / "model.safetensors")
        tensors |= {k: np.hstack([x, -x]) for k, x in tensors.items() if "attention_bias" in k}
        save_file(tensors, folder / "model.safetensors")
    spec = ModelSpec.load(folder)
    return load_network(spec), PackedBatch.of(Tokenizer(spec).encode(check.PROBE_TEXTS)[0])


def embedded(network, batch):
    return reference.embed(batch.offsets, batch.ids, **vars(network.embeddings))


def whole_answer(network, batch):
    return NumpyEncoder(network).run(embedded(network, batch), batch.offsets)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_shards_give_the_whole_models_answers(tmp_path, name, ranks):
    network, batch = with_four_heads(name, tmp_path)
    shards, encoder = [shard(network, rank, ranks) for rank in range(ranks)], NumpyEncoder(network)
    values = [{network.input: embedded(network, batch)} for _ in shards]
    for ops in zip(*(each.ops for each in shards), strict=True):
        inputs = [[own[x] for x in op.inputs] for op, own in zip(ops, values, strict=True)]
        for op, own, its in zip(ops, values, inputs, strict=True):
            if isinstance(op, AllReduce):
                own[op.out] = sum(part for (part,) in inputs)
            else:
                own[op.out] = encoder.apply(op, its, batch.offsets, None)
            assert own[op.out].shape[1] == op.out.width
    for own in values:
        np.testing.assert_allclose(own[network.output], whole_answer(network, batch), atol=2e-3)
    layers = sum(isinstance(op, Attention) for op in network.ops)
    assert sum(isinstance(op, AllReduce) for op in shards[0].ops) == 2 * layers


@pytest.mark.parametrize(
    "name", ["mpnet-masked", "with-biases", "qwen3-embedding", "gemma-classifier"]
)
@pytest.mark.parametrize("way", ["auto", "cublaslt"])
def test_so_do_the_steps_that_each_gpu_is_given(tmp_path, name, way):
    network, batch = with_four_heads(name, tmp_path)
    half = HALF_TYPES["bf16" if network.has_fp32_residual else "fp16"]
    plans, encoder = (
        [plan(ModelSpec.load(tmp_path / name), shard(network, x, 2), way) for x in range(2)],
        NumpyEncoder(network),
    )
    assert buffers_of(network, plans[0]) <= 8
    # Both ranks have the same steps, but for their weights.
    owners = assign_buffers(network.input, plans[0])
    memories = [{network.input: embedded(network, batch)} for _ in plans]
    for steps in zip(*plans, strict=True):
        inputs = [[memory[owners[x]] for x in steps[0].inputs] for memory in memories]
        for step, memory, its in zip(steps, memories, inputs, strict=True):
            if step.name == "all-reduce":
                assert owners[step.outputs[0]] == owners[step.inputs[0]]
                out = sum(part for (part,) in inputs)
            else:
                out = run_step(encoder, step, its, batch.offsets)
            memory[owners[step.outputs[0]]] = np.float32(out.astype(type_of(step.outputs[0], half)))
    found = memories[0][owners[network.output]]
    assert check.cosines(found, whole_answer(network, batch)).min() > 0.99


def test_a_rank_reads_only_its_own_half_of_the_layers(tmp_path, monkeypatch):
    network, _ = with_four_heads("qwen3-embedding", tmp_path)
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: counts.append(read(*given)) or counts[-1])

    def bytes_read(network):
        counts.clear()
        assert all(np.asarray(op.weight).any() for op in network.ops if isinstance(op, Linear))
        return sum(counts)

    assert 2 * bytes_read(shard(network, 1, 2)) == bytes_read(network) > 0


@pytest.mark.parametrize(
    ("heads", "inner", "ranks", "cause"),
    [
        (Heads(12, 12, 8), 40, 5, "12 attention heads cannot be split among 5"),
        (Heads(12, 3, 8), 40, 2, "3 key and value heads"),
        (Heads(12, 12, 8), 40, 3, "the MLP's width, 40,"),
    ],
)
def test_what_does_not_divide_is_refused(heads, inner, ranks, cause):
    net = Network(Embeddings(np.zeros((2, 8))))
    x = net.attention(net.linear(net.input, np.zeros((heads.qkv_width, 8))), heads)
    x = net.linear(net.linear(x, np.zeros((8, heads.width))), np.zeros((inner, 8)))
    net.linear(net.activate(x, "gelu"), np.zeros((8, inner)))
    with pytest.raises(StartupError, match=cause):
        shard(net, 0, ranks)


GPUS = [devices.Gpu(number, f"GPU-{number}", "H100", 90) for number in range(5)]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [(None, [[0, 1]]), ("all", [[0, 1], [2, 3]]), ("0,0", [[0, 0]]), ("4,3,1,0", [[4, 3], [1, 0]])],
)
def test_gpus_form_as_many_groups_as_fit(wanted, expected):
    groups = devices.groups(GPUS, wanted, 2)
    assert [[gpu.index for gpu in (first, *first.peers)] for first in groups] == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel_size": 8}, "5 GPU"),
        ({"gpu": "1"}, "each worker needs 2"),
        ({"backend": "cpu"}, "contradict"),
        ({"precision": "fp8"}, "does not combine with --precision fp8"),
        ({"gpu_weights_percent": 50}, "does not combine"),
        ({"allow_model": ("*",)}, "does not combine"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(monkeypatch, settings, cause):
    monkeypatch.setattr(devices, "visible_gpus", lambda: GPUS)
    with pytest.raises(StartupError, match=cause):
        select.find_gpu(WorkerConfig(**{"tensor_parallel_size": 2} | settings))
