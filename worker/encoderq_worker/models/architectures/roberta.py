"""RoBERTa and XLM-RoBERTa: BERT, with positions that are counted on from the padding token's id."""

from typing import ClassVar

from encoderq_worker.models.architectures.bert import Bert


class Roberta(Bert):
    prefix = "roberta."
    classes: ClassVar[tuple[str, ...]] = ("Roberta", "XLMRoberta")
    tokenizer = "RobertaTokenizer"
    classifier = ("classifier.dense", "classifier.out_proj")
    masked_lm_dense = "lm_head.dense"
    masked_lm_norm = "lm_head.layer_norm"
    masked_lm_decoder = "lm_head.decoder"
    masked_lm_bias = "lm_head.bias"

    @property
    def padding_id(self) -> int:
        return int(self.config.get("pad_token_id", 1))


class XlmRoberta(Roberta):
    tokenizer = "XLMRobertaTokenizer"
