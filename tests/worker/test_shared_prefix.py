"""A causal reranker computes the prefix of a request's texts once for each batch."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from encoderq import Client
from encoderq_worker import ModelSpec, WorkerConfig
from encoderq_worker.backends import check, select
from encoderq_worker.backends.cpu.backend import CpuBackend, CpuEncoder
from encoderq_worker.engine.admission import CapacityScheduler
from encoderq_worker.engine.executor import Executor
from encoderq_worker.engine.micro_batch import MicroBatchScheduler
from encoderq_worker.engine.packing import pack
from encoderq_worker.engine.prefix import shared_prefix
from encoderq_worker.engine.request import WANTS_HIDDEN, WANTS_SPLITS, EngineRequest, RequestState
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import write_saved_model

PREFIX = [7, 8, 9, 10, 11, 12]


def request_of(texts, key=0, **fields):
    ids, lengths = np.concatenate(texts, dtype=np.int32), list(map(len, texts))
    return EngineRequest(key, "bulk", math.inf, ids, lengths, **fields)


@pytest.mark.parametrize(
    ("texts", "fields", "expected"),
    [
        ([[*PREFIX, 1], [*PREFIX, 2, 3]], {}, 6),
        ([[*PREFIX, 1], [*PREFIX[:4], 0, 12, 1], [*PREFIX, 2]], {}, 4),
        ([PREFIX, PREFIX], {}, 5),
        ([[*PREFIX, 1], [*PREFIX, 2]], {"splits": [6, 4]}, 4),
        ([[*PREFIX, 1], [*PREFIX, 2]], {"wants": WANTS_HIDDEN}, 0),
        ([[*PREFIX, 1], [7], [*PREFIX, 2]], {}, 0),
        ([[*PREFIX, 1], [0, *PREFIX]], {}, 0),
        ([PREFIX], {}, 0),
    ],
)
def test_the_prefix_is_common_to_all_and_ends_before_the_pooled_token(texts, fields, expected):
    assert shared_prefix(request_of(texts, **fields)) == expected


def opened(spec, **settings):
    config = WorkerConfig(max_num_tokens=256, **{"backend": "cpu"} | settings)
    return select.open_backend(spec, Tokenizer(spec), config, select.find_gpu(config))


@pytest.mark.parametrize(
    "name", ["qwen3-embedding", "qwen2-two-way", "cross-encoder", "gte-classifier"]
)
def test_other_models_share_nothing(tmp_path, name):
    assert not opened(ModelSpec.load(write_saved_model(name, tmp_path))).shares_prefixes


def run_all(backend, requests):
    """Each request's logits, and the tokens that were computed."""
    executor = Executor(backend, CapacityScheduler(1000, 1 << 20))
    executor.submit(requests)
    outputs = []
    while len(outputs) < len(requests):
        outputs += executor.step(sleep_s=0)
    assert executor._scheduler._waiting_tokens == {"live": 0, "bulk": 0}
    outputs.sort(key=lambda output: output.key)
    assert [output.lengths for output in outputs] == [request.lengths for request in requests]
    return np.concatenate([output.rows(1) for output in outputs]), executor.iterations.tokens


@pytest.mark.parametrize(
    ("backend", "error"), [("cpu", 1e-4), pytest.param("tensorrt", 0.1, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["qwen3-reranker", "qwen3-classifier", "llama-classifier"])
def test_sharing_gives_the_same_logits_from_fewer_tokens(tmp_path, name, backend, error):
    spec, rng = ModelSpec.load(write_saved_model(name, tmp_path)), np.random.default_rng(0)
    requests = []
    # One request spans several batches, and the others share theirs.
    for key, (shared, count) in enumerate([(40, 30), (0, 3), (9, 2), (20, 1), (17, 6)]):
        prefix = rng.integers(5, 50, shared)
        texts = [[*prefix, *rng.integers(5, 50, rng.integers(2, 20))] for _ in range(count)]
        splits = [len(text) - 1 - n % 2 for n, text in enumerate(texts)]
        is_split = spec.classifier_skips_id is not None
        requests.append(request_of(texts, key, wants=WANTS_SPLITS, splits=splits * is_split))
    settings = {"backend": backend, "engine_cache": tmp_path / "cache"}

    whole, all_tokens = run_all(opened(spec, share_prefixes=False, **settings), requests)
    logits, tokens = run_all(opened(spec, **settings), requests)

    assert np.ptp(whole) > 5 * error
    np.testing.assert_allclose(logits, whole, atol=error)
    assert all_tokens == sum(len(request.ids) for request in requests)
    assert tokens < all_tokens / 2


def test_a_long_prefix_is_not_read_by_ever_more_texts_at_once():
    sizes = ("max_batch_size", "max_num_tokens", "capped_num_tokens", "overtaken_num_tokens")
    limits = dict.fromkeys(sizes, 8192) | {"priority_num_tokens": 0, "buckets": []}
    scheduler = MicroBatchScheduler(SimpleNamespace(**limits, shares_prefixes=True), lambda: 0)
    scheduler.add(RequestState(request_of([[7] * 4096 + [n] for n in range(100)])))
    batches = [pack(slices) for slices in iter(scheduler.next_batch, [])]
    assert [len(batch.ids) - 4096 for batch in batches] == [16] * 6 + [4]


def test_a_back_end_that_ignores_prefixes_may_not_serve(tmp_path, monkeypatch):
    spec = ModelSpec.load(write_saved_model("qwen3-reranker", tmp_path))
    network, (probes, _) = load_network(spec), Tokenizer(spec).encode(check.PROBE_TEXTS)
    expected = check.Expected(CpuEncoder(spec, network, from_files=True), probes)
    backend = CpuBackend(spec, network, 16, 256, shares_prefixes=True)
    check.check_prefixes(backend, expected, "fp16")
    start = backend.forward_async
    monkeypatch.setattr(backend, "forward_async", lambda n, x: start(n, replace(x, prefixes=None)))
    with pytest.raises(check.Disagreement, match="shared prefixes"):
        check.check_prefixes(backend, expected, "fp16")


def test_a_worker_scores_texts_together_as_it_does_alone(site, tmp_path):
    site.start_worker("--model", f"reranker={write_saved_model('qwen3-reranker', tmp_path)}")
    query, texts = "where is the train", ["at the station", "at the zoo", "at the station", "bees"]
    with Client(site.url, model="reranker") as client:
        together = client.rerank(query, texts, scores="raw")
        alone = [client.rerank(query, [text], scores="raw") for text in texts]
    scores = [each.score for each in sorted(together.ranking, key=lambda each: each.index)]
    error = 1e-4 if together.precision == "fp32" else 0.1
    assert scores == pytest.approx([each.ranking[0].score for each in alone], abs=error)
    assert list(together.tokens) == [each.tokens[0] for each in alone]
