import json
import os
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from structlog.testing import capture_logs

from encoderq_ops.engine_flags import load_spec
from encoderq_worker import ModelError, ModelSpec
from encoderq_worker.backends.check import cosines
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from tests.support.models import MINILM, expected_vectors, source, write_saved_model


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def load_all(folder):
    spec = ModelSpec.load(folder)
    return load_network(spec), Tokenizer(spec)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def change_config(folder, **settings):
    write(folder / "config.json", json.loads((folder / "config.json").read_text()) | settings)


def add_modules(folder, *kinds, **pooling):
    paths = {"Transformer": ""}
    modules = [
        {"type": f"sentence_transformers.models.{k}", "path": paths.get(k, k)} for k in kinds
    ]
    write(folder / "modules.json", modules)
    write(folder / "Pooling/config.json", pooling)


def test_a_spec_comes_from_the_models_own_files():
    spec = ModelSpec.load(source(MINILM))
    assert (spec.name, spec.dimensions, spec.max_tokens) == ("all-MiniLM-L6-v2", 384, 256)
    assert (spec.pooling, spec.normalize) == ("mean", True)


def test_a_spec_written_by_hand_equals_the_loaded_one_until_a_setting_differs(tiny):
    spec = ModelSpec(name="mine", folder=tiny)
    assert spec.fingerprint == ModelSpec.load(tiny).fingerprint
    assert replace(spec, pooling="cls").fingerprint != spec.fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"max_tokens": n}, "must be 3 to 64") for n in (65, 2, -1)),
        ({"max_tokens": 20.0}, "max_tokens is 20.0, but must be an integer"),
        ({"truncate_dim": 2.5}, "truncate_dim is 2.5, but must be an integer"),
        ({"prompts": {"query": 5}}, "the prompt 'query' is not text"),
    ],
)
def test_a_spec_with_an_impossible_setting_is_refused(tiny, settings, message):
    with pytest.raises(ModelError, match=message):
        ModelSpec(name="mine", folder=tiny, **settings)


@pytest.mark.parametrize("pooling", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}])
def test_old_and_new_pooling_settings_are_read(folder, pooling):
    add_modules(folder, "Transformer", "Pooling", "Normalize", **pooling)
    spec = ModelSpec.load(folder)
    assert (spec.pooling, spec.normalize) == ("cls", True)


