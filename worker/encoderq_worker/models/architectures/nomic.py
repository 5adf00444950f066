"""Nomic's BERT: GTE's layers without biases. Its published files name settings as GPT-2 does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from encoderq_worker.core.errors import ModelError
from encoderq_worker.models.architectures.gte import Gte

_SETTINGS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}
_TRAINED_POSITIONS = 2048


class NomicBert(Gte):
    prefix = "nomic_bert."
    classes = ("NomicBert",)
    tokenizer = "BertTokenizer"
    fixed: ClassVar[Mapping[str, object]] = {
        "activation_function": "swiglu",
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        "moe_every_n_layers": 0,
        **dict.fromkeys(["prenorm", "parallel_block", "use_rms_norm", "causal"], False),
        **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
        "rotary_emb_interleaved": False,
    }
    masked_lm_dense = None
    renames: ClassVar[Mapping[str, str]] = {
        r"^bert\.": "",
        r"^encoder\.layers\.": "layers.",
        "emb_ln": "embeddings.LayerNorm",
        r"\.attn\.Wqkv": ".self_attn.qkv_proj",
        r"\.attn\.out_proj": ".self_attn.o_proj",
        "fc11": "up_proj",
        "fc12": "gate_proj",
        "fc2": "down_proj",
        "norm1": "post_attention_layernorm",
        "norm2": "post_mlp_layernorm",
    }
    default_theta = 1000.0
    default_activation = "silu"
    default_segments = 2
    has_biases = False

    def __init__(self, config: Mapping[str, Any], folder: Path) -> None:
        renamed = {new: config[old] for old, new in _SETTINGS.items() if config.get(old)}
        for old, new in _SETTINGS.items():
            if new in renamed and config.get(new, renamed[new]) != renamed[new]:
                raise ModelError(f"config.json has different values for {old} and {new}")
        renamed["max_position_embeddings"] = config.get("max_trained_positions", _TRAINED_POSITIONS)
        if config.get("rotary_scaling_factor"):
            renamed["rope_parameters"] = {"rope_type": "dynamic"}
        super().__init__(renamed | dict(config), folder)
