"""Every architecture and head on a GPU: against the CPU path, and against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from encoderq_ops.verify.compare import FP16
from encoderq_worker import ModelSpec, WorkerConfig
from encoderq_worker.backends import select
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.models.spec import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests import reference
from tests.support.models import write_saved_model
from tests.support.recordings import assert_equals_its_recording, real_model

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("matmul", ["tensorrt", "cublaslt"])]


@pytest.fixture
def open_gpu(matmul, tmp_path_factory):
    def opened(spec):
        config = WorkerConfig(
            matmul=matmul,
            engine_cache=tmp_path_factory.getbasetemp() / "engines",
            max_num_tokens=max(spec.max_tokens, 256),
        )
        return select.open_backend(spec, Tokenizer(spec), config, select.find_gpu(config))

    return opened


def random_batch(spec, lengths, rng):
    texts = [rng.integers(0, spec.config["vocab_size"], min(n, spec.max_tokens)) for n in lengths]
    batch = PackedBatch.of(texts, wants_hidden=True)
    batch.normalize[::2] = 0
    has_head = "tag" in spec.tasks or "embed_sparse" in spec.tasks
    return replace(batch, wants_head=has_head, splits=np.diff(batch.offsets) // 3)


def arrays_of(output, words):
    arrays = {name: getattr(output, name) for name in ("pooled", "hidden", "logits")}
    if output.terms is not None:
        arrays["terms"] = np.stack(
            [np.bincount(x["index"], x["value"], words) for x in output.terms]
        )
    return {name: array for name, array in arrays.items() if array is not None}


@pytest.mark.parametrize("name", reference.read("tiny"))
def test_a_tiny_model_equals_the_cpu_path(open_gpu, name, tmp_path):
    """By their numbers, since random weights leave labels in near ties."""
    spec, rng = ModelSpec.load(write_saved_model(name, tmp_path)), np.random.default_rng(0)
    gpu, cpu = open_gpu(spec), CpuEncoder(spec, load_network(spec))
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


@pytest.mark.parametrize("model_id", reference.REAL_MODELS)
def test_a_real_model_equals_the_reference(open_gpu, model_id, request):
    spec = real_model(model_id, request)
    assert_equals_its_recording(model_id, spec, open_gpu(spec), FP16)
