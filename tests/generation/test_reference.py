"""Real models, against what transformers gave in FP32."""

import numpy as np
import pytest

from encoderq import wire
from encoderq_kernels import decoder_reference
from encoderq_worker.backends.seq2seq import check
from encoderq_worker.backends.seq2seq.cpu import CpuDecoder
from encoderq_worker.core.errors import StartupError
from encoderq_worker.models.loading import load_stacks
from encoderq_worker.models.stacks import map_weights
from tests.reference.generation import (
    CLIPS,
    EVERY,
    FLAN,
    PROMPTS,
    T5,
    TIMED,
    WHISPER,
    clips,
    recorded,
)
from tests.support.generating import Rig, ids_of
from tests.support.models import source
from tests.support.speech import file_of

# In FP16, a choice may differ where the reference's two best logits were closer than this.
NEAR_TIE = {"cpu": 0, "tensorrt": 0.05}
STATES_WITHIN = {"cpu": 2e-3, "tensorrt": 0.01}


def assert_same(request, expected, backend):
    (ids,) = ids_of(request)
    if ids == expected["ids"]:
        result = request.result()
        assert result.get("texts", [result.get("text")])[0].strip() == expected["text"].strip()
    else:
        first = next(n for n, x in enumerate(expected["ids"]) if ids[n] != x)
        assert expected["margins"][first - len(expected["ids"])] < NEAR_TIE[backend]


@pytest.mark.parametrize("model", [T5, FLAN])
@pytest.mark.slow_variants
def test_texts_are_tokenised_and_encoded_as_the_reference_does(model, backend):
    rig, expected = Rig(source(model), backend), recorded(model)
    texts = [text for text, _ in PROMPTS]
    assert [x.tolist() for x in rig.tokenizer.encode(texts)[0]] == [
        x["input_ids"] for x in expected
    ]
    result = rig.run("encode", texts=texts).result()
    assert result["truncated"] == [False] * (len(texts) - 1) + [True]
    states = np.split(result["hidden"], np.cumsum(result["lengths"])[:-1])
    for ours, theirs in zip(states, expected, strict=True):
        np.testing.assert_allclose(
            ours[::EVERY, ::EVERY], theirs["hidden"], atol=STATES_WITHIN[backend]
        )


@pytest.mark.parametrize("model", [T5, FLAN])
@pytest.mark.parametrize("lookahead", [False, True])
@pytest.mark.slow_variants
def test_a_text_alone_gets_the_references_tokens(model, lookahead, backend):
    rig, tokens, steps = Rig(source(model), backend), 0, 0
    for (text, most), expected in zip(PROMPTS[1:4], recorded(model)[1:4], strict=True):
        request = rig.run(texts=[text], max_new_tokens=most, lookahead=lookahead)
        assert_same(request, expected, backend)
        tokens, steps = tokens + request.result()["tokens"][0], steps + request.result()["steps"][0]
    assert steps < tokens if lookahead else steps == tokens


@pytest.mark.parametrize("model", [T5, FLAN])
@pytest.mark.slow
def test_a_mixed_batch_gets_the_references_tokens(model, backend):
    rig, requests = Rig(source(model), backend), []
    ways = [[4, 4, 3], False, None, True, [2, 2, 1], [9, 5, 2], False, True]
    for (text, most), lookahead in zip(PROMPTS, ways, strict=True):
        requests.append(rig.submit(texts=[text], max_new_tokens=most, lookahead=lookahead))
        rig.step(2)
    rig.finish(rig.submit("encode", texts=["a guest in the same steps"]), *requests)
    for request, expected in zip(requests, recorded(model), strict=True):
        assert_same(request, expected, backend)
    assert max(len(set(step.rows["slot"])) for step in rig.steps) >= 5
    assert requests[2].result()["finish_reasons"] == ["end_id"]
    assert requests[-1].result()["finish_reasons"] == ["length"]


