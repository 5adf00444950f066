"""What the reference library answered to `encoderq verify`'s cases. `record.py` makes the files."""

import gzip
import json
from pathlib import Path

import numpy as np

from encoderq_ops.verify.cases import cases_for

HERE = Path(__file__).parent

# Every run of the tests compares these in full.
SMALL_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]
# Of these it compares the token ids, and the rest only with `--large-models`.
PLAINLY_TOKENISED = [
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "dslim/bert-base-NER",
    "google-bert/bert-base-uncased",
]
LARGE_MODELS = [*PLAINLY_TOKENISED, "HuggingFaceTB/SmolLM2-135M-Instruct", "colbert-ir/colbertv2.0"]
REAL_MODELS = SMALL_MODELS + LARGE_MODELS
# Not trained as SPLADE, these weigh most words in every text, which would take megabytes to record.
_NEVER_SPARSE = ("roberta-base", "xlm-roberta-base", "ModernBERT-base")


def cases_to_record(model, spec):
    left_out = "embed_sparse" if model.rpartition("/")[2] in _NEVER_SPARSE else None
    return [case for case in cases_for(spec) if case["task"] != left_out]


def read(name):
    return json.loads(gzip.decompress((HERE / f"{name}.json.gz").read_bytes()))


def write(name, content):
    (HERE / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(content).encode(), mtime=0))


def answers_of(model):
    """The cases and their answers, for a real model's id or a tiny model's name."""
    recording = read(f"answers/{model.rpartition('/')[2]}")
    return recording["cases"], recording["answers"]


def bf16_gaps(model):
    """For each task, how far the reference's own worst cosine in BF16 is from 1."""
    return read(f"answers/{model.rpartition('/')[2]}")["bf16_gaps"]


def recorded(model_id):
    """An embedding model's answers as arrays: for `TEXTS`, and for `QUESTION` in other ways."""
    plain, prompted, encoded = answers_of(model_id)[1]
    return {
        "vectors": np.float32(plain["vectors"]),
        "ids": np.concatenate(plain["ids"]),
        "lengths": np.array(list(map(len, plain["ids"]))),
        "prompted": np.float32(prompted["vectors"][:1]),
        "hidden": np.float32(encoded["hidden"]),
    }
