"""A released version's own code beside today's. It needs the repository's history."""

import json
import signal
from datetime import UTC, datetime, timedelta

import pytest

from encoderq.presence import live_workers
from tests.released import RELEASES, Release
from tests.support.celery_side import message, push, state
from tests.support.models import assert_vectors_of
from tests.support.site import PATIENCE_S, encoderq, eventually, vectors_in

pytestmark = pytest.mark.slow

CLIENT = """
import asyncio, json, sys
from encoderq import AsyncClient, Client, RequestError, TimedOut

client = Client(sys.argv[1])
vectors = [*client.embed("a").vectors, *client.embed_iter(["b", "c"], batch_size=1)]
vectors += [*asyncio.run(AsyncClient(sys.argv[1]).embed("d")).vectors]
client.cancel("unwanted")
errors = []
for call in (lambda: client.embed("a", allotted_ms=0.001), lambda: client.embed(["a", 1])):
    try:
        call()
    except (TimedOut, RequestError) as error:
        errors.append([type(error).__name__, getattr(error, "index", None)])
print(json.dumps({"vectors": [each.tolist() for each in vectors], "errors": errors}))
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release"))


def test_its_client_and_commands_talk_to_todays_worker(release, site, tiny):
    worker = site.start_worker()
    told = json.loads(release.python("-c", CLIENT, site.url))
    assert_vectors_of(tiny, "abcd", told["vectors"])
    assert told["errors"] == [["TimedOut", None], ["RequestError", 1]]
    assert site.ask(id="unwanted", texts="a")["status"] == "cancelled"
    assert worker.name in release.python("-m", "encoderq_ops", "status", "--redis", site.url)


def test_its_worker_leaves_a_tenants_queue_to_todays(release, site):
    site.enter_context(release.worker(site))
    name = site.send(tenant="search", texts="a")
    push(site, message("task", {"texts": "a", "tenant": "search"}))
    assert "tenant" in state(site, "task")["result"]["exc_message"][0]
    assert site.depth().waiting == 1
    assert "too old" in encoderq("models", "add", "owner/model", "--redis", site.url).stderr
    site.start_worker()
    assert site.reply(name)["status"] == "ok"


@pytest.mark.parametrize("survivor", ["old", "new"])
def test_a_worker_of_each_shares_a_queue_and_takes_over_from_the_other(
    release, site, tiny, survivor
):
    def answered_by():
        beats = live_workers(site.redis).values()
        return sum(beat["reports"]["tiny"]["outcomes"]["ok"] > 0 for beat in beats)

    workers = {
        "old": site.enter_context(release.worker(site, "--lease-s", 3)),
        "new": site.start_worker("--lease-s", 3),
    }
    while answered_by() < 2:
        assert_vectors_of(tiny, "ab", site.client.embed(["a", "b"], timeout=PATIENCE_S).vectors)
    assert workers["old"].name in encoderq("status", "--redis", site.url).stdout

    eta = {"eta": (datetime.now(UTC) + timedelta(seconds=2)).isoformat()}
    push(site, *(message(f"task{n}", {"texts": str(n)}, headers=eta) for n in range(20)))
    site.cancel(id="unwanted")
    names = [site.send(texts=[str(n)] * 50) for n in range(300)]
    workers["old" if survivor == "new" else "new"].stop(signal.SIGKILL)
    for number, name in enumerate(names):
        assert_vectors_of(tiny, [str(number)], vectors_in(site.reply(name))[:1])
    for number in range(20):
        assert_vectors_of(tiny, [str(number)], state(site, f"task{number}")["result"]["vectors"])
    assert site.ask(id="unwanted", texts="a")["status"] == "cancelled"
    site.wait_until_drained()
    eventually(lambda: not site.redis.keys("encoderq:replies:*"))