@pytest.mark.slow
def test_a_paused_text_gets_the_references_tokens(backend):
    rig, expected = Rig(source(T5), backend, decoder_slots=1), recorded(T5)
    bulk = rig.submit(lane="bulk", texts=[PROMPTS[0][0]], max_new_tokens=PROMPTS[0][1])
    rig.step(5)
    live = rig.run(texts=[PROMPTS[2][0]])
    assert rig.delivered == [live]
    rig.finish(bulk)
    assert_same(bulk, expected[0], backend)
    assert_same(live, expected[2], backend)


def test_features_and_their_states_are_the_references(backend):
    rig, expected = Rig(source(WHISPER), backend), recorded(WHISPER)[0]
    features = np.empty((3000, 80), np.float32)
    filters = rig.spec.architecture.stacks().audio_frontend.filters
    decoder_reference.log_mel(clips()[CLIPS[0][0]], filters, features)
    np.testing.assert_allclose(features.T[::7, :600:EVERY], expected["features"], atol=5e-3)
    result = rig.run("encode", input_features=wire.tensor(features.T[None])).result()
    assert result["lengths"] == [1500]
    states = result["hidden"][::EVERY, ::EVERY]
    np.testing.assert_allclose(states, expected["hidden"], atol=10 * STATES_WITHIN[backend])


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.slow_variants
def test_speech_gets_the_references_tokens(together, backend):
    rig, requests, samples = Rig(source(WHISPER), backend), [], clips()
    ways = [True, False, [5, 3, 5], None] if together else [False, True]
    for (clip, language), lookahead in zip(CLIPS, ways, strict=False):
        file = file_of(np.float32(samples[clip] / 32768))
        requests.append(
            rig.submit("transcribe", audio=file, language=language, lookahead=lookahead)
        )
        rig.finish(*[] if together else requests)
    rig.finish(*requests)
    for request, expected, (_, language) in zip(requests, recorded(WHISPER), CLIPS, strict=False):
        assert_same(request, expected, backend)
        assert request.result()["language"] == (language or "en")


@pytest.mark.parametrize("case", range(len(TIMED)))
@pytest.mark.slow_variants
def test_segments_are_the_references(case, backend):
    (clip, language, translate), expected = TIMED[case], recorded("timed")[case]
    fields = {"language": language, "translate": translate, "timestamps": True, "lookahead": True}
    file = file_of(np.float32(clips()[clip] / 32768))
    segments = (
        Rig(source(WHISPER), backend).run("transcribe", audio=file, **fields).result()["segments"]
    )
    assert [each["text"] for each in segments] == [text for *_, text in expected]
    times = [[each["start"], each["end"]] for each in segments]
    np.testing.assert_allclose(times, [each[:2] for each in expected], atol=0.1)


def test_lookahead_does_not_change_a_texts_probability(backend):
    rig = Rig(source(T5), backend)
    plain, guessed = (
        rig.run(texts=[PROMPTS[1][0]], max_new_tokens=24, lookahead=x).output.parts[0]
        for x in (False, True)
    )
    assert guessed.steps < plain.steps
    assert guessed.log_probability == pytest.approx(plain.log_probability, abs=0.01)
    assert plain.log_probability < -0.1


def test_the_check_at_the_start_tells_a_wrong_weight():
    rig = Rig(source(T5))
    (stacks, search), (text,) = load_stacks(rig.spec), rig.tokenizer.encode([PROMPTS[2][0]])[0]
    assert check.obstacle(stacks) is None
    expected = check.probe(rig.real, stacks, text)
    check.compare(expected * 1.001, expected)
    stacks = map_weights(stacks, np.array)
    stacks.decoder.blocks[1].memory.weight[:] *= -1
    wrong = CpuDecoder(stacks, search, rig.spec.max_tokens, rig.config)
    with pytest.raises(StartupError, match="disagree with the CPU path"):
        check.compare(check.probe(wrong, stacks, text), expected)
