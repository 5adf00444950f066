"""Records what sentence-transformers gives in FP32, for the tests to compare with.

It needs an environment of its own, since transformers and encoderq want different tokenizers:

    python -m venv /tmp/reference && /tmp/reference/bin/pip install sentence-transformers
    /tmp/reference/bin/python tests/reference/record.py
"""

from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer
from texts import QUESTION, TEXTS

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]


for model_id in MODELS:
    model = SentenceTransformer(model_id, device="cpu")
    ids = [model.preprocess([text])["input_ids"][0].numpy() for text in TEXTS]
    np.savez_compressed(
        Path(__file__).with_name(f"{model_id.rpartition('/')[2]}.npz"),
        vectors=model.encode(TEXTS, batch_size=1),
        prompted=model.encode([QUESTION], prompt="query: "),
        hidden=model.encode(QUESTION, output_value="token_embeddings").numpy(),
        ids=np.concatenate(ids).astype(np.int32),
        lengths=np.array([len(each) for each in ids], np.int32),
    )
