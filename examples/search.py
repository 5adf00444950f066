"""Search in two steps: vectors find a few candidates, and a cross-encoder puts them in order."""

import sys

import numpy as np

from encoderq import Client

EMBEDDER, RERANKER = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
CANDIDATES = 4
DOCUMENTS = [
    "Many people ask how long an egg should be boiled.",
    "Seven minutes in boiling water gives an egg a firm white and a soft yolk.",
    "Eggs keep for about a month in the fridge.",
    "Boil pasta in plenty of salted water.",
    "A hen lays her first egg at around five months.",
    "The ferry crossing takes forty minutes.",
    "Bleed a radiator that stays cold at the top.",
    "Prune apple trees in winter, while they are dormant.",
]

query = " ".join(sys.argv[1:]) or "How many minutes to boil an egg?"
with Client() as client:
    # By the bulk lane, so that indexing a corpus of any size does not hold up queries.
    index = np.array(list(client.embed_iter(DOCUMENTS, model=EMBEDDER, timeout=60)))

    (vector,) = client.embed(query, model=EMBEDDER, timeout=60).vectors
    candidates = [DOCUMENTS[n] for n in np.argsort(-(index @ vector))[:CANDIDATES]]
    ranking = client.rerank(query, candidates, model=RERANKER, timeout=60).ranking

for ranked in ranking:
    print(f"{ranked.score:6.2f}  {candidates[ranked.index]}  (by vector: {ranked.index + 1})")
