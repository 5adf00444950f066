"""The options of the GPU path: what is refused, and on a GPU, what each answers."""

import threading
from functools import cache

import numpy as np
import pytest

from encoderq_worker import ModelSpec, StartupError, WorkerConfig
from encoderq_worker.backends import check, devices, measure, select
from encoderq_worker.backends.base import PRIORITY_SLOT, PackedBatch
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import MINILM, source, write_saved_model

WAYS = {
    "auto": {},
    "tensorrt": {"matmul": "tensorrt"},
    "cublaslt": {"matmul": "cublaslt"},
    "fp8": {"precision": "fp8"},
}
A100 = devices.Gpu(0, "GPU-aa11", "A100", 80)


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        ([A100], {"precision": "fp8"}, "the A100 has no FP8"),
        ([A100], {"precision": "fp8", "matmul": "tensorrt"}, "leave out --matmul tensorrt"),
        ([A100], {"precision": "fp8", "backend": "cpu"}, "fp8 and --backend cpu contradict"),
        ([A100], {"gpu_weights_percent": float("nan")}, "must be from 0 to 100"),
        ([], {"precision": "fp8"}, "no NVIDIA GPU is visible.*without --precision fp8"),
        ([], {"matmul": "cublaslt"}, "without --matmul cublaslt"),
        ([], {"gpu_weights_percent": 50}, "without --gpu-weights-percent"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(monkeypatch, gpus, settings, message):
    monkeypatch.setattr(devices, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(select, "find_spec", lambda _: True)
    with pytest.raises(StartupError, match=message):
        select.find_gpu(WorkerConfig(**settings))


T4 = devices.Gpu(0, "GPU-aa11", "T4", 75)
OLD_DRIVER = devices.Gpu(0, "GPU-aa11", "H100", 90, cuda_version=12_040)


def open_on(monkeypatch, gpus, folder, **settings):
    monkeypatch.setattr(devices, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(devices, "pin", lambda _: None)
    monkeypatch.setattr(select, "find_spec", lambda _: True)
    spec, config = ModelSpec.load(folder), WorkerConfig(**settings)
    return select.open_backend(spec, Tokenizer(spec), config, select.find_gpu(config))


@pytest.mark.parametrize(
    ("name", "gpus", "settings"),
    [
        ("bert-masked", [T4], {}),
        ("bert-masked", [OLD_DRIVER], {}),
        ("mistral", [T4], {"backend": "cpu"}),
        ("mistral", [], {}),
    ],
)
def test_who_may_run_on_the_cpu(monkeypatch, tmp_path, name, gpus, settings):
    assert open_on(monkeypatch, gpus, write_saved_model(name, tmp_path), **settings).name == "cpu"


@pytest.mark.parametrize(
    ("name", "gpus", "settings", "message"),
    [
        ("mistral", [T4], {}, r"cannot use this GPU: the T4 is older.*\. To serve on the CPU"),
        ("gte", [T4], {"matmul": "cublaslt"}, "--backend cpu and without --matmul cublaslt"),
        ("mistral", [OLD_DRIVER], {}, "supports only CUDA 12.4; install driver 580"),
    ],
)
def test_a_newer_family_does_not_fall_back(monkeypatch, tmp_path, name, gpus, settings, message):
    with pytest.raises(StartupError, match=message):
        open_on(monkeypatch, gpus, write_saved_model(name, tmp_path), **settings)


@pytest.fixture(scope="module")
def spec():
    return ModelSpec.load(source(MINILM))


@pytest.fixture(scope="module")
def opened(spec, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("engines"), Tokenizer(spec)

    @cache
    def open_backend(way, percent=100):
        if way == "fp8" and devices.visible_gpus()[0].compute_capability < 89:
            pytest.skip("this GPU has no FP8")
        config = WorkerConfig(
            engine_cache=folder, max_num_tokens=256, gpu_weights_percent=percent, **WAYS[way]
        )
        return select.open_backend(spec, tokenizer, config, select.find_gpu(config))

    return open_backend


@pytest.fixture(scope="module")
def text(spec):
    """A real text of any length."""
    (ids,), _ = Tokenizer(spec).encode([" ".join(check.PROBE_TEXTS[1:]) * 3])
    return lambda length: ids[:length]


def forward_in_pairs(backend, batches):
    for pair in zip(batches[::2], batches[1::2], strict=True):
        for slot, batch in enumerate(pair):
            backend.forward_async(slot, batch)
        yield from map(backend.forward_sync, range(2))


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
class TestOnGpu:
    @pytest.fixture
    def batches(self, text):
        shapes = [[1], [128, 100], [32], [33], [2] * 128, [2, 63], [15, 16, 17], [256]]
        return [PackedBatch.of(list(map(text, each)), wants_hidden=True) for each in shapes]

    def test_overlapped_batches_of_any_size_equal_the_cpu(self, opened, spec, batches, way):
        cpu = CpuEncoder(spec, load_network(spec))
        pooled, hidden = (0.97, 0.9) if way == "fp8" else (0.9999, 0.999)
        for batch, output in zip(batches, forward_in_pairs(opened(way), batches), strict=True):
            expected = cpu.forward(batch)
            assert check.cosines(output.pooled, expected.pooled).min() > pooled
            assert check.cosines(output.hidden, expected.hidden).min() > hidden

    def test_a_priority_batch_among_others_gives_the_same_bits(self, opened, batches, way):
        backend = opened(way)
        for batch, expected in zip(batches, list(forward_in_pairs(backend, batches)), strict=True):
            for slot, each in ((0, batches[-1]), (1, batches[1]), (PRIORITY_SLOT, batch)):
                backend.forward_async(slot, each)
            backend.when_done(PRIORITY_SLOT, (ended := threading.Event()).set)
            assert ended.wait(60)
            assert backend.is_done(PRIORITY_SLOT)
            output, *_ = [backend.forward_sync(slot) for slot in (PRIORITY_SLOT, 0, 1)]
            np.testing.assert_array_equal(output.hidden, expected.hidden)

    def test_a_vector_does_not_depend_on_its_batch_mates(self, opened, text, way):
        batches = [PackedBatch.of([text(12)]), PackedBatch.of([text(200), text(12), text(40)])]
        alone, among = forward_in_pairs(opened(way), batches)
        assert check.cosines(alone.pooled, among.pooled[1:2]).min() > 0.99999

    @pytest.mark.parametrize("percent", [0, 25])
    def test_streamed_weights_give_the_same_bits(self, opened, batches, way, percent):
        resident = forward_in_pairs(opened(way), batches)
        streamed = forward_in_pairs(opened(way, percent), batches)
        for expected, output in zip(resident, streamed, strict=True):
            np.testing.assert_array_equal(output.hidden, expected.hidden)

    def test_a_nan_shows_in_its_own_text_alone(self, opened, text, way):
        backend, word = opened(way), 29999
        backend.weights.embeddings["token_embeddings"][word].set(np.full(384, np.nan, np.float16))
        batch = PackedBatch.of([text(70), np.append(text(80), word), text(9)])
        output, _ = forward_in_pairs(backend, [batch, batch])
        assert np.isnan(output.pooled).any(axis=1).tolist() == [False, True, False]

    def test_the_profile_has_every_layer(self, opened, text, way):
        from encoderq_kernels.launch import HOPPER, capability

        ops = {op["name"]: op for op in measure.profile(opened(way), [text(100)] * 4)}
        assert len(ops["attention"]["each_us"]) == 6
        assert min(op["total_us"] for op in ops.values()) > 0
        assert all(bool(op["parts_us"]) == (op["library"] == "tensorrt") for op in ops.values())
        winners = {op["library"] for name, op in ops.items() if "linear" in name}
        assert None not in winners
        in_fp8 = "encoderq" if capability() == HOPPER else "cublaslt"
        assert way == "auto" or winners == {in_fp8 if way == "fp8" else way}
