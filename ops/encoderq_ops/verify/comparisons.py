"""What is compared with what."""

from collections.abc import Iterator
from pathlib import Path

from encoderq_ops.verify.answers import ask_backend, ask_reference
from encoderq_ops.verify.cases import cases_for
from encoderq_ops.verify.compare import FP16, FP32, Finding, worst_findings
from encoderq_worker import ModelError, ModelSpec, WorkerConfig
from encoderq_worker.backends.cpu.backend import CpuBackend
from encoderq_worker.backends.select import find_gpu, open_backend
from encoderq_worker.models.spec import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer


def comparisons(
    spec: ModelSpec, config: WorkerConfig, texts: list[str] | None, reference_python: str | None
) -> Iterator[tuple[str, list[Finding]]]:
    """Each comparison's title and its worst findings."""
    if spec.has_decoder:
        raise ModelError(f"{spec.name} has a decoder, and verify is for encoders alone")
    cases, tokenizer = cases_for(spec, texts), Tokenizer(spec)
    # First, so that a wrong path is found before any engine is built.
    expected = reference_python and ask_reference(reference_python, _root(spec), cases)

    backend = open_backend(spec, tokenizer, config, find_gpu(config))
    is_cpu = isinstance(backend, CpuBackend)
    tolerance = FP32 if is_cpu else FP16
    ours = [ask_backend(spec, tokenizer, backend, case) for case in cases]
    title = f"{spec.name} on the {backend.device}, against"

    cpu = backend if is_cpu else CpuBackend(spec, load_network(spec), 1, None)
    alone = [ask_backend(spec, tokenizer, cpu, case, alone=True) for case in cases]
    yield f"{title} each text alone on the CPU", worst_findings(cases, ours, alone, tolerance)
    if expected:
        yield f"{title} the reference library", worst_findings(cases, ours, expected, tolerance)


def _root(spec: ModelSpec) -> Path:
    """Older sentence-transformers folders keep the encoder one level down."""
    folders = (spec.folder, spec.folder.parent)
    return next((each for each in folders if (each / "modules.json").exists()), spec.folder)
