"""Summarises texts with a T5 that a running worker serves: under load, and one at a time.

    python -m benchmarks.generation google-t5/t5-small TEXTS.jsonl [--answers ANSWERS.jsonl]

ANSWERS.jsonl is from `peers/generate.py --answers N`. For each text that differs from it, this
gives how far apart the reference's two best logits were where the two part.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from encoderq import Client
from encoderq_ops.reading.reader import read_texts
from tests.support.generating import Rig, ids_of

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("model")
parser.add_argument("texts", type=Path)
parser.add_argument("--answers", type=Path)
parser.add_argument("--load", type=int, default=sys.maxsize, help="how many texts to send at once")
parser.add_argument("--alone", type=int, default=32, help="how many to send one at a time")
parser.add_argument("--max-new-tokens", type=int, default=128)
given = parser.parse_args()

texts = [f"summarize: {text}" for text in read_texts(given.texts)]
client, most = Client(model=Path(given.model).name), {"max_new_tokens": given.max_new_tokens}


def report(**figures: object) -> None:
    sys.stdout.write(json.dumps(figures) + "\n")
    sys.stdout.flush()


def under_load(some: list[str]) -> list[str]:
    start = time.perf_counter()
    shares = (some[first : first + 16] for first in range(0, len(some), 16))
    handles = [client.submit("generate", texts=share, **most) for share in shares]
    results = [handle.get() for handle in handles]
    seconds, tokens = time.perf_counter() - start, sum(sum(each.tokens) for each in results)
    report(texts=len(some), tokens=tokens, tokens_per_s=round(tokens / seconds))
    return [text for each in results for text in each.texts]


def alone(some: list[str], loaded: list[str]) -> None:
    seconds, results = {False: 0.0, True: 0.0}, {False: [], True: []}
    for text in some:
        for lookahead in seconds:
            start = time.perf_counter()
            results[lookahead].append(client.generate(text, lookahead=lookahead, **most))
            seconds[lookahead] += time.perf_counter() - start
    for lookahead, own in results.items():
        report(
            lookahead=lookahead,
            ms_a_text=round(1000 * seconds[lookahead] / len(some), 2),
            tokens_a_step=round(sum(x.tokens[0] for x in own) / sum(x.steps[0] for x in own), 2),
            unlike_under_load=sum(x.texts != [text] for x, text in zip(own, loaded, strict=False)),
        )


def agreement(ours: list[str]) -> None:
    """Replies have no ids, so a text that differs is written again here, alone."""
    answers = list(map(json.loads, given.answers.read_text().splitlines()))[: len(ours)]
    rig, margins = Rig(given.model, "auto", decoder_slots=1), []
    for prompt, text, answer in zip(texts, ours, answers, strict=False):
        if text != rig.tokenizer.decode(answer["ids"]):
            (ids,) = ids_of(rig.run(texts=[prompt], **most))
            if rig.tokenizer.decode(ids) != text:
                raise SystemExit("a text is not the same alone as under load")
            parting = next(n for n, token in enumerate(answer["ids"]) if ids[n] != token)
            margins.append(round(answer["margins"][parting], 4))
    tokens = sum(len(answer["ids"]) for answer in answers)
    report(compared=len(answers), tokens=tokens, differ=len(margins), margins=sorted(margins))


with client:
    client.generate(texts[:2], **most)
    written = under_load(texts[: given.load])
    if given.alone:
        alone(texts[: given.alone], written)
    if given.answers:
        agreement(written)
