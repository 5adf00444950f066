"""The texts whose reference outputs are recorded."""

from encoderq_ops.verify.cases import PARAGRAPH, QUESTION, TEXTS

__all__ = ["PARAGRAPH", "QUESTION", "TEXTS"]
