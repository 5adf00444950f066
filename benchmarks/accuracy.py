"""Compares a running worker's vectors with the reference's, and scores it on the STS benchmark.

    python benchmarks/accuracy.py TEXTS.jsonl REFERENCE.npy STS.csv

REFERENCE.npy comes from `peers/in_process.py --vectors`. STS.csv has two sentences and a score on
each line, and no header.
"""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq import Client
from encoderq_ops.reading.reader import read_texts
from encoderq_worker.backends.check import cosines


def ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Equal values share the mean of their ranks."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(sizes) - (sizes - 1) / 2)[group])


def sts_spearman(client: Client, path: Path) -> float:
    with path.open(newline="", encoding="utf-8") as file:
        first, second, scores = zip(*csv.reader(file), strict=True)
    similarities = cosines(client.embed(first).vectors, client.embed(second).vectors)
    return float(np.corrcoef(ranks(similarities), ranks(np.array(scores, float)))[0, 1])


def agreement(client: Client, texts: list[str], reference: Path) -> dict[str, float]:
    each = cosines(client.embed(texts).vectors, np.load(reference))
    return {"texts": len(each), "min_cosine": each.min(), "mean_cosine": each.mean()}


if __name__ == "__main__":
    texts_file, reference_file, sts_file = map(Path, sys.argv[1:])
    with Client() as producer:
        figures = agreement(producer, read_texts(texts_file), reference_file)
        figures["sts_spearman"] = sts_spearman(producer, sts_file)
    sys.stdout.write(json.dumps(figures) + "\n")
