"""Holds a back end against what the reference libraries answered."""

import pytest

from encoderq_ops.verify.answers import ask_backend
from encoderq_ops.verify.compare import line, worst_findings
from encoderq_worker import ModelSpec
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests import reference
from tests.support.models import source


def real_model(model_id, request):
    if model_id in reference.LARGE_MODELS and not request.config.getoption("--large-models"):
        pytest.skip("it needs --large-models")
    return ModelSpec.load(source(model_id))


def findings_of(name, spec, backend, tolerance):
    cases, expected = reference.answers_of(name)
    assert cases == reference.cases_to_record(name, spec), (
        "the cases have changed; see tests/reference/record.py"
    )
    tokenizer = Tokenizer(spec)
    ours = [ask_backend(spec, tokenizer, backend, case) for case in cases]
    findings = worst_findings(cases, ours, expected, tolerance)
    print("", name, *map(line, findings), sep="\n")  # noqa: T201 (`pytest -s` shows the figures)
    return findings


def assert_equals_its_recording(name, spec, backend, tolerance):
    assert [line(x) for x in findings_of(name, spec, backend, tolerance) if not x.passes] == []
