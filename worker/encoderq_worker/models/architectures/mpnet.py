"""MPNet: RoBERTa without segments, and with a learned bias for a key's distance from its query."""

import numpy as np

from encoderq_worker.models.architectures.bert import LayerNames
from encoderq_worker.models.architectures.roberta import Roberta
from encoderq_worker.models.weights import Weight

# Each direction has 16 buckets: one for each of the nearest 8 distances, then two for each
# doubling. transformers fixes these, whatever config.json says.
_BUCKET_STARTS = [*range(8), 8, 12, 16, 23, 32, 46, 64, 91]


class MpNet(Roberta):
    prefix = "mpnet."
    classes = ("MPNet",)
    tokenizer = "MPNetTokenizer"
    names = LayerNames(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    has_segments = False

    @property
    def padding_id(self) -> int:
        return 1

    def relative_bias(self) -> Weight:
        shape = self.config.get("relative_attention_num_buckets", 32), self.sizes[1]
        table = self.weights.get("encoder.relative_attention_bias.weight", *shape)
        distances = np.arange(-_BUCKET_STARTS[-1], _BUCKET_STARTS[-1] + 1)
        buckets = np.searchsorted(_BUCKET_STARTS, abs(distances), side="right") - 1
        return np.ascontiguousarray(table[buckets + len(_BUCKET_STARTS) * (distances > 0)].T)