def test_sharded_bfloat16_weights_with_old_names_are_read(tiny, folder):
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma"): tensor.astype(ml_dtypes.bfloat16)
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in tensors.items() if shards[k] == shard}, folder / shard)
    write(folder / "model.safetensors.index.json", {"weight_map": shards})
    assert cosines(expected_vectors(folder, ["abc"]), expected_vectors(tiny, ["abc"])) > 0.999


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: change_config(f, model_type="mamba"), "'mamba' is not supported.*bert"),
        (lambda f: change_config(f, hidden_act="relu"), "hidden_act is 'relu'"),
        (lambda f: change_config(f, auto_map={"AutoModel": "x.Y"}), "its own code"),
        (lambda f: change_config(f, num_hidden_layers=2), "lack the tensor"),
        (lambda f: change_config(f, vocab_size=7), "has shape"),
        (lambda f: change_config(f, num_attention_heads=5), "64 cannot be split among 5 attention"),
        (lambda f: change_config(f, num_attention_heads=0), "among 0 attention heads"),
        (lambda f: write(f / "tokenizer_config.json", {"tokenizer_class": 5}), "the tokenizer"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "Pickled"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "download it again"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda f: (f / "config.json").unlink(), "config.json is missing"),
        (lambda f: (f / "vocab.txt").unlink(), "cannot read the tokenizer"),
        (lambda f: add_modules(f, "Transformer", "LSTM"), "lists Transformer, LSTM"),
        (lambda f: add_modules(f, "Transformer", "Pooling", pooling_mode="median"), "median"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_with_the_reason(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        load_all(folder)


@pytest.mark.parametrize(
    ("name", "file", "settings", "message"),
    [
        (
            "every-module",
            "2_Dense/config.json",
            {"activation_function": "torch.nn.Mish"},
            "Mish.*Tanh",
        ),
        ("every-module", "2_Dense/config.json", {"activation_function": "mine.Tanh"}, "mine.Tanh"),
        ("every-module", "2_Dense/config.json", {"in_features": 7}, "takes 7 dimensions"),
        ("every-module", "sentence_bert_config.json", {"query_length": 32}, "sets query_length"),
        ("every-module", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "'x'"),
        *(
            ("every-module", "config_sentence_transformers.json", {name: value}, words)
            for name, value, words in [
                ("model_type", "ColBERT", "lists Transformer, Pooling"),
                ("query_prefix", "[Q] ", "sets query_prefix"),
                ("max_active_dims", 16, "only for embed_sparse"),
            ]
        ),
        ("every-module", "1_Pooling/config.json", {"skip_first": 2}, "Pooling module sets skip"),
        ("splade", "config_sentence_transformers.json", {"max_active_dims": -1}, "positive"),
        ("splade", "1_SpladePooling/config.json", {"pooling_strategy": "mean"}, "max, sum"),
        ("bert-masked", "tokenizer_config.json", {"auto_map": {"a": "b"}}, "its own code"),
        ("bert-masked", "tokenizer_config.json", {"tokenizer_class": "Other"}, "Other.*BertTok"),
        ("bert-masked", "tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("bert-masked", "config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("modernbert-masked", "config.json", {"hidden_activation": "silu"}, "only 'gelu'"),
        *(
            ("modernbert-masked", "config.json", {"rope_parameters": rope}, "yarn")
            for rope in (
                {"full_attention": {"rope_type": "yarn"}},
                {"full_attention": {"type": "yarn"}},
                {"rope_type": "yarn"},
            )
        ),
        ("modernbert-masked", "config.json", {"num_attention_heads": 5}, "5 attention heads"),
        ("bert-classifier", "config.json", {"id2label": {"1": "a", "2": "b"}}, "from 0 to 1"),
    ],
)
def test_a_setting_that_would_change_the_answers_is_refused(
    tmp_path, name, file, settings, message
):
    folder = write_saved_model(name, tmp_path)
    write(folder / file, json.loads((folder / file).read_text()) | settings)
    with pytest.raises(ModelError, match=message):
        load_all(folder)


def test_a_dense_layer_with_pickled_weights_is_refused(tmp_path):
    dense = write_saved_model("every-module", tmp_path) / "2_Dense"
    (dense / "model.safetensors").rename(dense / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"2_Dense.*Pickled"):
        ModelSpec.load(dense.parent)


def test_a_tokenizer_with_an_infinite_limit_is_held_to_the_models_positions(folder):
    write(folder / "tokenizer_config.json", {"model_max_length": float("inf")})
    assert ModelSpec.load(folder).max_tokens == 64


def test_a_plain_checkpoint_gets_mean_pooling_and_says_so(tiny):
    with capture_logs() as logs:
        assert ModelSpec.load(tiny).pooling == "mean"
    assert ["mean pooling" in line["event"] for line in logs] == [True]


@pytest.mark.skipif("ENCODERQ_TEST_MODELS" in os.environ, reason="it needs the hub")
def test_a_revision_can_be_pinned():
    commit = ModelSpec.load(MINILM).revision
    assert load_spec(f"mine={MINILM}@{commit}").revision == commit
    with pytest.raises(ModelError, match="did not give it"):
        load_spec(f"{MINILM}@no-such-branch")


def test_a_folder_has_no_revision_to_pin(tiny):
    with pytest.raises(ModelError, match="no revision v1"):
        ModelSpec.load(tiny, revision="v1")


def test_a_link_to_a_folder_is_served_under_its_own_name(tiny, tmp_path, monkeypatch):
    (tmp_path / "current").symlink_to(tiny)
    assert ModelSpec.load(tmp_path / "current").name == "current"
    monkeypatch.chdir(tiny)
    assert ModelSpec.load(".").name == "tiny"


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("BertModel", "linear.weight"),
        ("BertForQuestionAnswering", "qa_outputs.weight"),
        ("BertForMultipleChoice", "classifier.weight"),
        ("BertForTokenClassification", "crf.transitions"),
    ],
)
def test_a_head_that_is_not_known_is_refused(folder, kind, tensor):
    tensors = {f"bert.{name}": x for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {tensor: np.ones((8, 64), np.float32)}, folder / "model.safetensors")
    change_config(folder, architectures=[kind])
    with pytest.raises(ModelError, match=rf"{kind} has a head.*{tensor.partition('.')[0]}\.\*"):
        ModelSpec.load(folder)


def test_colbert_is_refused_even_with_modules_that_pool_it(tmp_path):
    folder = write_saved_model("dense-after-normalize", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"linear.weight": np.ones((8, 64), "f")}, folder / "model.safetensors")
    change_config(folder, architectures=["HF_ColBERT"])
    with pytest.raises(ModelError, match="HF_ColBERT has a head"):
        ModelSpec.load(folder)


def test_a_normalize_between_layers_needs_no_folder(tmp_path):
    folder = write_saved_model("dense-after-normalize", tmp_path)
    fingerprint = ModelSpec.load(folder).fingerprint
    shutil.rmtree(folder / "2_Normalize")
    assert ModelSpec.load(folder).fingerprint == fingerprint


def test_a_models_fingerprint_is_that_of_version_0_1(tmp_path):
    """Else workers of the two versions would refuse to share its name."""
    spec = ModelSpec.load(write_saved_model("every-module", tmp_path))
    assert spec.fingerprint == "6c66ef63d151a2de719f541bec1d53b3"
