"""ONNX Runtime's fused attention over packed texts. No text's rows are read for another's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from encoderq_kernels import reference
from encoderq_worker.backends.cpu.onnx_session import MICROSOFT, GraphBuilder, declared

_BLOCK_ROWS = 64
_UNSEEN = np.float32(-1e30)


def by_text(graph: GraphBuilder, qkv: str, heads: int, bias: str | None) -> str:
    """Add attention, a text at a time and unpadded. `bias` is `[1, heads, longest, longest]`."""
    lengths = graph.input("lengths", TensorProto.INT64, rank=1)
    texts = graph.node("SplitToSequence", qkv, lengths, axis=1)
    text, attended, length, ends, corner = (f"{texts}.{part}" for part in range(5))
    parts = [f"{texts}.{part}" for part in "qkv"]
    nodes = [helper.make_node("Split", [text], parts, axis=2, num_outputs=3)]
    if bias:
        nodes += [
            helper.make_node("Shape", [text], [length], start=1, end=2),
            helper.make_node("Concat", [length, length], [ends], axis=0),
            helper.make_node("Slice", [bias, graph.ints(0, 0), ends, graph.ints(2, 3)], [corner]),
        ]
        parts = [*parts, "", "", corner]
    nodes.append(
        helper.make_node("MultiHeadAttention", parts, [attended], domain=MICROSOFT, num_heads=heads)
    )
    body = helper.make_graph(nodes, texts, [declared(text)], [declared(attended)])
    return graph.node("ConcatFromSequence", graph.node("SequenceMap", texts, body=body), axis=1)


def in_windows(graph: GraphBuilder, qkv: str, heads: int, window: int) -> str:
    """Blocks of one text's queries, each with the keys near it, so that the work is linear."""
    queries, keys = (graph.input(f"{x}{window}", TensorProto.INT64, 2) for x in ("queries", "keys"))
    rows = graph.node("Squeeze", qkv, graph.ints(0))
    q, k, v = graph.several(3, "Split", rows, axis=1, num_outputs=3)
    blocks = graph.node(
        "MultiHeadAttention",
        graph.node("Gather", q, queries),
        graph.node("Gather", k, keys),
        graph.node("Gather", v, keys),
        "",
        "",
        graph.input(f"mask{window}", rank=4),
        domain=MICROSOFT,
        num_heads=heads,
    )
    rows = graph.node("Flatten", blocks, axis=2)
    return graph.node("Gather", rows, graph.input(f"real{window}", TensorProto.INT64, rank=2))


def window_inputs(offsets: reference.Ints, window: int) -> dict[str, NDArray[Any]]:
    """What `in_windows` needs for a batch. A block is filled up with its text's last row."""
    longest = int(np.diff(offsets).max())
    rows = min(_BLOCK_ROWS, longest)
    start, length, first = np.array(reference.plan_tiles(offsets, rows), np.int64).T[:, :, None]
    queries = first + np.arange(rows)
    keys = np.maximum(first - window, 0) + np.arange(min(rows + 2 * window, longest))
    is_seen = (abs(keys[:, None] - queries[:, :, None]) <= window) & (keys < length)[:, None]
    return {
        f"queries{window}": start + np.minimum(queries, length - 1),
        f"keys{window}": start + np.minimum(keys, length - 1),
        f"mask{window}": np.where(is_seen, np.float32(0), _UNSEEN)[:, None],
        f"real{window}": np.flatnonzero(queries < length)[None],
    }
