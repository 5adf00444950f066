"""Answers cases with sentence-transformers and transformers, on the CPU.

    python reference.py MODEL_FOLDER CASES.json ANSWERS.json DTYPE

It runs in an environment of its own, and imports nothing of ours. Each text goes alone, so that
padding has no part in the answers.
"""

import json
import sys
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class Reference:
    """The reference library. Each task is a method, which takes the task's fields."""

    def __init__(self, root: Path, dtype: str) -> None:
        self._root, self._dtype = root, dtype
        self._library = import_module("sentence_transformers")
        self._transformers = import_module("transformers")

    def embed(self, texts: list[str], **prompt: str) -> Json:
        vectors = self._embedder.encode(texts, batch_size=1, **prompt)
        return {"vectors": vectors.tolist(), "ids": _ids(self._embedder, texts, **prompt)}

    def embed_sparse(self, texts: list[str]) -> Json:
        model = self._open("SparseEncoder")
        rows = model.encode(texts, batch_size=1, convert_to_sparse_tensor=False)
        vectors = [
            {"indices": row.nonzero()[:, 0].tolist(), "values": row[row != 0].tolist()}
            for row in rows
        ]
        return {"vectors": vectors, "ids": _ids(model, texts)}

    def embed_tokens(self, texts: list[str], prompt_name: str = "document") -> Json:
        model = self._multi_vector
        rows = [x for text in texts for x in self._token_vectors([text], prompt_name)]
        options = {"prompt": model.prompts[prompt_name], "task": prompt_name}
        return {
            "vectors": [vector for each in rows for vector in each.tolist()],
            "lengths": list(map(len, rows)),
            "ids": [model.preprocess([x], **options)["input_ids"][0].tolist() for x in texts],
        }

    def encode(self, texts: list[str]) -> Json:
        module, hidden, ids = self._open(self._kind)[0], [], []
        for text in texts:
            inputs = module.tokenizer(text, truncation=True, return_tensors="pt")
            hidden += module.model.base_model(**inputs)[0][0].tolist()
            ids.append(inputs["input_ids"][0].tolist())
        return {"hidden": hidden, "ids": ids}

    def rerank(self, query: str, texts: list[str], **prompt: str) -> Json:
        if self._kind == "MultiVectorEncoder":
            both = self._token_vectors([query], "query"), self._token_vectors(texts, "document")
            scores = self._multi_vector.similarity(*both)[0].tolist()
            ids = self.embed_tokens(texts)["ids"] + self.embed_tokens([query], "query")["ids"]
        else:
            model, pairs = self._cross_encoder, [[query, text] for text in texts]
            scores = model.predict(pairs, batch_size=1, **prompt).tolist()
            ids = _ids(model, pairs, **prompt)
        ranking = [{"index": index, "score": score} for index, score in enumerate(scores)]
        return {"ranking": sorted(ranking, key=lambda x: -x["score"]), "ids": ids}

    def classify(self, texts: list[str | list[str]]) -> Json:
        pipeline = self._pipeline("text-classification")
        options: Json = {"truncation": True, "max_length": self._cross_encoder.max_seq_length}
        items = [
            {"text": [item[0]], "text_pair": [item[1]]}
            if isinstance(item, list)
            else {"text": item}
            for item in texts
        ]
        ids = [pipeline.preprocess(item, **options)["input_ids"][0].tolist() for item in items]
        # The pipeline does not know that a cross-encoder was saved to give its bare logit.
        is_bare = type(self._cross_encoder.activation_fn).__name__ == "Identity"
        if is_bare and pipeline.model.config.num_labels == 1:
            options["function_to_apply"] = "none"
        return {"labels": pipeline(items, top_k=None, **options), "ids": ids}

    def tag(self, texts: list[str]) -> Json:
        pipeline = self._pipeline("token-classification")
        entities = [
            [
                {
                    "label": x["entity_group"],
                    "start": x["start"],
                    "end": x["end"],
                    "score": float(x["score"]),
                }
                for x in pipeline(text, aggregation_strategy="simple")
            ]
            for text in texts
        ]
        return {
            "entities": entities,
            "ids": pipeline.tokenizer(texts, truncation=True)["input_ids"],
        }

    def _token_vectors(self, texts: list[str], role: str) -> Any:
        return getattr(self._multi_vector, f"encode_{role}")(texts, batch_size=1)

    @cached_property
    def _kind(self) -> str:
        """The class of sentence-transformers that the folder is for."""
        paths = [self._root / x for x in ("config.json", "config_sentence_transformers.json")]
        files: list[Json] = [json.loads(x.read_text()) if x.exists() else {} for x in paths]
        config, extras = files
        if "query_prefix" in extras or config.get("architectures") == ["HF_ColBERT"]:
            return "MultiVectorEncoder"
        return str(extras.get("model_type") or "SentenceTransformer")

    @cached_property
    def _multi_vector(self) -> Any:
        return self._open("MultiVectorEncoder")

    @cached_property
    def _embedder(self) -> Any:
        return self._open("SentenceTransformer")

    @cached_property
    def _cross_encoder(self) -> Any:
        return self._open("CrossEncoder")

    def _open(self, kind: str) -> Any:
        options = {"device": "cpu", "model_kwargs": {"dtype": self._dtype}}
        return getattr(self._library, kind)(str(self._root), **options)

    def _pipeline(self, task: str) -> Any:
        return self._transformers.pipeline(task, str(self._root), device="cpu", dtype=self._dtype)


def _ids(model: Any, items: list[Any], prompt: str = "", prompt_name: str = "") -> list[list[int]]:
    prompt = prompt or model.prompts.get(prompt_name or model.default_prompt_name)
    return [model.preprocess([item], prompt=prompt)["input_ids"][0].tolist() for item in items]


def main(root: str, asked: str, answered: str, dtype: str) -> None:
    reference = Reference(Path(root), dtype)
    cases = json.loads(Path(asked).read_text())
    Path(answered).write_text(json.dumps([getattr(reference, c.pop("task"))(**c) for c in cases]))


if __name__ == "__main__":
    main(*sys.argv[1:])
