"""Records what sentence-transformers and transformers give in FP32, for the tests to compare with.

They need an environment of their own, since transformers and encoderq want different tokenizers:

    python -m venv .reference && .reference/bin/pip install sentence-transformers
    python -m tests.reference.record .reference/bin/python [MODEL...]

A MODEL is one of `REAL_MODELS` or a tiny model's name. By default it records all.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from encoderq_ops.verify.answers import ask_reference
from encoderq_ops.verify.compare import BF16, worst_findings
from encoderq_worker import ModelSpec
from encoderq_worker.models.files import locate
from tests import reference
from tests.support.models import VOCABULARY, write_saved_model


def record(python, name, folder):
    spec = ModelSpec.load(folder, "model")
    cases = reference.cases_to_record(name, spec)
    exact = json.dumps(ask_reference(python, folder, cases))
    # Far within the tightest tolerance, at a third of the size.
    answers = json.loads(exact, parse_float=lambda number: float(f"{float(number):.6g}"))
    recording = {"cases": cases, "answers": answers}
    if spec.architecture.precision == "bf16":
        coarse = ask_reference(python, folder, cases, "bfloat16")
        findings = worst_findings(cases, coarse, answers, BF16)
        recording["bf16_gaps"] = {x.task: x.gap for x in findings if x.measure == "cosine"}
    reference.write(f"answers/{name.rpartition('/')[2]}", recording)


def main(python, *chosen):
    with tempfile.TemporaryDirectory() as scratch:
        if set(chosen) - set(reference.REAL_MODELS) or not chosen:
            made = Path(scratch, "tiny.json")
            script = reference.HERE / "save_tiny_models.py"
            subprocess.run([python, script, made, *VOCABULARY], check=True)
            saved = json.loads(made.read_text())
            only = {name: saved[name] for name in chosen if name in saved}
            reference.write("tiny", reference.read("tiny") | only if chosen else saved)
        for name in chosen or [*reference.read("tiny"), *reference.REAL_MODELS]:
            if name in reference.REAL_MODELS:
                record(python, name, locate(name, None)[0])
            else:
                record(python, name, write_saved_model(name, Path(scratch)))


if __name__ == "__main__":
    main(*sys.argv[1:])
