"""What a precision costs in accuracy: it starts a worker in each, and runs accuracy.py on it.

    python benchmarks/precision.py MODEL --texts TEXTS.jsonl REFERENCE.npy --sts STS.csv

accuracy.py describes the files. Either measure may be left out. It needs redis-server.
"""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from accuracy import agreement, sts_spearman

from encoderq import Client
from encoderq_ops.processes import LocalWorker, PrivateRedis
from encoderq_ops.reading.reader import read_texts

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("model")
parser.add_argument("--texts", nargs=2, type=Path, metavar=("TEXTS", "REFERENCE"))
parser.add_argument("--sts", type=Path)
parser.add_argument("--precisions", nargs="+", default=["fp16", "fp8"])
given = parser.parse_args()
if not (given.texts or given.sts):
    parser.error("give --texts, --sts or both")

for precision in given.precisions:
    flags = ["--model", given.model, "--precision", precision]
    figures = {"model": given.model, "precision": precision}
    with (
        TemporaryDirectory() as folder,
        PrivateRedis(Path(folder)) as server,
        LocalWorker(server.url, Path(folder) / "worker.log", *flags),
        Client(server.url) as client,
    ):
        if given.texts:
            figures |= agreement(client, read_texts(given.texts[0]), given.texts[1])
        if given.sts:
            figures["sts_spearman"] = sts_spearman(client, given.sts)
    sys.stdout.write(json.dumps(figures) + "\n")
    sys.stdout.flush()
