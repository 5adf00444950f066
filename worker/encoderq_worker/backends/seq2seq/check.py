"""Whether a model suits the kernels, and whether they give the CPU path's logits for it."""

import numpy as np

from encoderq_kernels import sources
from encoderq_kernels.decoder_reference import HOP_SAMPLES, ROW, pack_masks
from encoderq_kernels.reference import Floats
from encoderq_worker.backends.check import MIN_COSINE, Disagreement, cosines
from encoderq_worker.backends.seq2seq.base import DecoderBackend, DecoderStep, EncoderInput
from encoderq_worker.core.types import TokenIds
from encoderq_worker.models.network import Attention
from encoderq_worker.models.stacks import Stacks

# A few and many, since the decoder's products are tiled differently for each.
_ROWS = (4, 80)


def obstacle(model: Stacks) -> str | None:
    widths = [
        model.token_embeddings.shape[1],
        *(model.audio_frontend.filters.shape[1:] if model.audio_frontend else ()),
    ]
    sizes = {op.heads.size for op in model.encoder.ops if isinstance(op, Attention)}
    for size in sizes | {model.decoder.inner_width // model.decoder.heads}:
        if size not in sources.CACHED_HEAD_SIZES:
            return (
                f"the model's head size is {size}, and the kernels have {sources.CACHED_HEAD_SIZES}"
            )
    widths += [op.out.width for op in model.encoder.ops]
    widths.append(model.decoder.blocks[0].feed_forward.out.weight.shape[1])
    if any(width % sources.WIDTH_MULTIPLE for width in widths):
        return "the kernels need widths that are multiples of 8"
    return None


def probe(backend: DecoderBackend, model: Stacks, text: TokenIds) -> Floats:
    """The logits for `text` as the decoder's context. The encoder gets it too, or a rising tone."""
    source = EncoderInput(text, slot=0)
    if model.audio_frontend:
        places = np.arange(len(model.encoder.embeddings.token_embeddings))
        times = np.arange(len(places) * HOP_SAMPLES)
        source = EncoderInput(places, np.asarray(8000 * np.sin(times**2 / 1e6), np.int16), slot=0)
    backend.forward_async(DecoderStep([source], np.zeros(0, ROW)))
    backend.forward_sync()
    found, past = [], 0
    for count in _ROWS:
        rows = np.zeros(count, ROW)
        rows["number"], rows["mask"] = np.arange(count), pack_masks(np.tri(count, dtype=np.bool_))
        rows["past"], rows["encoded"] = past, len(source.ids)
        rows["position"] = np.minimum(past + rows["number"], backend.search.positions - 1)
        rows["id"] = np.append(backend.search.start_id, text).take(rows["position"], mode="wrap")
        backend.forward_async(DecoderStep([], rows))
        backend.forward_sync()
        found.append(backend.logits(count))
        past += count
    return np.vstack(found)


def compare(ours: Floats, expected: Floats) -> None:
    # What all of a row's logits share decides nothing, and would hide a difference.
    ours, expected = (each - each.mean(axis=1, keepdims=True) for each in (ours, expected))
    if not (worst := cosines(ours, expected).min()) >= MIN_COSINE["fp16"]:
        raise Disagreement(
            f"the decoder's kernels disagree with the CPU path (cosine {worst:.5f}), so they will "
            "not serve"
        )
