"""A stock Celery app that finds the two most alike of some texts. It does not import encoderq.

encoderq embeds the batches, and this app's own worker gets all their vectors in a chord's body.
"""

import os
from itertools import combinations
from typing import Any

from celery import Celery, chord

URL = os.environ.get("ENCODERQ_REDIS", "redis://localhost:6379/0")
BATCHES = [
    ["The parcel never arrived.", "How do I change my password?"],
    ["Please send me an invoice.", "My package has not been delivered."],
    ["The app crashes when it starts."],
]

app = Celery("chord", broker=URL, backend=URL)


@app.task(name="closest_pair")
def closest_pair(results: list[dict[str, Any]], texts: list[str]) -> list[str]:
    vectors = [vector for result in results for vector in result["vectors"]]

    def cosine(pair: tuple[int, int]) -> float:
        return sum(x * y for x, y in zip(vectors[pair[0]], vectors[pair[1]], strict=True))

    return [texts[n] for n in max(combinations(range(len(texts)), 2), key=cosine)]


if __name__ == "__main__":
    embeds = [
        app.signature("encoderq.embed", kwargs={"texts": batch}, queue="encoderq.all-MiniLM-L6-v2")
        for batch in BATCHES
    ]
    body = closest_pair.s([text for batch in BATCHES for text in batch])
    print(*chord(embeds, body).delay().get(timeout=60), sep="\n")
