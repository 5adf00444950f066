import pytest

from tests.support import oversized
from tests.support.models import MINILM, source
from tests.support.site import Site, vectors_in

NAMES = [name for name, _, _ in oversized.cases()]


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """A real model with the default limits, in a process that cannot take much memory."""
    with Site(tmp_path_factory.mktemp("capped"), source(MINILM)) as site:
        oversized.cap_memory(site.start_worker("--backend", "cpu"))
        yield site


@pytest.mark.parametrize("protocol", oversized.PROTOCOLS)
@pytest.mark.parametrize("name", NAMES)
def test_a_request_past_a_limit_is_refused_and_the_next_succeeds(capped, name, protocol):
    fields, words = next(case[1:] for case in oversized.cases() if case[0] == name)
    write, refusal = oversized.PROTOCOLS[protocol]
    code, text = refusal(capped, name, write(name, fields))
    assert code == "too_large"
    assert words in text
    assert capped.ask(texts="next")["status"] == "ok"


def test_a_body_is_not_inflated_past_the_limit(capped):
    code, text = oversized.refusal_at_celery_protocol(capped, "gzip", oversized.inflating("gzip"))
    assert (code, "inflates" in text) == ("too_large", True)


@pytest.mark.slow
def test_the_limits_themselves_are_allowed(capped):
    assert vectors_in(capped.ask(texts=[""] * 8192)).shape == (8192, 384)
    reply = capped.ask(texts=["!" * 4_000_000] * 8)
    assert reply["result"]["truncated"] == [True] * 8
