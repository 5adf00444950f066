"""Every architecture, task and folder layout, against what the reference libraries answered."""

from dataclasses import replace

import pytest

from encoderq_ops.verify.answers import ask_backend
from encoderq_ops.verify.compare import FP32, worst_findings
from encoderq_ops.verify.report import line
from encoderq_worker import ModelSpec
from encoderq_worker.backends.cpu import CpuBackend
from encoderq_worker.models.architectures import ARCHITECTURES
from encoderq_worker.models.spec import load_network
from encoderq_worker.models.tokenizer import Tokenizer
from encoderq_worker.tasks import TASKS
from tests import reference
from tests.support.models import source, without_weights, write_saved_model

TINY_MODELS = reference.read("tiny")


def assert_equals_its_recording(name, folder):
    spec = ModelSpec.load(folder)
    cases, expected = reference.answers_of(name)
    assert cases == reference.cases_to_record(name, spec), (
        "the cases have changed; see tests/reference/record.py"
    )
    tokenizer = Tokenizer(spec)
    backend = CpuBackend(spec, load_network(spec), 64, max(2048, spec.max_tokens))
    ours = [ask_backend(spec, tokenizer, backend, case) for case in cases]
    findings = worst_findings(cases, ours, expected, FP32)
    print("", *map(line, findings), sep="\n")  # noqa: T201 (`pytest -s` shows the figures)
    assert [line(finding) for finding in findings if not finding.passes] == []


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_tiny_model_equals_the_reference(name, tmp_path):
    assert_equals_its_recording(name, write_saved_model(name, tmp_path))


def test_the_tiny_models_cover_every_architecture_and_task():
    kinds = {files.get("config.json", {}).get("model_type") for files in TINY_MODELS.values()}
    tasks = {case["task"] for name in TINY_MODELS for case in reference.answers_of(name)[0]}
    assert kinds >= set(ARCHITECTURES)
    assert tasks == set(TASKS)


@pytest.mark.parametrize("model_id", reference.REAL_MODELS)
def test_a_real_model_equals_the_reference(model_id, request):
    if model_id in reference.LARGE_MODELS and not request.config.getoption("--large-models"):
        pytest.skip("it needs --large-models")
    assert_equals_its_recording(model_id, source(model_id))


@pytest.mark.parametrize("model_id", reference.LARGE_MODELS)
def test_a_large_models_token_ids_equal_the_reference(model_id):
    (case, *_), (answer, *_) = reference.answers_of(model_id)
    limit = max(map(len, answer["ids"]))
    tokens, _ = Tokenizer(replace(without_weights(model_id), max_tokens=limit)).encode(
        case["texts"]
    )
    assert [ids.tolist() for ids in tokens] == answer["ids"]
