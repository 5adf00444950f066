"""ONNX Runtime's fused attention over packed texts. No text's rows are read for another's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from encoderq_kernels import reference
from encoderq_worker.backends.cpu.onnx_session import MICROSOFT, GraphBuilder, declared
from encoderq_worker.models.network import Attention

# With a mask, ONNX Runtime holds all of a call's scores, so a call has only this many queries.
_BLOCK_ROWS = 128
_UNSEEN = np.array([-1e30], np.float32)
_FAR = 1 << 40

#: The farthest key that a query sees before itself, and after.
Reach = tuple[int, int]


def by_text(graph: GraphBuilder, qkv: str, op: Attention, bias: str | None) -> str:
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
    nodes.append(_fused(op, parts, attended))
    body = helper.make_graph(nodes, texts, [declared(text)], [declared(attended)])
    return graph.node("ConcatFromSequence", graph.node("SequenceMap", texts, body=body), axis=1)


def reach_of(op: Attention) -> Reach:
    window = _FAR if op.window is None else op.window
    return window, 0 if op.causal else window


def in_blocks(graph: GraphBuilder, qkv: str, op: Attention) -> str:
    """Add masked attention, by blocks of one text's queries, each with the keys that it can see."""
    heads, (before, after) = op.heads, reach_of(op)
    sizes = graph.ints(heads.width, *[heads.keys * heads.size] * 2)
    q, k, v = graph.several(3, "Split", qkv, sizes, axis=2)
    if heads.keys < heads.queries:
        shared = graph.constant(np.arange(heads.queries) * heads.keys // heads.queries)
        by_head = (
            graph.node("Reshape", x, graph.ints(1, -1, heads.keys, heads.size)) for x in (k, v)
        )
        repeated = (graph.node("Gather", x, shared, axis=2) for x in by_head)
        k, v = (graph.node("Reshape", x, graph.ints(1, -1, heads.width)) for x in repeated)
    bounds = graph.input(f"blocks{before, after}", TensorProto.INT64, rank=2)
    blocks = graph.node("SplitToSequence", bounds, axis=0, keepdims=0)
    numbers = graph.input("numbers", TensorProto.INT64, rank=1)

    nodes: list[Any] = []

    def node(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{blocks}.{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    block, attended = f"{blocks}.in", f"{blocks}.out"
    edges = [node("Gather", block, graph.ints(number)) for number in range(4)]
    queries, keys = node("Slice", numbers, *edges[:2]), node("Slice", numbers, *edges[2:])
    distances = node("Sub", keys, node("Reshape", queries, graph.ints(1, 1, -1, 1)))
    is_far = (
        node("Less", distances, graph.ints(-before)),
        node("Greater", distances, graph.ints(after)),
    )
    mask = node("Where", node("Or", *is_far), graph.constant(_UNSEEN), graph.constant(0 * _UNSEEN))
    spans = (q, edges[:2]), (k, edges[2:]), (v, edges[2:])
    parts = [node("Slice", x, *span, graph.ints(1)) for x, span in spans]
    nodes.append(_fused(op, [*parts, "", "", mask], attended))
    given = declared(block, TensorProto.INT64, rank=1)
    body = helper.make_graph(nodes, blocks, [given], [declared(attended)])
    return graph.node("ConcatFromSequence", graph.node("SequenceMap", blocks, body=body), axis=1)


def rows_of_whole_texts(offsets: reference.Ints, prefixes: reference.Ints) -> NDArray[np.int64]:
    """The rows that make up each text in turn: those of its shared prefix, and then its own."""
    starts = np.column_stack([prefixes[:, 0], offsets[:-1]]).ravel()
    lengths = np.column_stack([prefixes[:, 1], np.diff(offsets)]).ravel()
    return reference.places(np.cumsum([0, *lengths])) + starts.astype(np.int64).repeat(lengths)


def block_inputs(
    offsets: reference.Ints, reach: Reach, attended: reference.Ints | None, shared: reference.Ints
) -> dict[str, NDArray[Any]]:
    """What `in_blocks` needs for a batch: where each block's queries and keys start and end.

    They count rows of whole texts. A text's first `shared` tokens are keys, but not queries.
    """
    start, length, first = np.array(reference.plan_tiles(offsets, _BLOCK_ROWS), np.int64).T
    text = offsets.searchsorted(start)
    offsets = offsets + np.cumsum([0, *shared])
    start, length, first = offsets[text], length + shared[text], first + shared[text]
    end, keys = np.minimum(first + _BLOCK_ROWS, length), length
    if attended is not None:
        given = attended[text]
        keys = np.where(given, given, length)
    last_key = np.minimum(end + reach[1], keys)
    edges = first, end, np.clip(first - reach[0], 0, last_key - 1), last_key
    return {
        f"blocks{reach}": (start + edges).T.copy(),
        "numbers": np.arange(offsets[-1], dtype=np.int64),
    }


def _fused(op: Attention, inputs: list[str], output: str) -> Any:
    options = {"num_heads": op.heads.queries, "scale": op.scale or op.heads.size**-0.5}
    return helper.make_node("MultiHeadAttention", inputs, [output], domain=MICROSOFT, **options)  # type: ignore[arg-type]
