import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from encoderq_kernels.decoder_reference import MAX_FED, unpack_masks
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.core.types import Lookahead
from encoderq_worker.engine.generation.lookahead import NgramProposer, layout_of
from tests.support.generating import Rig, ids_of

shapes = st.builds(Lookahead, st.integers(1, 9), st.integers(2, 8), st.integers(1, 9))


def test_the_window_and_the_guesses_see_only_their_own_runs():
    offsets, masks = layout_of(Lookahead(window=2, ngram=3, guesses=2))
    assert offsets.tolist() == [0, 1, 1, 2, 1, 2, 1, 2]
    assert masks[:, 0].tolist() == [
        1,
        0b11,
        0b101,
        0b1011,
        0b10001,
        0b110001,
        0b1000001,
        0b11000001,
    ]


def test_bit_j_of_the_mask_is_row_j_across_words():
    masks = layout_of(Lookahead(window=63, ngram=2, guesses=65)).masks
    assert (masks.dtype, masks.shape) == (np.int32, (MAX_FED, 4))
    assert masks[32].tolist() == [-1, 1, 0, 0]
    assert masks[127].tolist() == [1, 0, 0, -(1 << 31)]


@given(shapes, st.lists(st.integers(0, 4), max_size=30))
def test_it_accepts_what_greedy_search_would_and_at_most_n_a_step(shape, seed):
    def choose(text):
        return (sum(text[-2:]) + (len(text) % 11 == 0)) % 5

    proposer, text = NgramProposer(shape, seed), [1]
    visible = unpack_masks(proposer.layout.masks)
    while len(text) < 40:
        fed = np.array(proposer.feed(text[-3:]))
        assert len(fed) <= shape.most_fed
        runs = [fed[visible[row, : len(fed)]].tolist() for row in range(len(fed))]
        tokens, row = proposer.accept([choose(text[:-1] + run) for run in runs])
        assert 1 <= len(tokens) <= shape.ngram
        assert fed[row : row + len(tokens) - 1].tolist() == tokens[:-1]
        for token in tokens:
            assert token == choose(text)
            text.append(token)


def test_the_window_alone_finds_n_grams():
    proposer, text, longest = NgramProposer(Lookahead(3, 4, 2), seed=[]), [0], 0
    for _ in range(20):
        tokens, _ = proposer.accept([(token + 1) % 5 for token in proposer.feed(text[-3:])])
        text, longest = text + tokens, max(longest, len(tokens))
    assert longest == 4


@pytest.mark.parametrize("lookahead", [True, [1, 1, 0], [1, 2, 1], [7, 7, 7], [8.0, 9, 8]])
@pytest.mark.slow_variants
def test_any_shape_gives_the_same_tokens_up_to_the_last_position(tiny_t5, backend, lookahead):
    rig = Rig(tiny_t5, backend)
    plain, ahead = (
        rig.run(texts=["some text"], max_new_tokens=512, lookahead=x) for x in (False, lookahead)
    )
    assert ids_of(ahead) == ids_of(plain)
    assert ahead.result()["tokens"] == [512]


@pytest.mark.parametrize(
    "lookahead", [1, "yes", [1, 2], [0, 2, 1], [2, 1, 2], [9, 9, 9], [1, 2, None]]
)
def test_a_bad_shape_is_refused(tiny_t5, lookahead):
    with pytest.raises(RequestFailure, match="lookahead"):
        Rig(tiny_t5).submit(texts=["a"], lookahead=lookahead)
