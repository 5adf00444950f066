"""sentence-transformers in the caller's own process: FP16 on a GPU, FP32 on the CPU."""

from functools import partial
from itertools import cycle

import numpy as np
import torch
from common import arguments, median_seconds, report
from sentence_transformers import SentenceTransformer

parser = arguments(__doc__)
parser.add_argument("--batch-sizes", type=int, nargs="*", default=[64, 128, 256, 512, 1024])
parser.add_argument("--vectors", help="first save the FP32 vectors to this .npy file")
given = parser.parse_args()

model = SentenceTransformer(given.model)
if given.vectors:
    np.save(given.vectors, model.encode(given.texts, batch_size=64))
if torch.cuda.is_available():
    model.half()

rates = {
    size: len(given.texts) / median_seconds(partial(model.encode, given.texts, batch_size=size), 1)
    for size in given.batch_sizes
}
queries = cycle(given.texts)
report(
    texts_per_s=max(rates.values(), default=0),
    by_batch_size=rates,
    p50_ms=1000 * median_seconds(lambda: model.encode(next(queries)), 100),
)
