from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from encoderq_worker import ModelSpec, StartupError, WorkerConfig
from encoderq_worker.backends import check, devices, select
from encoderq_worker.backends.cpu.backend import CpuBackend, CpuEncoder
from encoderq_worker.backends.cuda.steps import HALF_TYPES, Gemm
from encoderq_worker.backends.cuda.tensorrt import builder
from encoderq_worker.backends.cuda.tensorrt.engines import EngineCache
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import write_saved_model, write_tiny_model


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return ModelSpec.load(write_tiny_model(tmp_path_factory.mktemp("deep") / "deep", layers=4))


@pytest.fixture(scope="module")
def network(spec):
    return load_network(spec)


def shapes_of(network, precision="fp16"):
    steps = builder.split_for_tensorrt(network, HALF_TYPES[precision])
    return {builder.shape_of(x) for x in steps if isinstance(x, Gemm)}


def test_all_layers_share_four_engines(network):
    assert len(shapes_of(network)) == 4


@pytest.mark.parametrize(("name", "precision"), [("bert-masked", "fp16"), ("qwen2-yarn", "bf16")])
def test_every_product_builds_without_a_gpu(tmp_path, name, precision):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT has no build for this platform")
    network = load_network(ModelSpec.load(write_saved_model(name, tmp_path)))
    shapes = shapes_of(network, precision)
    plans = {builder.build_plan(shape, 128, target="SM89") for shape in shapes}
    assert len(plans) == len(shapes) > 2
    assert min(map(len, plans)) > 1000


def test_the_cache_refuses_a_cut_file_and_another_version(tmp_path):
    cache = EngineCache(tmp_path, "H100", "version 1")
    cache.write("key", b"plan", b"compiled")
    assert cache.read("key") == (b"plan", b"compiled")
    with pytest.raises(FileNotFoundError):
        EngineCache(tmp_path, "L4", "version 1").read("key")
    with pytest.raises(ValueError, match="built for version 1"):
        EngineCache(tmp_path, "H100", "version 2").read("key")
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-3])
    with pytest.raises(ValueError, match="damaged"):
        cache.read("key")


def test_a_back_end_that_disagrees_with_the_cpu_may_not_serve(spec, network):
    probes, _ = Tokenizer(spec).encode(check.PROBE_TEXTS)
    expected = check.Expected(CpuEncoder(spec, network, from_files=True), probes)
    right = CpuBackend(spec, network, 16, 256)
    assert list(check.check_buckets(right, [32, 256], expected)) == [32, 256]
    wrong = CpuBackend(replace(spec, pooling="cls"), network, 16, 256)
    with pytest.raises(StartupError, match="disagree with the CPU path"):
        check.check_buckets(wrong, [32, 256], expected)


@pytest.mark.parametrize("name", ["one-label", "bert-tagger", "splade"])
def test_a_head_that_disagrees_with_the_cpu_may_not_serve(tmp_path, name):
    spec = ModelSpec.load(write_saved_model(name, tmp_path))
    network, (probes, _) = load_network(spec), Tokenizer(spec).encode(check.PROBE_TEXTS)
    expected = check.Expected(CpuEncoder(spec, load_network(spec), from_files=True), probes)

    def check_all():
        backend = CpuBackend(spec, network, 16, 256)
        check.check_buckets(backend, [256], expected)
        if network.token_head:
            check.check_token_head(backend, expected)

    check_all()
    (network.text_layers or network.token_head.layers)[-1].bias[0] += 3
    with pytest.raises(StartupError, match="disagree with the CPU path"):
        check_all()


def test_a_gpu_is_chosen_by_index_or_uuid():
    gpus = [devices.Gpu(0, "GPU-aa11", "H100", 90), devices.Gpu(1, "GPU-ab22", "L4", 89)]
    assert devices.choose(gpus, None) == gpus[0]
    assert devices.choose(gpus, "1") == devices.choose(gpus, "GPU-ab") == gpus[1]
    for wanted in ("2", "GPU-a"):
        with pytest.raises(StartupError, match="1: L4, GPU-ab22"):
            devices.choose(gpus, wanted)


@pytest.mark.gpu
class TestOnGpu:
    @pytest.fixture
    def open_backend(self, spec, tmp_path):
        config = WorkerConfig(backend="tensorrt", engine_cache=tmp_path, max_num_tokens=100)
        return lambda: select.open_backend(spec, Tokenizer(spec), config, select.find_gpu(config))

    def test_a_cut_engine_is_rebuilt_with_one_log_line(self, open_backend, tmp_path):
        def builds():
            with capture_logs() as lines:
                open_backend()
            return [(x["engines"], x["why"]) for x in lines if x["event"] == "building engines"]

        assert builds() == [(12, "not in the cache")]
        for file in list(tmp_path.iterdir())[:2]:
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        assert builds() == [(2, "a cached engine is damaged")]
        assert builds() == []
