"""Llama and its relatives, Nomic and GTE: their published files, refusals and awkward inputs."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from encoderq_ops.verify.answers import ask_backend
from encoderq_ops.verify.compare import FP32
from encoderq_worker import ModelError, ModelSpec, StartupError
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.cpu.backend import CpuBackend, CpuEncoder
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import write_saved_model
from tests.support.recordings import assert_equals_its_recording


def with_config(name, parent, **settings):
    """A tiny model with other settings. One that is None is left out."""
    folder = write_saved_model(name, parent)
    config = json.loads((folder / "config.json").read_text()) | settings
    kept = {key: value for key, value in config.items() if settings.get(key, 0) is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def on_the_cpu(spec):
    return CpuBackend(spec, load_network(spec), 64, 2048)


def ask(spec, task, **fields):
    return ask_backend(spec, Tokenizer(spec), on_the_cpu(spec), {"task": task, **fields})


STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 40}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
# How the files of published models, from before transformers 5, say the same.
PUBLISHED = {
    "gte": {
        "model_type": "new",
        "architectures": ["NewModel"],
        "auto_map": {"AutoModel": "Alibaba-NLP/new-impl--modeling.NewModel"},
        "rope_theta": 500,
        "rope_scaling": {"type": "ntk", "factor": 8.0},
        "pack_qkv": True,
        "position_embedding_type": "rope",
    },
    "nomic": {
        "auto_map": {
            "AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"
        },
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 2,
        "n_inner": 128,
        "n_positions": 8192,
        **dict.fromkeys(["hidden_size", "num_attention_heads", "num_hidden_layers", "hidden_act"]),
        **dict.fromkeys(["intermediate_size", "max_position_embeddings", "layer_norm_eps"]),
        "activation_function": "swiglu",
        "rotary_emb_base": 1000,
        "layer_norm_epsilon": 1e-12,
    },
    "llama-classifier": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "qwen2-yarn": {
        "rope_theta": 500.0,
        "rope_scaling": {"type": "yarn", **STRETCHED},
        "layer_types": None,
    },
    "gemma-classifier": {
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "layer_types": None,
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_gives_the_same_answers(name, tmp_path):
    spec = ModelSpec.load(with_config(name, tmp_path, rope_parameters=None, **PUBLISHED[name]))
    assert_equals_its_recording(name, spec, on_the_cpu(spec), FP32)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3-embedding", {"use_bidirectional_attention": True}, 'Set "is_causal": false'),
        ("qwen3-embedding", {"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ("qwen3-embedding", {"rope_parameters": {"rope_type": "longrope"}}, "longrope.*yarn"),
        ("qwen3-embedding", {"partial_rotary_factor": 0.5}, "only for whole heads"),
        ("qwen3-embedding", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("mistral", {"auto_map": {"AutoModel": "m.MistralBiModel"}}, "own code.*MistralBiModel"),
        ("gemma-classifier", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("nomic", {"moe_every_n_layers": 2}, "moe_every_n_layers is 2"),
        ("nomic", {"n_embd": 32}, "different values for n_embd and hidden_size"),
        ("gte", {"logn_attention_scale": True}, "logn_attention_scale"),
    ],
)
def test_a_setting_that_would_change_the_answers_is_refused(name, settings, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_network(ModelSpec.load(with_config(name, tmp_path, **settings)))


def test_no_matrix_is_held_while_a_model_is_loaded_and_checked(tmp_path):
    folder = with_config("qwen3-embedding", tmp_path, num_hidden_layers=100, layer_types=None)
    tensors = load_file(file := folder / "model.safetensors")
    layer = {name: x for name, x in tensors.items() if name.startswith("layers.0.")}
    more = {k.replace(".0.", f".{n}."): x for n in range(100) for k, x in layer.items()}
    save_file(tensors | more, file)
    spec = ModelSpec.load(folder)

    tracemalloc.start()
    output = CpuEncoder(spec, load_network(spec), from_files=True).forward(PackedBatch.of([[5, 6]]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert np.isfinite(output.pooled).all()
    assert peak < file.stat().st_size / 10


def test_weights_that_are_rewritten_before_they_are_placed_are_refused(tmp_path):
    file = write_saved_model("mistral", tmp_path) / "model.safetensors"
    spec = ModelSpec.load(file.parent)
    network = load_network(spec)
    file.write_bytes(file.read_bytes()[:-2])
    with pytest.raises(ModelError, match="rewritten while in use"):
        CpuEncoder(spec, network)


def test_a_text_of_no_tokens_embeds_to_zeros_and_cannot_be_classified(tmp_path):
    spec = ModelSpec.load(write_saved_model("qwen2-yarn", tmp_path))
    answer = ask(spec, "embed", texts=["a", "", " \t", "\x00", ""])
    assert answer["vectors"].any(axis=1).tolist() == [True, False, True, True, False]
    assert answer["tokens"] == [1, 0, 2, 1, 0]
    with pytest.raises(StartupError, match="item 1 is empty"):
        ask(spec, "encode", texts=["a", ""])


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return ModelSpec.load(write_saved_model("qwen3-reranker", tmp_path_factory.mktemp("models")))


def test_a_long_document_is_cut_and_never_the_templates_end(reranker):
    answer = ask(reranker, "rerank", query="where", texts=["here", "!" * 2_000_000])
    short, long = answer["ids"]
    (ending,) = Tokenizer(reranker).encode_whole(["<|im_end|>\n<|im_start|>Verdict:\n"])
    assert answer["truncated"] == [False, True]
    assert len(long) == reranker.max_tokens
    assert short[-len(ending) :] == long[-len(ending) :] == ending.tolist()


def test_a_users_text_is_data_to_the_template(reranker):
    text = "{{ 7 * 7 }} {% raise %} {# x"
    rendered = reranker.chat_template.render([text, text], prompt=text)
    assert rendered.count(text) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{{ messages[0].content }}", "drops the query or document message"),
    ],
)
def test_a_template_that_leaves_the_sandbox_or_drops_a_text_is_refused(reranker, source, message):
    with pytest.raises(ModelError, match=message):
        replace(reranker, chat_template=replace(reranker.chat_template, source=source))


def test_a_template_that_windows_saved_is_the_same_template(reranker, tmp_path):
    path = write_saved_model("qwen3-reranker", tmp_path / "edited") / "chat_template.jinja"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert ModelSpec.load(path.parent).chat_template == reranker.chat_template
