"""Real models by name, and a tiny BERT for tests that are about the queue and not the model."""

import atexit
import json
import os
import string
import subprocess
import sys
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

#: `make test-floors` and `make test-clients` run tests in a Python that cannot run a worker, and
#: name here one that can.
WORKER_PYTHON = os.environ.get("ENCODERQ_TEST_WORKER_PYTHON", sys.executable)
HAS_WORKER = sys.executable == WORKER_PYTHON

if HAS_WORKER:
    import ml_dtypes
    from huggingface_hub import snapshot_download

    from encoderq_worker import ModelSpec
    from encoderq_worker.backends.base import PackedBatch
    from encoderq_worker.backends.cpu.backend import CpuEncoder
    from encoderq_worker.models.loading import load_network
    from encoderq_worker.models.tokenization.files import TOKENIZER_FILES
    from encoderq_worker.models.tokenization.tokenizer import Tokenizer
    from tests import reference

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# A batch that holds one of these words misbehaves in `faulty_worker`.
FAULTS = ["hold", "fail", "hiccup", "nan", "crash", "lost"]
CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = [
    *["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FAULTS, *CHARACTERS, *string.punctuation],
    *(f"##{character}" for character in CHARACTERS),
]
TINY_WIDTH = 64
TINY_LIMIT = 64


def source(model_id):
    """On a machine with no network, ENCODERQ_TEST_MODELS names a folder of model folders."""
    folder = os.environ.get("ENCODERQ_TEST_MODELS")
    return f"{folder}/{model_id.rpartition('/')[2]}" if folder else model_id


@cache
def without_weights(model_id):
    """Enough of a real model to tokenise with. Its weights are not downloaded."""
    folder = source(model_id)
    if folder == model_id:
        folder = snapshot_download(model_id, allow_patterns=["config.json", *TOKENIZER_FILES])
    return ModelSpec(name="model", folder=folder, tasks=("embed",), revision="none")


def write_tiny_model(folder, layers=1, seed=0, **settings):
    """With no layers it does next to nothing, yet each text still has a vector of its own."""
    width, rng = TINY_WIDTH, np.random.default_rng(seed)
    shapes = {
        "embeddings.word_embeddings": (len(VOCABULARY), width),
        "embeddings.position_embeddings": (TINY_LIMIT, width),
        "embeddings.token_type_embeddings": (2, width),
        "embeddings.LayerNorm": (width,),
    }
    for number in range(layers):
        parts = {
            **{f"attention.self.{part}": (width, width) for part in ("query", "key", "value")},
            "attention.output.dense": (width, width),
            "attention.output.LayerNorm": (width,),
            "intermediate.dense": (2 * width, width),
            "output.dense": (width, 2 * width),
            "output.LayerNorm": (width,),
        }
        shapes |= {f"encoder.layer.{number}.{part}": shape for part, shape in parts.items()}
    tensors = {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = rng.normal("LayerNorm" in name, 0.2, shape).astype(np.float32)
        tensors[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)
    config = {
        "model_type": "bert",
        "vocab_size": len(VOCABULARY),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": TINY_LIMIT,
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def write_saved_model(name, parent):
    """A tiny model that the reference libraries saved, with the same weights each time."""
    for file, content in reference.read("tiny")[name].items():
        path = parent / name / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif isinstance(content, str):
            path.write_text(content)
        else:
            tensors = {key: _seeded(key, shape) for key, shape in content.items()}
            if name.endswith("overflowing"):
                # The MLP's values then pass FP16's 65,504, and Gemma's next norm brings them back.
                tensors |= {key: 1e5 * x for key, x in tensors.items() if "up_proj" in key}
            if any(key.endswith("input_layernorm.weight") for key in tensors):
                # As Llama and its relatives are published.
                tensors = {key: x.astype(ml_dtypes.bfloat16) for key, x in tensors.items()}
            save_file(tensors, path, metadata={"format": "pt"})
    return parent / name


def _seeded(name, shape):
    # Only RandomState promises the same numbers in every version of NumPy.
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    is_gain = len(shape) == 1 and name.endswith("weight")
    return rng.normal(is_gain, 1 if "attention_bias" in name else 0.15, shape).astype(np.float32)


@cache
def _encoder(folder: Path):
    spec = ModelSpec.load(folder)
    return spec, Tokenizer(spec), CpuEncoder(spec, load_network(spec))


@cache
def _worker_python():
    command, root = [WORKER_PYTHON, "-m", __name__], Path(__file__).parents[2]
    child = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=root
    )
    atexit.register(child.communicate)
    return child


def expected_vectors(folder, texts):
    """Computed with no queue or scheduler on the way."""
    if not HAS_WORKER:
        child = _worker_python()
        print(json.dumps([str(folder), list(texts)]), file=child.stdin, flush=True)
        # Its other lines are its log.
        return np.float32(json.loads(next(x for x in child.stdout if x.startswith("["))))
    spec, tokenizer, encoder = _encoder(folder)
    batch = PackedBatch.of(tokenizer.encode(list(texts))[0])
    batch.normalize[:] = spec.normalize
    return encoder.forward(batch).pooled


def assert_vectors_of(folder, texts, vectors, atol=0.02):
    """Loose enough for FP16, and far too tight for another text's vector."""
    np.testing.assert_allclose(vectors, expected_vectors(folder, texts), atol=atol)


if __name__ == "__main__":
    for line in sys.stdin:
        folder, texts = json.loads(line)
        print(json.dumps(expected_vectors(Path(folder), texts).tolist()), flush=True)  # noqa: T201
