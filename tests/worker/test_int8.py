"""`--precision int8`: 8-bit products on the CPU."""

import numpy as np
import pytest

from encoderq_worker import ModelSpec, StartupError, WorkerConfig
from encoderq_worker.backends import check, select
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cpu import onnx_int8
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.backends.cpu.onnx_session import GraphBuilder
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import MINILM, assert_vectors_of, source, write_saved_model
from tests.support.site import log_of


@pytest.mark.parametrize("lacks_vnni", [False, True], ids=["this CPU", "unsigned weights"])
def test_a_product_is_close_whatever_the_size_of_its_rows(monkeypatch, lacks_vnni):
    if lacks_vnni:
        monkeypatch.setattr(onnx_int8, "saturates", lambda: True)
    rng, graph = np.random.default_rng(0), GraphBuilder()
    sizes = np.float32([0, 1e-6, 1, 1e6])[:, None]
    # Rows of one sign are those whose sums would saturate.
    x, weight = (np.float32(rng.uniform(0.5, 1, (4, 64))) * sizes for _ in range(2))
    product = onnx_int8.linear(graph, graph.input("x", rank=2), weight, None)
    (found,) = graph.open(product, rank=2).run(None, {"x": x})
    np.testing.assert_allclose(found, x @ weight.T, rtol=0.005)


@pytest.mark.parametrize("name", [MINILM, "modernbert-masked", "qwen3-embedding"])
def test_a_vector_is_near_fp32s_and_does_not_depend_on_its_batch(tmp_path, name):
    spec = ModelSpec.load(source(name) if name == MINILM else write_saved_model(name, tmp_path))
    network, (texts, _) = load_network(spec), Tokenizer(spec).encode(check.PROBE_TEXTS)
    exact, coarse = (CpuEncoder(spec, network, int8=int8) for int8 in (False, True))
    together = coarse.forward(PackedBatch.of(texts)).pooled
    assert (
        0.98 < check.cosines(together, exact.forward(PackedBatch.of(texts)).pooled).min() < 0.99999
    )
    alone = np.vstack([coarse.forward(PackedBatch.of([text])).pooled for text in texts])
    np.testing.assert_allclose(alone, together, atol=1e-6)


def test_a_model_that_loses_too_much_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(onnx_int8, "_MOST", 1)
    spec, config = ModelSpec.load(tiny), WorkerConfig(precision="int8")
    with pytest.raises(StartupError, match="leave out --precision int8"):
        select.open_backend(spec, Tokenizer(spec), config, select.find_gpu(config))


@pytest.mark.parametrize("flag", [{"backend": "tensorrt"}, {"gpu": "0"}])
def test_it_is_refused_beside_a_flag_for_the_gpu(flag):
    with pytest.raises(StartupError, match="and --precision int8 contradict"):
        select.find_gpu(WorkerConfig(precision="int8", **flag))


@pytest.mark.slow
def test_a_worker_says_so_in_its_replies(site):
    site.start_worker("--precision", "int8")
    result = site.client.embed("a b")
    assert result.precision == "int8"
    assert_vectors_of(site.model_folder, ["a b"], result.vectors, atol=0.1)


@pytest.mark.slow
def test_a_worker_warns_when_it_joins_others_of_another_precision(site):
    workers = [site.start_worker("--precision", each) for each in ("auto", "int8")]
    # Each heartbeat writes its worker's precision, so a third could find either of the two.
    for worker in workers:
        worker.stop()
    with site.new_worker("--precision", "int8"):
        pass
    workers.append(site.start_worker("--precision", "int8"))
    warned = [
        [x["precision"] for x in log_of(each) if "earlier_precision" in x] for each in workers
    ]
    assert warned == [[], ["int8"], []]
