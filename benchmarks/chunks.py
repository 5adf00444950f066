"""How often a search of long documents finds the right one: by chunks, and by their mean.

    python -m benchmarks.chunks ABSTRACTS.jsonl [DOCUMENTS...]

Each document is 12 abstracts, joined. Each abstract's `title` is a query, whose right answer is the
document that holds it. It needs a running worker for one embedding model.
"""

import json
import sys
from pathlib import Path

import numpy as np

from encoderq import Client
from encoderq_ops.reading.reader import read_texts

JOINED = 12


def measure(client: Client, abstracts: list[str], titles: list[str]) -> dict[str, object]:
    documents = ["\n\n".join(abstracts[n : n + JOINED]) for n in range(0, len(abstracts), JOINED)]
    queries, right = np.array([*client.map("embed", titles)]), np.arange(len(titles)) // JOINED

    def share_right(vectors: np.ndarray, owners: np.ndarray) -> float:
        return round(float(np.mean(owners[(queries @ vectors.T).argmax(axis=1)] == right)), 3)

    figures: dict[str, object] = {"documents": len(documents), "queries": len(titles)}
    for name, overflow in (("cut", "truncate"), ("mean", "chunk")):
        vectors = np.array([*client.map("embed", documents, overflow=overflow)])
        figures[name] = share_right(vectors, np.arange(len(documents)))
    chunks = [each.vectors for each in client.map("embed_chunks", documents)]
    owners = np.arange(len(documents)).repeat([*map(len, chunks)])
    return figures | {"chunks": share_right(np.vstack(chunks), owners)}


if __name__ == "__main__":
    columns = [read_texts(Path(sys.argv[1]), name) for name in ("text", "title")]
    with Client() as client:
        for count in map(int, sys.argv[2:] or (10, 100)):
            figures = measure(client, *(each[: count * JOINED] for each in columns))
            sys.stdout.write(json.dumps(figures) + "\n")
