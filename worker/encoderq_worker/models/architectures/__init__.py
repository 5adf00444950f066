"""The architectures, by the `model_type` in a model's config.json."""

from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.architectures.base import Architecture, EncoderDecoder
from encoderq_worker.models.architectures.bert import Bert
from encoderq_worker.models.architectures.distilbert import DistilBert
from encoderq_worker.models.architectures.gemma import Gemma3
from encoderq_worker.models.architectures.gte import Gte
from encoderq_worker.models.architectures.llama import Llama, Mistral, Qwen2, Qwen3
from encoderq_worker.models.architectures.modernbert import ModernBert
from encoderq_worker.models.architectures.mpnet import MpNet
from encoderq_worker.models.architectures.nomic import NomicBert
from encoderq_worker.models.architectures.roberta import Roberta, XlmRoberta
from encoderq_worker.models.architectures.t5 import T5
from encoderq_worker.models.architectures.whisper import Whisper

__all__ = ["ARCHITECTURES", "Architecture", "EncoderDecoder", "find"]

ARCHITECTURES: dict[str, type[Architecture]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
    "mpnet": MpNet,
    "modernbert": ModernBert,
    "nomic_bert": NomicBert,
    "gte": Gte,
    "new": Gte,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma3_text": Gemma3,
    "t5": T5,
    "whisper": Whisper,
}


def find(model_type: object) -> type[Architecture]:
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise ModelError(
            f"the architecture {model_type!r} is not supported; these are: "
            + ", ".join(ARCHITECTURES)
        )
    return ARCHITECTURES[model_type]
