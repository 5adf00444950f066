"""sentence-transformers in the caller's own process: FP16 on a GPU, FP32 on the CPU."""

import time
from itertools import cycle

import numpy as np
import torch
from common import arguments, median_seconds, report
from sentence_transformers import SentenceTransformer

parser = arguments(__doc__)
parser.add_argument("--batch-sizes", type=int, nargs="*", default=[256, 512, 1024])
parser.add_argument("--most-texts", type=int, help="use only so many, from the start")
parser.add_argument("--vectors", help="first save the FP32 vectors to this .npy file")
given = parser.parse_args()
texts = given.texts[: given.most_texts]

model = SentenceTransformer(given.model)
if given.vectors:
    np.save(given.vectors, model.encode(texts, batch_size=64))
if torch.cuda.is_available():
    model.half()


def rate(batch_size: int) -> float:
    start = time.perf_counter()
    model.encode(texts, batch_size=batch_size)
    return len(texts) / (time.perf_counter() - start)


first, rates = {}, {}
for size in given.batch_sizes:
    model.encode(texts[:size], batch_size=size)
    # On a GPU, the first pass over short texts can be several times slower than the next.
    first[size] = rate(size)
    rates[size] = max(first[size], rate(size))
queries = cycle(texts)
report(
    texts_per_s=max(rates.values(), default=0),
    by_batch_size=rates,
    first_pass_by_batch_size=first,
    p50_ms=1000 * median_seconds(lambda: model.encode(next(queries)), 100),
)
