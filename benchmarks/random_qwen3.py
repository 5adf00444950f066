"""Writes a model of a Qwen3 embedder's or reranker's shape, with random weights.

    python benchmarks/random_qwen3.py 0.6B|8B embed|rerank TOKENIZER_FOLDER OUT_FOLDER

It needs PyTorch and a GPU. Speed and memory depend on the shape alone. TOKENIZER_FOLDER is that of
HuggingFaceTB/SmolLM2-135M-Instruct, whose byte-level BPE stands in for Qwen's.
"""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

#: Width, the MLP's width, layers, and heads of queries.
SIZES = {"0.6B": (1024, 3072, 28, 16), "8B": (4096, 12288, 36, 32)}
WORDS, KEY_HEADS, HEAD_SIZE = 151_669, 8, 128
TEMPLATE = """<|im_start|>system
Say whether the document answers the query, with yes or no.<|im_end|>
<|im_start|>user
{% for message in messages if message.role == "system" %}
Instruction: {{ message.content }}
{% endfor %}
Query: {{ (messages | selectattr("role", "eq", "query") | first).content }}
Document: {{ (messages | selectattr("role", "eq", "document") | first).content }}<|im_end|>
<|im_start|>assistant
"""


def shards(size: str, task: str) -> list[dict[str, tuple[int, ...]]]:
    """The tensors' shapes, with a file for each layer."""
    width, inner, layers, heads = SIZES[size]
    layer = {
        "self_attn.q_proj": (heads * HEAD_SIZE, width),
        "self_attn.o_proj": (width, heads * HEAD_SIZE),
        "mlp.down_proj": (width, inner),
        **{f"self_attn.{x}_proj": (KEY_HEADS * HEAD_SIZE, width) for x in "kv"},
        **{f"self_attn.{x}_norm": (HEAD_SIZE,) for x in "qk"},
        **{f"mlp.{x}_proj": (inner, width) for x in ("gate", "up")},
        **{f"{x}_layernorm": (width,) for x in ("input", "post_attention")},
    }
    ends = {"model.embed_tokens": (WORDS, width), "model.norm": (width,)}
    ends |= {"score": (1, width)} if task == "rerank" else {}
    return [ends, *({f"model.layers.{n}.{k}": x for k, x in layer.items()} for n in range(layers))]


def settings(size: str, task: str) -> dict[str, Any]:
    """The content of each JSON file but the weights' index."""
    width, inner, layers, heads = SIZES[size]
    config = {
        "model_type": "qwen3",
        "architectures": [
            "Qwen3" + ("ForCausalLM" if task == "embed" else "ForSequenceClassification")
        ],
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": KEY_HEADS,
        "head_dim": HEAD_SIZE,
        "vocab_size": WORDS,
        "max_position_embeddings": 32_768,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
        "id2label": {"0": "yes"},
    }
    tokenizer = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": 32_768}
    tokenizer |= {"chat_template": TEMPLATE} if task == "rerank" else {}
    return {"config.json": config, "tokenizer_config.json": tokenizer}


def main(size: str, task: str, tokenizer: str, out: str) -> None:
    torch, safetensors = import_module("torch"), import_module("safetensors.torch")
    torch.manual_seed(0)
    (folder := Path(out)).mkdir(parents=True)
    shutil.copy(Path(tokenizer, "tokenizer.json"), folder)
    files = {}
    for number, shapes in enumerate(shards(size, task)):
        tensors = {
            f"{name}.weight": torch.normal(float(len(shape) == 1), 0.02, shape, device="cuda")
            for name, shape in shapes.items()
        }
        file = f"model-{number:02}.safetensors"
        narrow = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
        safetensors.save_file(narrow, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    index = {"model.safetensors.index.json": {"metadata": {}, "weight_map": files}}
    for name, content in (settings(size, task) | index).items():
        (folder / name).write_text(json.dumps(content))


if __name__ == "__main__":
    main(*sys.argv[1:])
