"""Every architecture, task and folder layout, against what the reference libraries answered."""

from dataclasses import replace

import pytest

from encoderq_ops.verify.compare import FP32
from encoderq_worker import ModelSpec
from encoderq_worker.backends.cpu.backend import CpuBackend
from encoderq_worker.models.architectures import ARCHITECTURES, EncoderDecoder
from encoderq_worker.models.loading import load_network
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks import TASK_PARAMS
from tests import reference
from tests.support.models import without_weights, write_saved_model
from tests.support.recordings import assert_equals_its_recording, real_model

TINY_MODELS = reference.read("tiny")


def on_the_cpu(spec):
    return CpuBackend(spec, load_network(spec), 64, 2048)


@pytest.mark.parametrize(
    "name",
    # That one has a text of 32,768 tokens.
    [pytest.param(x, marks=[pytest.mark.slow] * (x == "qwen3-long")) for x in TINY_MODELS],
)
def test_a_tiny_model_equals_the_reference(name, tmp_path):
    spec = ModelSpec.load(write_saved_model(name, tmp_path))
    assert_equals_its_recording(name, spec, on_the_cpu(spec), FP32)


def test_the_tiny_models_cover_every_encoder_and_its_tasks():
    """tests/generation has the recordings of the encoder-decoders."""
    encoders = {kind for kind in ARCHITECTURES.values() if not issubclass(kind, EncoderDecoder)}
    kinds = {files.get("config.json", {}).get("model_type") for files in TINY_MODELS.values()}
    tasks = {case["task"] for name in TINY_MODELS for case in reference.answers_of(name)[0]}
    assert {ARCHITECTURES[kind] for kind in kinds - {None}} == encoders
    own = {name for name, kind in TASK_PARAMS.items() if not kind.based_on}
    assert tasks == own - {"generate", "transcribe"}


@pytest.mark.parametrize("model_id", reference.REAL_MODELS)
@pytest.mark.slow_variants
def test_a_real_model_equals_the_reference(model_id, request):
    spec = real_model(model_id, request)
    assert_equals_its_recording(model_id, spec, on_the_cpu(spec), FP32)


@pytest.mark.parametrize("model_id", reference.PLAINLY_TOKENISED)
@pytest.mark.slow
def test_a_large_models_token_ids_equal_the_reference(model_id):
    (case, *_), (answer, *_) = reference.answers_of(model_id)
    limit = max(map(len, answer["ids"]))
    tokens, _ = Tokenizer(replace(without_weights(model_id), max_tokens=limit)).encode(
        case["texts"]
    )
    assert [ids.tolist() for ids in tokens] == answer["ids"]
