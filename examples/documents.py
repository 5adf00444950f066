"""From long documents to an answer: chunks, a vector store, a search and a rerank.

python documents.py [FOLDER_OF_MARKDOWN [QUERY]]
"""

import sys
from pathlib import Path

from qdrant_client import QdrantClient, models

from encoderq import Client

EMBEDDER, RERANKER = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
CANDIDATES, SHOWN = 20, 3

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs"
query = " ".join(sys.argv[2:]) or "How do I make subtitles for a video?"
documents = {path.name: path.read_text("utf-8") for path in sorted(folder.glob("*.md"))}
# Qdrant's own client keeps this store in the process. For a server, pass its URL instead.
store = QdrantClient(":memory:")

with Client() as client:
    (asked,) = client.embed(query, model=EMBEDDER, timeout=60).vectors
    store.create_collection("chunks", models.VectorParams(size=len(asked), distance="Cosine"))

    # `map` takes the bulk lane, so that indexing does not hold up anybody's queries.
    options = {"model": EMBEDDER, "max_tokens": 128, "overlap": 16, "timeout": 600}
    chunked = client.map("embed_chunks", documents.values(), **options)
    for name, chunks in zip(documents, chunked, strict=True):
        # Offsets are enough to find a chunk's text again.
        places = [{"name": name, "start": span.start, "end": span.end} for span in chunks.spans]
        store.upload_collection("chunks", chunks.vectors, places)

    found = [hit.payload for hit in store.query_points("chunks", asked, limit=CANDIDATES).points]
    passages = [documents[each["name"]][each["start"] : each["end"]] for each in found]
    ranking = client.rerank(query, passages, model=RERANKER, top_k=SHOWN, timeout=60).ranking

for ranked in ranking:
    place, words = found[ranked.index], " ".join(passages[ranked.index].split())
    print(f"{ranked.score:6.2f}  {place['name']}, from character {place['start']}: {words[:200]}")
