import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from encoderq_worker import ModelSpec, StartupError, WorkerConfig
from encoderq_worker.backends import check, select
from encoderq_worker.backends.cpu.backend import CpuBackend, CpuEncoder
from encoderq_worker.backends.cuda.gemm.base import GemmError, Problem
from encoderq_worker.backends.cuda.gemm.tensorrt import package
from encoderq_worker.backends.cuda.plan import half_type, plan_steps
from encoderq_worker.backends.cuda.steps import Gemm
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import write_saved_model, write_tiny_model


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return ModelSpec.load(write_tiny_model(tmp_path_factory.mktemp("deep") / "deep", layers=4))


@pytest.fixture(scope="module")
def network(spec):
    return load_network(spec)


def problems_of(spec, precision="fp16"):
    config = WorkerConfig(precision=precision, matmul="tensorrt")
    steps = plan_steps(spec, load_network(spec), config, scales_by_row=False)
    return {Problem.of(x, half_type(spec, precision), 128) for x in steps if isinstance(x, Gemm)}


def test_all_layers_share_four_engines(spec):
    assert len(problems_of(spec)) == 4


@pytest.mark.parametrize(("name", "precision"), [("bert-masked", "fp16"), ("qwen2-yarn", "bf16")])
def test_every_gemm_builds_as_one_kernel_that_sums_in_fp32(tmp_path, name, precision):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT has no build for this platform")
    from encoderq_worker.backends.cuda.gemm.tensorrt import builder

    problems = problems_of(ModelSpec.load(write_saved_model(name, tmp_path)), precision)
    plans = {builder.build_plan(problem, target="SM89") for problem in problems}
    assert len(plans) == len(problems) > 2
    # A plan describes its kernels in text. Without our casts, this type is 0. A cast that was not
    # folded into the GEMM would bring a kernel of its own, of some hundred kilobytes.
    for plan in plans:
        assert re.findall(rb"accumulation_type=\d", plan) == [b"accumulation_type=2"]
        assert 1000 < len(plan) < 20_000


def test_the_cache_refuses_a_cut_file_and_another_gpu_or_version(spec, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT has no build for this platform")
    from encoderq_worker.backends.cuda.gemm.tensorrt.engines import TensorRt

    def cache(device="H100"):
        return TensorRt(tmp_path, device)._memo(min(problems_of(spec)))

    cache().write([b"plan", b"compiled"])
    assert cache().read() == [b"plan", b"compiled"]
    assert cache("L4").read() is None
    with monkeypatch.context() as patch:
        patch.setattr(TensorRt, "version", "another")
        assert cache().read() is None
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-3])
    assert cache().read() is None


@pytest.mark.parametrize(
    ("installed", "wanted", "expected"),
    [
        ({"tensorrt": "10.13.2.6", "tensorrt_rtx": "1.6.1.120"}, "", "tensorrt"),
        ({"tensorrt": "10.13.2.6", "tensorrt_rtx": "1.6.1.120"}, "tensorrt_rtx", "tensorrt_rtx"),
        ({"tensorrt": "8.6.1.post1", "tensorrt_rtx": "1.6.1.120"}, "", "tensorrt_rtx"),
        ({"tensorrt": "10.9.0"}, "", "tensorrt 10.9.0 is older than 10.13; tensorrt_rtx cannot"),
        ({"tensorrt_rtx": "1.6.1.120"}, "tensorrt", "tensorrt cannot be imported"),
        ({"tensorrt_rtx": "1.6.1.120"}, "rtx", "must be tensorrt or tensorrt_rtx"),
    ],
)
def test_which_package_is_used(monkeypatch, installed, wanted, expected):
    monkeypatch.setenv(package.VARIABLE, wanted)
    for name in ("tensorrt", "tensorrt_rtx"):
        module = SimpleNamespace(__name__=name, __version__=installed.get(name))
        monkeypatch.setitem(sys.modules, name, module if name in installed else None)
    if expected in installed:
        assert package.import_tensorrt().__name__ == expected
    else:
        with pytest.raises(GemmError, match=expected):
            package.import_tensorrt()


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


@pytest.mark.gpu
class TestOnGpu:
    @pytest.fixture
    def open_backend(self, spec, tmp_path):
        def opened(matmul):
            config = WorkerConfig(matmul=matmul, engine_cache=tmp_path, max_num_tokens=100)
            with capture_logs() as lines:
                backend = select.open_backend(
                    spec, Tokenizer(spec), config, select.find_gpu(config)
                )
            return backend, lines

        return opened

    def test_a_cut_engine_is_rebuilt_with_one_log_line(self, open_backend, tmp_path):
        def builds():
            _, lines = open_backend("tensorrt")
            return [(x["engines"], x["why"]) for x in lines if x["event"] == "building engines"]

        why = "missing from the cache, or damaged"
        assert builds() == [(12, why)]
        for file in list(tmp_path.glob("*.engine"))[:2]:
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        assert builds() == [(2, why)]
        assert builds() == []

    def test_auto_times_every_library_once(self, open_backend):
        from encoderq_kernels.launch import HOPPER, capability

        choices = open_backend("auto")[0].autotuner.choices
        assert len(choices) == 12
        for problem, choice in choices.items():
            ours = ["encoderq"] * (capability() == HOPPER or problem.activation == "gelu")
            assert sorted(choice.microseconds) == ["cublaslt", *ours, "tensorrt"]
        assert open_backend("auto")[0].autotuner.choices == choices

    def test_auto_goes_on_where_tensorrt_cannot_build(self, open_backend, monkeypatch):
        from encoderq_worker.backends.cuda.gemm.tensorrt import builder

        def refuse(_problem):
            raise GemmError("this GPU is not supported")

        monkeypatch.setattr(builder, "build_plan", refuse)
        backend, lines = open_backend("auto")
        assert backend.name == "cublaslt"
        assert [x["why"] for x in lines if x.get("library") == "tensorrt"] == [
            "this GPU is not supported"
        ]
        with pytest.raises(StartupError, match="not supported"):
            open_backend("tensorrt")
