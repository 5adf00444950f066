import numpy as np
import pytest

from encoderq.tasks import TASKS
from encoderq_worker import ModelSpec, WorkerConfig, tasks
from encoderq_worker.backends.base import BatchOutput
from encoderq_worker.backends.cpu.backend import CpuEncoder
from encoderq_worker.engine.micro_batch import RequestSlice
from encoderq_worker.engine.packing import pack, unpack
from encoderq_worker.engine.request import EngineOutput, RequestState
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks import TASK_PARAMS
from encoderq_worker.tasks.fields import Fields
from encoderq_worker.tasks.sequences import Sequences
from tests.reference.generation import T5, WHISPER
from tests.support.models import source, write_saved_model


def sliced(params, tokenizer):
    sequences = Sequences.join(list(params.tokenize(tokenizer)))
    state = RequestState(params.engine_request(sequences, tokenizer, 0, "live", np.inf))
    return RequestSlice(state, 0, len(state.lengths))


def prepared(spec, task, **fields):
    return sliced(TASK_PARAMS[task](Fields(fields, spec, WorkerConfig())), Tokenizer(spec))


@pytest.mark.parametrize("task", TASKS)
def test_the_table_of_tasks_has_the_fields_that_the_worker_reads(task):
    class Noting(dict):
        def get(self, name):
            read.add(name)
            return super().get(name)

        def __contains__(self, name):
            read.add(name)
            return super().__contains__(name)

        def pop(self, name, default):
            read.add(name)
            return super().pop(name, default)

    read, spec = set(), ModelSpec.load(source({"transcribe": WHISPER}.get(task, T5)))
    given = Noting(texts=["a"], query="q", audio=b"")
    TASK_PARAMS[task](Fields(given, spec, WorkerConfig()))
    assert read == {TASKS[task].items, *TASKS[task].options}
    assert TASKS.keys() == TASK_PARAMS.keys()


def test_high_logits_in_fp16_keep_their_order(tmp_path):
    spec = ModelSpec.load(write_saved_model("one-label", tmp_path))
    params = TASK_PARAMS["rerank"](
        Fields({"query": "q", "texts": list("abcde")}, spec, WorkerConfig())
    )
    lengths = sliced(params, Tokenizer(spec)).state.lengths
    logits = np.float16([[9], [11], [10], [50], [60]])
    ranking = params.result(EngineOutput(0, None, lengths, {0: logits}))["ranking"]
    assert [each["index"] for each in ranking] == [4, 3, 1, 2, 0]
    assert ranking[2]["score"] > ranking[3]["score"] > ranking[4]["score"]


@pytest.mark.parametrize(
    ("model", "asks"),
    [
        ("cross-encoder", {"rerank": {"query": "q"}, "classify": {}, "encode": {}}),
        ("bert-tagger", {"encode": {}, "tag": {}}),
        ("every-module", {"embed": {}, "encode": {}}),
    ],
)
def test_the_tasks_of_one_model_share_a_batch(tmp_path, model, asks):
    spec = ModelSpec.load(write_saved_model(model, tmp_path))
    encoder = CpuEncoder(spec, load_network(spec))

    def run(slices):
        batch = pack(slices)
        return [rows for _, rows, _ in unpack(slices, batch, encoder.forward(batch))]

    slices = [prepared(spec, task, texts=[task, "x y"], **more) for task, more in asks.items()]
    for part, rows in zip(slices, run(slices), strict=True):
        np.testing.assert_allclose(rows, run([part])[0], atol=1e-4)


def test_a_nan_in_a_window_names_its_text_and_spares_other_requests(tiny):
    spec = ModelSpec.load(tiny)
    chunked = prepared(spec, "embed", texts=["a " * 100, "b " * 100], overflow="chunk")
    slices = [chunked, prepared(spec, "embed", texts=["c"])]
    pooled = np.ones((5, spec.dimensions), np.float32)
    pooled[3, 0] = np.nan
    assert [x for *_, x in unpack(slices, pack(slices), BatchOutput(pooled, None))] == [1, None]


def test_a_task_that_is_based_on_another_needs_no_change_to_a_model(tiny, monkeypatch):
    class Derived(TASK_PARAMS["embed"]):
        based_on = "embed"

    before = ModelSpec.load(tiny)
    monkeypatch.setitem(TASK_PARAMS, "derived", Derived)
    monkeypatch.setattr(tasks, "_named", tasks._named.__wrapped__)
    assert list(tasks.tasks_of(before)) == [
        "embed",
        "encode",
        "embed_chunks",
        "tokenize",
        "derived",
    ]
    assert "derived" not in tasks.tasks_of(ModelSpec.load(source(T5)))
    assert ModelSpec.load(tiny).fingerprint == before.fingerprint
