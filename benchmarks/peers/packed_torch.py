"""A BERT in plain PyTorch at its fastest: FP16, packed tokens, flash attention and a CUDA graph.

It times what `encoderq profile` times: from token ids on the host to mean-pooled vectors on the
host, with two batches in flight. Each setting is checked against transformers in FP32.
"""

import sys
import time
from itertools import accumulate, product
from typing import Any

import torch
from common import arguments, report
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

SLOTS = 2
MIN_COSINE = 0.9999


class Encoder:
    def __init__(self, model: Any, longest: int, fused_gelu: bool) -> None:
        self.model, self.longest, self.fused_gelu = model, longest, fused_gelu
        tables = model.embeddings
        self.positions = tables.position_embeddings.weight + tables.token_type_embeddings.weight[0]
        self.qkv = []
        for layer in model.encoder.layer:
            parts = [getattr(layer.attention.self, part) for part in ("query", "key", "value")]
            self.qkv.append(
                (torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts]))
            )

    def __call__(self, ids: Tensor, places: Tensor, offsets: Tensor) -> Tensor:
        tables, heads = self.model.embeddings, self.model.config.num_attention_heads
        x = tables.word_embeddings(ids) + functional.embedding(places, self.positions)
        x = tables.LayerNorm(x)
        for layer, qkv in zip(self.model.encoder.layer, self.qkv, strict=True):
            q, k, v = functional.linear(x, *qkv).view(len(x), 3, heads, -1).unbind(1)
            attended = torch.ops.aten._flash_attention_forward(
                q, k, v, offsets, offsets, self.longest, self.longest, 0.0, False, False
            )[0]
            out = layer.attention.output
            x = out.LayerNorm(out.dense(attended.view_as(x)).add_(x))
            up = layer.intermediate.dense
            if self.fused_gelu:
                inner = torch._addmm_activation(up.bias, x, up.weight.T, use_gelu=True)
            else:
                inner = functional.gelu(up(x))
            x = layer.output.LayerNorm(layer.output.dense(inner).add_(x))
        rows = torch.arange(len(x), device=x.device, dtype=offsets.dtype)
        members = (offsets[:-1, None] <= rows) & (rows < offsets[1:, None])
        return (members.half() @ x).float() / offsets.diff().clamp(min=1)[:, None]


class Slot:
    """A graph of one pass, on a stream of its own."""

    def __init__(self, encoder: Encoder, example: Tensor, size: int) -> None:
        self.input, self.graph = example.cuda(), torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()
        parts = self.input.tensor_split([size, 2 * size])
        self.host = encoder(*parts).cpu().pin_memory()
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.output = encoder(*parts)

    def start(self, batch: Tensor) -> None:
        with torch.cuda.stream(self.stream):
            self.input.copy_(batch, non_blocking=True)
            self.graph.replay()
            self.host.copy_(self.output, non_blocking=True)


def pack(texts: list[list[int]], size: int, longest: int) -> list[tuple[Tensor, int]]:
    """Full batches of ids, places and offsets, each with its count of real tokens."""
    groups: list[list[list[int]]] = []
    free = 0
    for ids in texts:
        if len(ids) > free:
            groups.append([])
            free = size
        groups[-1].append(ids)
        free -= len(ids)
    # The last is part empty, and would count against this peer.
    groups = groups[:-1] or groups
    counts = [sum(map(len, group)) for group in groups]
    for group, count in zip(groups, counts, strict=True):
        group.extend([0] * min(longest, size - start) for start in range(count, size, longest))
    most = max(map(len, groups))
    batches = []
    for group in groups:
        ids = [token for text in group for token in text]
        places = [place for text in group for place in range(len(text))]
        offsets = [0, *accumulate(map(len, group)), *[size] * (most - len(group))]
        batches.append(torch.tensor(ids + places + offsets, dtype=torch.int32).pin_memory())
    return list(zip(batches, counts, strict=True))


def tokens_per_s(slots: list[Slot], batches: list[tuple[Tensor, int]], seconds: float) -> float:
    start, started, tokens = time.perf_counter(), 0, 0
    while time.perf_counter() - start < seconds:
        slot, (batch, count) = slots[started % SLOTS], batches[started % len(batches)]
        slot.stream.synchronize()
        slot.start(batch)
        started += 1
        tokens += count
    torch.cuda.synchronize()
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--batch-tokens", type=int, nargs="+", default=[16384, 32768, 65536])
    parser.add_argument("--gelu", nargs="+", choices=["exact", "fused"], default=["exact", "fused"])
    parser.add_argument("--max-tokens", type=int, default=512, help="texts are cut to this")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each setting")
    given = parser.parse_args()

    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    texts = tokenizer(given.texts, truncation=True, max_length=given.max_tokens)["input_ids"]
    longest = max(map(len, texts))
    model = AutoModel.from_pretrained(given.model, dtype=torch.float32).cuda().eval()
    expected = torch.cat([model(torch.tensor([ids]).cuda())[0].mean(1) for ids in texts[:16]]).cpu()
    model.half()

    rates, cosines = {}, []
    packed = {size: pack(texts, size, longest) for size in given.batch_tokens}
    for size, gelu in product(given.batch_tokens, given.gelu):
        encoder, batches = Encoder(model, longest, gelu == "fused"), packed[size]
        slots = [Slot(encoder, batches[0][0], size) for _ in range(SLOTS)]
        # A GPU is faster until it meets its power limit, so the start is not timed.
        tokens_per_s(slots, batches, given.seconds / 3)
        setting = f"{size} tokens, {gelu} GELU"
        rates[setting] = tokens_per_s(slots, batches, given.seconds)

        slots[0].start(batches[0][0])
        torch.cuda.synchronize()
        vectors = slots[0].host[: len(expected)]
        cosines.append(functional.cosine_similarity(vectors, expected).min().item())
        if not cosines[-1] >= MIN_COSINE:
            raise SystemExit(f"the vectors disagree with transformers: cosine {cosines[-1]}")
        sys.stderr.write(f"{setting}: {rates[setting]:,.0f} tokens/s\n")
    best = max(rates.values())
    report(
        tokens_per_s=best,
        texts_per_s=best * len(texts) / sum(map(len, texts)),
        by_setting=rates,
        min_cosine=min(cosines),
    )


if __name__ == "__main__":
    main()
