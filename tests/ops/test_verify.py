import json
import sys
from copy import deepcopy

import pytest

from encoderq_ops.verify.compare import FP16, worst_findings
from tests import reference
from tests.support.generating import write_tiny_t5
from tests.support.models import write_saved_model
from tests.support.site import encoderq


def verify(folder, *arguments):
    return encoderq("verify", folder, "--backend", "cpu", *arguments)


def replaying(tmp_path, answers):
    """Stands for a Python that has the reference library, by giving what that once gave."""
    (recording := tmp_path / "answers.json").write_text(json.dumps(answers))
    (program := tmp_path / "python").write_text(f'#!/bin/sh\ncp "{recording}" "$5"\n')
    program.chmod(0o755)
    return program


def test_verify_passes_a_model_until_it_differs_from_the_reference(tmp_path):
    folder = write_saved_model("bert-classifier", tmp_path)
    python = replaying(tmp_path, reference.answers_of("bert-classifier")[1])
    finished = verify(folder, "--reference-python", python)
    assert finished.returncode == 0, finished.stderr
    assert "against the reference library" in finished.stdout

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 0.1}))
    finished = verify(folder, "--reference-python", python)
    assert finished.returncode == 1
    assert any("MISMATCH" in line and "worst: " in line for line in finished.stdout.splitlines())


@pytest.mark.slow
def test_verify_takes_your_own_texts_and_says_what_it_left_out(tiny, tmp_path):
    (tmp_path / "texts.txt").write_text("one\ntwo\n")
    finished = verify(tiny, "--texts", tmp_path / "texts.txt")
    assert finished.returncode == 0, finished.stderr
    assert "Not compared with the reference library" in finished.stdout


def test_a_text_that_a_worker_would_refuse_is_named(tiny, tmp_path):
    (tmp_path / "texts.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": "a\\ud800b"}\n')
    finished = verify(tiny, "--texts", tmp_path / "texts.jsonl")
    assert "Error: a worker would refuse these texts: texts[2] is not valid" in finished.stderr


@pytest.mark.slow
def test_a_model_with_a_decoder_is_refused_before_the_reference_is_asked(tmp_path):
    finished = verify(write_tiny_t5(tmp_path / "t5"), "--reference-python", sys.executable)
    assert "t5 has a decoder, and verify is for encoders alone" in finished.stderr


@pytest.mark.parametrize(
    ("python", "words"),
    [
        ("/no/python", "cannot run"),
        (sys.executable, "sentence-transformers"),
        ("true", "no answers"),
    ],
)
@pytest.mark.slow
def test_a_python_that_cannot_be_the_reference_is_named(tiny, python, words):
    finished = verify(tiny, "--reference-python", python)
    assert finished.returncode == 1
    assert words in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize(
    ("model", "case", "path", "value", "measure"),
    [
        ("bert-masked", 0, ["ids", 0, 1], 0, "token ids"),
        ("bert-masked", 0, ["vectors", 3, 0], 5, "cosine"),
        ("bert-masked", 0, ["vectors", 3, 0], float("nan"), "cosine"),
        ("bert-masked", 0, ["vectors", 3], [1], "dimensions"),
        ("splade", 0, ["vectors", 0, "values", 0], 9, "cosine"),
        ("cross-encoder", 0, ["ranking", 0, "score"], 99, "score"),
        ("bert-classifier", 0, ["labels", 0, 0, "label"], "other", "best label"),
        ("bert-tagger", 0, ["entities", 0, 0, "end"], 99, "spans"),
    ],
)
def test_each_kind_of_difference_is_found(model, case, path, value, measure):
    cases, answers = reference.answers_of(model)
    assert all(x.passes for x in worst_findings(cases, answers, answers, FP16))
    changed = deepcopy(answers)
    place = changed[case]
    for step in path[:-1]:
        place = place[step]
    place[path[-1]] = value
    findings = worst_findings(cases, changed, answers, FP16)
    assert measure in [x.measure for x in findings if not x.passes]
