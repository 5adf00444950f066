"""Every architecture and head on a GPU: against the CPU path, and against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from encoderq_ops.verify.compare import BF16, FP16, line
from encoderq_worker import ModelSpec, StartupError, WorkerConfig
from encoderq_worker.backends import check, devices, select
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.models.architectures import ARCHITECTURES
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests import reference
from tests.support.models import write_saved_model
from tests.support.recordings import findings_of, real_model

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("matmul", ["auto", "tensorrt", "cublaslt"])]


# Random weights leave these in near ties.
CHOICES = ("best label", "spans")
KINDS = {
    name: ARCHITECTURES[files.get("config.json", {"model_type": "bert"})["model_type"]]
    for name, files in reference.read("tiny").items()
}
# Gemma is for BF16 alone: published ones overflow FP16.
IN_FP16 = [name for name in KINDS if not name.startswith("gemma")]
IN_BF16 = [name for name, kind in KINDS.items() if kind.precision == "bf16"]


@pytest.fixture
def open_gpu(matmul, tmp_path_factory):
    def opened(spec, precision="auto", **settings):
        engines = tmp_path_factory.getbasetemp().parent / "engines"
        config = WorkerConfig(
            matmul=matmul, precision=precision, engine_cache=engines, max_num_tokens=256, **settings
        )
        return select.open_backend(spec, Tokenizer(spec), config, select.find_gpu(config))

    return opened


def assert_near_the_reference(name, spec, backend):
    """In BF16 it must also be no further off than the reference's own BF16."""
    is_bf16 = backend.precision == "bf16"
    findings = findings_of(name, spec, backend, BF16 if is_bf16 else FP16)
    choices = CHOICES if name in KINDS else ()
    assert [line(x) for x in findings if not x.passes and x.measure not in choices] == []
    gaps = {x.task: x.gap for x in findings if x.measure == "cosine"}
    for task, theirs in reference.bf16_gaps(name).items() if is_bf16 else ():
        assert gaps[task] <= theirs
    return gaps


def random_batch(spec, lengths, rng):
    texts = [rng.integers(0, spec.config["vocab_size"], min(n, spec.max_tokens)) for n in lengths]
    batch = PackedBatch.of(texts, wants_hidden=True)
    batch.normalize[::2] = 0
    has_head = load_network(spec).token_head is not None
    return replace(batch, wants_head=has_head, splits=np.diff(batch.offsets) // 3)


def arrays_of(output, words):
    arrays = {name: getattr(output, name) for name in ("pooled", "hidden", "logits")}
    if output.terms is not None:
        arrays["terms"] = np.stack(
            [np.bincount(x["index"], x["value"], words) for x in output.terms]
        )
    return {name: array for name, array in arrays.items() if array is not None}


@pytest.mark.parametrize("name", IN_FP16)
def test_a_tiny_model_equals_the_cpu_path(open_gpu, name, tmp_path):
    spec, rng = ModelSpec.load(write_saved_model(name, tmp_path)), np.random.default_rng(0)
    gpu, cpu = open_gpu(spec, "fp16"), CpuEncoder(spec, load_network(spec))
    for pair in ([[1], [160, 2, 65]], [[3, 9] * 20, [30]]):
        batches = [random_batch(spec, lengths, rng) for lengths in pair]
        for slot, batch in enumerate(batches):
            gpu.forward_async(slot, batch)
        for slot, batch in enumerate(batches):
            outputs = gpu.forward_sync(slot), cpu.forward(batch)
            ours, expected = (arrays_of(each, spec.config["vocab_size"]) for each in outputs)
            assert ours.keys() == expected.keys()
            for part, array in expected.items():
                np.testing.assert_allclose(ours[part], array, 0.02, 0.04, err_msg=part)
    if spec.late_interaction or not spec.architecture.falls_back:
        assert max(assert_near_the_reference(name, spec, gpu).values()) <= 1e-4


@pytest.mark.parametrize("name", IN_BF16)
def test_a_tiny_decoder_equals_the_reference_in_bf16(open_gpu, name, tmp_path):
    spec = ModelSpec.load(write_saved_model(name, tmp_path))
    backend = open_gpu(spec, gpu_weights_percent=50 if name == "mistral" else 100)
    assert backend.precision == "bf16"
    assert_near_the_reference(name, spec, backend)


@pytest.mark.parametrize("name", ["qwen3-embedding", "qwen2-yarn", "mistral", "gte"])
def test_a_gated_model_runs_in_fp8(open_gpu, matmul, name, tmp_path):
    if matmul != "auto" or devices.visible_gpus()[0].compute_capability < 89:
        pytest.skip("FP8 never runs through TensorRT, and needs a GPU that has it")
    spec, rng = ModelSpec.load(write_saved_model(name, tmp_path)), np.random.default_rng(0)
    gpu, cpu = open_gpu(spec, "fp8"), CpuEncoder(spec, load_network(spec))
    is_by_token = any(problem.is_scaled_by_row for problem in gpu.autotuner.choices)
    assert is_by_token == (devices.visible_gpus()[0].compute_capability == 90)
    batch = replace(random_batch(spec, [40, 2, 65], rng), splits=None)
    for slot, each in enumerate([batch, PackedBatch.of([batch.ids[:40]])]):
        gpu.forward_async(slot, each)
    among, alone = (gpu.forward_sync(slot).pooled for slot in range(2))
    assert check.cosines(among, cpu.forward(batch).pooled).min() > 0.95
    assert check.cosines(alone, among[:1]) > 0.9999


def test_an_older_family_runs_in_bf16_when_asked(open_gpu, tmp_path):
    spec = ModelSpec.load(write_saved_model("bert-masked", tmp_path))
    findings = findings_of("bert-masked", spec, open_gpu(spec, "bf16"), BF16)
    assert [line(x) for x in findings if not x.passes] == []


def test_a_model_that_overflows_fp16_is_stopped_at_the_start(open_gpu, tmp_path):
    spec = ModelSpec.load(write_saved_model("gemma-overflowing", tmp_path))
    with pytest.raises(StartupError, match="may overflow FP16, so try --precision bf16"):
        open_gpu(spec, "fp16")


@pytest.mark.parametrize("model_id", reference.REAL_MODELS)
def test_a_real_model_equals_the_reference(open_gpu, model_id, request):
    spec = real_model(model_id, request)
    assert_near_the_reference(model_id, spec, open_gpu(spec))
