"""transformers' greedy search on T5: its rate in batches on the GPU, or its answers in FP32.

The rate counts tokens up to each text's end token, and leaves tokenising out.
"""

import time

import torch
import transformers
from common import arguments, report

parser = arguments(__doc__)
parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1024, 2048, 4096, 8192])
parser.add_argument("--answers", type=int, metavar="N", help="give those of the first N texts")
parser.add_argument("--max-new-tokens", type=int, default=128)
given = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.float32 if given.answers else torch.float16
tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
model = transformers.T5ForConditionalGeneration.from_pretrained(given.model, dtype=dtype).to(device)


def inputs_of(texts: list[str]) -> transformers.BatchEncoding:
    prompts = [f"summarize: {text}" for text in texts]
    return tokenizer(prompts, truncation=True, padding=True, return_tensors="pt").to(device)


def until_the_end(sequences: torch.Tensor) -> list[list[int]]:
    end, rows = tokenizer.eos_token_id, sequences[:, 1:].tolist()
    return [ids[: ids.index(end) + 1] if end in ids else ids for ids in rows]


def answers(texts: list[str]) -> None:
    options = {"return_dict_in_generate": True, "output_scores": True}
    out = model.generate(**inputs_of(texts), max_new_tokens=given.max_new_tokens, **options)
    best_two = torch.stack([scores.topk(2).values for scores in out.scores], dim=1)
    margins = (best_two[..., 0] - best_two[..., 1]).tolist()
    for ids, own in zip(until_the_end(out.sequences), margins, strict=True):
        report(ids=ids, margins=own[: len(ids)])


def rate(batch_size: int) -> None:
    inputs = inputs_of(given.texts[:batch_size])
    model.generate(**inputs, max_new_tokens=2).tolist()
    start = time.perf_counter()
    ids = until_the_end(model.generate(**inputs, max_new_tokens=given.max_new_tokens))
    tokens_per_s = sum(map(len, ids)) / (time.perf_counter() - start)
    report(peer="transformers", batch_size=batch_size, tokens_per_s=round(tokens_per_s))


if given.answers:
    for first in range(0, given.answers, 16):
        answers(given.texts[first : min(first + 16, given.answers)])
else:
    for size in given.batch_sizes:
        try:
            rate(min(size, len(given.texts)))
        except torch.OutOfMemoryError:
            report(peer="transformers", batch_size=size, error="out of memory")
