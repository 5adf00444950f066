"""Results of the right shape, in which texts that share words are alike."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq import wire
from encoderq.errors import RequestError
from encoderq.tasks import COMMON_FIELDS, TASKS

_VOCABULARY, _MAX_TOKENS = 30_000, 256


class PretendModel:
    """Makes up results. Each task has a method of its name, after an underscore."""

    def __init__(self, dimensions: int, labels: Sequence[str]) -> None:
        self._width = dimensions
        self._labels = labels

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        task = request["task"]
        if task not in TASKS or not (pretend := getattr(self, f"_{task}", None)):
            raise RequestError(f"the fake has no task {task!r}", "unsupported")
        spec = TASKS[task]
        if unknown := request.keys() - COMMON_FIELDS - {spec.items, *spec.options}:
            raise RequestError(f"{task} has no field {unknown.pop()!r}", "invalid_request")
        if spec.items != "texts":
            return dict(pretend(request.get(spec.items), request))
        items = request["input_ids"] if "input_ids" in request else _texts(request)
        return {**pretend(items, request), "truncated": [False] * len(items)}

    def _embed(self, texts: list[str], request: dict[str, Any]) -> dict[str, Any]:
        texts = [request.get("prompt", "") + text for text in texts]
        vectors = self._vectors(texts, min(request.get("dimensions", self._width), self._width))
        match dtype := request.get("dtype", "float32"):
            case "ubinary":
                vectors = np.packbits(vectors > 0, axis=1)
            case "int8":
                vectors = np.rint(vectors * 127).astype(dtype)
            case _:
                vectors = vectors.astype(dtype)
        return {"vectors": wire.tensor(vectors), "tokens": [len(_ids(text)) for text in texts]}

    def _embed_chunks(self, texts: list[str], request: dict[str, Any]) -> dict[str, Any]:
        """Cut at spaces, with a word for a token."""
        most, overlap = request.get("max_tokens", _MAX_TOKENS), request.get("overlap", 0)
        if 2 * overlap > most:
            raise RequestError("overlap may be at most half of max_tokens", "invalid_request")
        spans = []
        for index, text in enumerate(texts):
            words = list(re.finditer(r"\S+", text))
            for first in range(0, max(len(words) - overlap, bool(words)), most - overlap):
                last = words[min(first + most, len(words)) - 1]
                spans.append({"index": index, "start": words[first].start(), "end": last.end()})
        chunks = [texts[span["index"]][span["start"] : span["end"]] for span in spans]
        return {**self._embed(chunks, request), "spans": spans}

    def _tokenize(self, texts: list[str], request: dict[str, Any]) -> dict[str, Any]:
        return {"ids": [_ids(request.get("prompt", "") + text) for text in texts]}

    def _encode(self, items: list[Any], request: dict[str, Any]) -> dict[str, Any]:
        rows = [_ids(item) if isinstance(item, str) else item for item in items]
        hidden = self._states([number for row in rows for number in row])
        return {
            "hidden": wire.tensor(hidden.astype(request.get("dtype", "float32"))),
            "lengths": list(map(len, rows)),
        }

    def _rerank(self, texts: list[str], request: dict[str, Any]) -> dict[str, Any]:
        tokens = [len(_ids(request["query"]) + _ids(text)) for text in texts]
        return {"ranking": self._ranked(request["query"], texts, request), "tokens": tokens}

    def _classify(self, texts: list[str], request: dict[str, Any]) -> dict[str, Any]:
        ranked = [self._ranked(text, self._labels, request) for text in texts]
        return {"labels": [[{**x, "label": self._labels[x["index"]]} for x in r] for r in ranked]}

    def _tag(self, texts: list[str], _request: dict[str, Any]) -> dict[str, Any]:
        def entities(text: str) -> list[dict[str, Any]]:
            names = [word for word in re.finditer(r"\w+", text) if word[0].istitle()]
            return [
                {"label": "MISC", "start": x.start(), "end": x.end(), "score": 1.0} for x in names
            ]

        return {"entities": list(map(entities, texts))}

    def _embed_sparse(self, texts: list[str], request: dict[str, Any]) -> dict[str, Any]:
        top_k = request.get("top_k")
        counts = [dict(sorted(Counter(_ids(text)).most_common(top_k))) for text in texts]
        return {"vectors": [{"indices": [*x], "values": [*map(float, x.values())]} for x in counts]}

    def _embed_tokens(self, texts: list[str], request: dict[str, Any]) -> dict[str, Any]:
        rows = list(map(_ids, texts))
        states = self._states([number for row in rows for number in row])
        vectors = states / np.linalg.norm(states, axis=1, keepdims=True)
        tensor = wire.tensor(vectors.astype(request.get("dtype", "float32")))
        return {"vectors": tensor, "lengths": list(map(len, rows))}

    def _generate(self, texts: list[str], request: dict[str, Any]) -> dict[str, Any]:
        """Repeat each text, with a word for a token."""
        most, words = request.get("max_new_tokens", 256), [text.split() for text in texts]
        counts = [min(len(each) + 1, most) for each in words]
        return {
            "texts": [" ".join(each[:most]) for each in words],
            "finish_reasons": ["end_id" if len(each) < most else "length" for each in words],
            "tokens": counts,
            "steps": counts,
        }

    def _transcribe(self, audio: object, request: dict[str, Any]) -> dict[str, Any]:
        """Read the bytes as UTF-8, so that a test can choose what is said. A line takes 1 s."""
        if not isinstance(audio, bytes):
            raise RequestError("audio must be the bytes of a file", "invalid_request")
        text, language = audio.decode(errors="ignore"), request.get("language", "en")
        lines = text.splitlines()
        result = {"text": text, "language": language, "duration": float(len(lines))}
        segments = [{"start": n + 0.0, "end": n + 1.0, "text": x} for n, x in enumerate(lines)]
        return {**result, "segments": segments} if request.get("timestamps") else result

    def _ranked(
        self, query: str, texts: Sequence[str], request: dict[str, Any]
    ) -> list[dict[str, Any]]:
        vectors = self._vectors([query, *texts], self._width)
        weights = np.exp(logits := 10 * (vectors[1:] @ vectors[0]))
        scores = logits if request.get("scores") == "raw" else weights / weights.sum()
        order = np.argsort(-weights, kind="stable")[: request.get("top_k")]
        return [{"index": int(n), "score": float(scores[n])} for n in order]

    def _vectors(self, texts: Sequence[str], width: int) -> NDArray[Any]:
        sums = [self._states(_ids(text)).sum(axis=0)[:width] for text in texts]
        return np.reshape([each / np.linalg.norm(each) for each in sums], (len(texts), width))

    def _states(self, ids: Sequence[int]) -> NDArray[Any]:
        states = [np.random.default_rng(number).normal(size=self._width) for number in ids]
        return np.reshape(states, (len(ids), self._width))


def _ids(text: str) -> list[int]:
    words = re.findall(r"\w+", text.lower()) or [""]
    return [zlib.crc32(word.encode()) % _VOCABULARY for word in words]


def _texts(request: dict[str, Any]) -> list[str]:
    if (given := request.get("texts")) is None:
        raise RequestError("texts is required", "invalid_request")
    texts = []
    for index, item in enumerate(given if isinstance(given, list) else [given]):
        parts = item if request["task"] == "classify" and isinstance(item, list) else [item]
        try:
            texts.append(
                b" ".join(x if isinstance(x, bytes) else x.encode() for x in parts).decode()
            )
        except (AttributeError, UnicodeError):
            raise RequestError(f"texts[{index}] must be text", "invalid_request", index) from None
    return texts
