"""Compares two ways of running a model, and words the findings."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from encoderq_ops.verify.answers import Answer, ask_backend, ask_reference
from encoderq_ops.verify.cases import Case, cases_for
from encoderq_worker import ModelError, ModelSpec, WorkerConfig
from encoderq_worker.backends.cpu.backend import CpuBackend
from encoderq_worker.backends.select import find_gpu, open_backend
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer


class Tolerance(NamedTuple):
    cosine: float
    #: For a score, and for the ratio of two vectors' lengths.
    error: float


FP32 = Tolerance(0.99999, 0.001)
FP16 = Tolerance(0.999, 0.02)
BF16 = Tolerance(0.999, 0.05)


class Finding(NamedTuple):
    """One measure of one text. `gap` is 0 where the answers are equal."""

    task: str
    measure: str
    gap: float
    allowed: float
    text: str | list[str]

    @property
    def passes(self) -> bool:
        return self.gap <= self.allowed


def worst_findings(
    cases: list[Case], ours: Iterable[Answer], theirs: Iterable[Answer], tolerance: Tolerance
) -> list[Finding]:
    """The worst text for each task and measure."""
    allowed = {"cosine": 1 - tolerance.cosine, "length": tolerance.error, "score": tolerance.error}
    worst: dict[tuple[str, str], Finding] = {}
    for case, a, b in zip(cases, ours, theirs, strict=True):
        for index, measure, gap in _gaps(case["task"], a, b):
            key, text = (case["task"], measure), [*case["texts"], case.get("query", "")][index]
            finding = Finding(*key, np.inf if np.isnan(gap) else gap, allowed.get(measure, 0), text)
            if key not in worst or finding.gap > worst[key].gap:
                worst[key] = finding
    return list(worst.values())


def _gaps(task: str, a: Answer, b: Answer) -> Iterator[tuple[int, str, float]]:
    for index, (x, y) in enumerate(zip(a["ids"], b["ids"], strict=True)):
        yield index, "token ids", x != y
    # With other ids, `encode` has other rows.
    if task == "encode" and a["ids"] != b["ids"]:
        return
    # A late-interaction model's query has ids of its own.
    is_maxsim = task == "rerank" and len(b["ids"]) > len(b["ranking"])
    measure = _sums if is_maxsim else _MEASURES.get(task, _vectors)
    for index, (x, y) in enumerate(zip(_by_text(task, a), _by_text(task, b), strict=True)):
        for name, gap in measure(x, y):
            yield index, name, float(gap)


def _by_text(task: str, answer: Answer) -> list[Any]:
    match task:
        case "encode":
            ends = np.cumsum([0, *map(len, answer["ids"])])
            return [answer["hidden"][start:end] for start, end in pairwise(ends)]
        case "embed_tokens":
            ends = np.cumsum([0, *answer["lengths"]])
            return [answer["vectors"][start:end] for start, end in pairwise(ends)]
        case "rerank":
            return sorted(answer["ranking"], key=lambda each: each["index"])
        case "classify":
            return list(answer["labels"])
        case "tag":
            return list(answer["entities"])
    return list(answer["vectors"])


def _vectors(a: Any, b: Any) -> Iterator[tuple[str, float]]:
    """Takes a vector, a matrix of them, or a sparse one."""
    if isinstance(a, dict):
        width = 1 + max([0, *a["indices"], *b["indices"]])
        a, b = _dense(a, width), _dense(b, width)
    a, b = (np.atleast_2d(np.asarray(each, np.float64)) for each in (a, b))
    if a.shape != b.shape:
        yield "dimensions", 1
    elif not a.any() and not b.any():
        yield "cosine", 0
    else:
        lengths = np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)
        with np.errstate(all="ignore"):
            yield "cosine", 1 - ((a * b).sum(axis=1) / lengths[0] / lengths[1]).min()
            yield "length", abs(lengths[0] / lengths[1] - 1).max()


def _dense(vector: dict[str, Any], width: int) -> NDArray[np.float64]:
    dense = np.zeros(width)
    dense[vector["indices"]] = vector["values"]
    return dense


def _scores(a: dict[str, Any], b: dict[str, Any]) -> Iterator[tuple[str, float]]:
    yield "score", abs(a["score"] - b["score"])


def _sums(a: dict[str, Any], b: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """MaxSim adds up many cosines and their errors, so its error counts as a share of the score."""
    yield "score", abs(a["score"] - b["score"]) / max(abs(b["score"]), 1)


def _labels(a: list[dict[str, Any]], b: list[dict[str, Any]]) -> Iterator[tuple[str, float]]:
    yield "best label", a[0]["label"] != b[0]["label"]
    for pair in zip(*(sorted(each, key=lambda x: x["label"]) for each in (a, b)), strict=True):
        yield from _scores(*pair)


def _entities(a: list[dict[str, Any]], b: list[dict[str, Any]]) -> Iterator[tuple[str, float]]:
    ours, theirs = ({(x["label"], x["start"], x["end"]): x for x in each} for each in (a, b))
    yield "spans", list(ours) != list(theirs)
    for span in ours.keys() & theirs.keys():
        yield from _scores(ours[span], theirs[span])


_MEASURES: dict[str, Callable[[Any, Any], Iterator[tuple[str, float]]]] = {
    "rerank": _scores,
    "classify": _labels,
    "tag": _entities,
}


_SHOWN_CHARS = 32


def line(finding: Finding) -> str:
    task, measure, gap, allowed, text = finding
    if measure == "cosine":
        found = f"{1 - gap:.7f} (at least {1 - allowed:g})"
    elif allowed:
        found = f"off by {gap:.6f} (at most {allowed:g})"
    else:
        found = "differ" if gap else "equal"
    verdict = "ok" if finding.passes else "MISMATCH"
    where = f"worst: {_shown(text)}" if gap > 0 else ""
    return f"  {verdict:<9}{task:<14}{measure:<12}{found:<34}{where}".rstrip()


def _shown(text: str | list[str]) -> str:
    """A text for the terminal. `repr` keeps control characters from it."""
    if isinstance(text, list):
        return " + ".join(map(_shown, text))
    return repr(text[:_SHOWN_CHARS]) + (
        f"... ({len(text)} characters)" * (len(text) > _SHOWN_CHARS)
    )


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
    is_cpu = isinstance(backend, CpuBackend) and backend.precision == "fp32"
    tolerance = {"fp32": FP32, "bf16": BF16}.get(backend.precision, FP16)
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
