import json
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from encoderq_worker import ModelError, ModelSpec
from encoderq_worker.backends.base import PackedBatch
from encoderq_worker.backends.check import cosines
from encoderq_worker.backends.cpu import CpuEncoder
from encoderq_worker.models.spec import load_network
from encoderq_worker.models.tokenizer import Tokenizer
from encoderq_worker.models.tokenizer_files import load_tokenizer
from tests.reference import recorded
from tests.reference.texts import TEXTS
from tests.support.models import MINILM, expected_vectors, source


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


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


@pytest.mark.parametrize(
    "model_id",
    [MINILM, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "intfloat/e5-small-v2"],
)
def test_ids_and_vectors_equal_the_reference(model_id):
    spec, reference = ModelSpec.load(source(model_id)), recorded(model_id)
    tokens, _ = Tokenizer(spec).encode(TEXTS)
    assert list(map(len, tokens)) == reference["lengths"].tolist()
    batch = PackedBatch.of(tokens)
    assert batch.ids.tolist() == reference["ids"].tolist()

    batch.normalize[:] = spec.normalize
    vectors = CpuEncoder(spec, load_network(spec)).forward(batch).pooled
    np.testing.assert_allclose(vectors, reference["vectors"], atol=2e-5)


def test_a_spec_comes_from_the_models_own_files():
    spec = ModelSpec.load(source(MINILM))
    assert (spec.name, spec.dimensions, spec.max_tokens) == ("all-MiniLM-L6-v2", 384, 256)
    assert (spec.pooling, spec.normalize) == ("mean", True)


def test_a_spec_written_by_hand_equals_the_loaded_one_until_a_setting_differs(tiny):
    spec = ModelSpec(name="mine", folder=tiny)
    assert spec.fingerprint == ModelSpec.load(tiny).fingerprint
    assert replace(spec, pooling="cls").fingerprint != spec.fingerprint
    with pytest.raises(ModelError, match="must be 3 to 64"):
        replace(spec, max_tokens=65)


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
        (lambda f: change_config(f, model_type="llama"), "'llama' is not supported.*bert"),
        (lambda f: change_config(f, hidden_act="relu"), "hidden_act is 'relu'"),
        (lambda f: change_config(f, auto_map={"AutoModel": "x.Y"}), "its own code"),
        (lambda f: change_config(f, num_hidden_layers=2), "lack the tensor"),
        (lambda f: change_config(f, vocab_size=7), "has shape"),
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
    def load():
        spec = ModelSpec.load(folder)
        return load_network(spec), Tokenizer(spec)

    damage(folder)
    with pytest.raises(ModelError, match=message):
        load()


@pytest.fixture(scope="module")
def short_limit():
    spec = replace(ModelSpec.load(source(MINILM)), max_tokens=12)
    return Tokenizer(spec), load_tokenizer(spec.folder, lowercase=False)


RUNS = st.tuples(st.sampled_from([*"a q!é東\x00\n", "the ", "[SEP]", "xz"]), st.integers(1, 130))


@given(runs=st.lists(RUNS, max_size=12))
def test_tokenising_a_prefix_gives_what_tokenising_everything_would(short_limit, runs):
    tokenizer, whole = short_limit
    text = "".join(part * times for part, times in runs)
    ids = whole.encode(text).ids
    (tokens,), (truncated,) = tokenizer.encode([text])
    assert truncated == (len(ids) > 12)
    assert tokens.tolist() == (ids[:11] + ids[-1:] if truncated else ids)


def test_the_work_on_a_huge_text_is_bounded(tiny):
    class Counting:
        chars = 0

        def encode_batch(self, texts):
            self.chars += sum(map(len, texts))
            return real.encode_batch(texts)

        def encode(self, text, **options):
            self.chars += len(text)
            return real.encode(text, **options)

    tokenizer = Tokenizer(ModelSpec.load(tiny))
    real, tokenizer._compiled = tokenizer._compiled, Counting()
    assert tokenizer.encode(["!" * 2_000_000])[1] == [True]
    assert tokenizer._compiled.chars < 50_000
