import pytest

from tests.support.models import assert_vectors_of
from tests.support.site import frozen, vectors_in


@pytest.mark.parametrize(
    ("word", "error"),
    [
        ("hiccup", None),
        ("fail", {"code": "engine_error"}),
        ("nan", {"code": "engine_error", "index": 1}),
    ],
)
def test_only_the_request_at_fault_fails(served, tiny, word, error):
    with frozen(served.workers[0]):
        before, odd, after = (served.send(texts=texts) for texts in ("a", ["b", word], "c"))
    reply = served.only_reply(odd)
    if error:
        assert reply["error"].items() >= error.items()
        assert "result" not in reply
    else:
        assert_vectors_of(tiny, ["b", word], vectors_in(reply))
    assert_vectors_of(tiny, ["a"], vectors_in(served.only_reply(before)))
    assert_vectors_of(tiny, ["c"], vectors_in(served.only_reply(after)))
