"""Tenants have queues, limits and shares of their own, through every way in."""

import json
import signal

import msgpack
import pytest

from encoderq import Client, QueueFull, keys, queues, tenants
from encoderq.testing import FakeClient
from encoderq_ops.processes import free_port
from tests.support.celery_side import message, push, state
from tests.support.models import assert_vectors_of
from tests.support.site import Site, eventually, http_get, log_of, vectors_in

LONG, SHORT = "a " * 30, "b b"
SMALL_BATCHES = ("--max-num-tokens", 64)


def tokens_of(texts, kind):
    return sum(len(text.split()) + 2 for text in texts if text == kind.strip())


@pytest.mark.parametrize("backlog_of", [None, "crawl"])
@pytest.mark.parametrize("lane", keys.LANES)
def test_a_request_overtakes_another_tenants_backlog(served, lane, backlog_of):
    served.send(lane, tenant=backlog_of, texts=["hold"], job="backlog")
    served.wait_until_launched("hold")
    served.send_many(500, lane, backlog_of, texts=[LONG], job="backlog", reply_to="unread")
    name = served.send(lane, tenant="search", texts=["quick"])
    eventually(lambda: served.redis.srem("test:tokenised", "quick"))
    # This one skips the engine, which has the one before it by then.
    assert served.ask(lane=lane, tenant="search", texts=1)["status"] == "error"
    served.release()
    assert_vectors_of(served.model_folder, ["quick"], vectors_in(served.reply(name)))
    # "hold", and the two texts of the batch that was launched behind it.
    assert served.launched().index("quick") <= 3
    served.wait_until_drained()


def test_a_newcomer_is_claimed_although_many_tenants_large_requests_fill_the_worker(served):
    served.send("bulk", texts=["hold"])
    served.wait_until_launched("hold")
    for number in range(8):
        served.send_many(9, "bulk", f"t{number}", texts=[LONG] * 20, reply_to="unread")
        eventually(lambda number=number: served.depth("bulk").held > number + 1)
    assert served.ask(lane="bulk", tenant="search", texts=1)["status"] == "error"
    served.release()
    served.wait_until_drained()


def test_celerys_lists_are_read_beside_the_default_tenants_backlog(served):
    served.send(texts=["hold"])
    served.wait_until_launched("hold")
    served.send_many(200, texts=[LONG] * 4, reply_to="unread")
    eventually(lambda: served.depth().held > 10)
    push(served, *(message(f"beside{n}", {"texts": 1, "tenant": "search"}) for n in range(50)))
    assert state(served, "beside49")["status"] == "FAILURE"
    served.release()
    served.wait_until_drained()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_tenants_share_tokens_by_weight_whatever_their_texts_length(site, workers):
    site.command("tenants", "set", "short", "--weight", 3)
    for _ in range(workers):
        site.start_worker(*SMALL_BATCHES, faulty=True)
    writes = site.redis.pipeline()
    site.send_many(1500, "bulk", "long", writes, texts=[LONG], reply_to="unread")
    site.send_many(6000, "bulk", "short", writes, texts=[SHORT] * 4, reply_to="unread")
    writes.execute()
    site.wait_until_drained()
    # While both had work.
    launched = site.launched()[500:20_000]
    assert tokens_of(launched, SHORT) / tokens_of(launched, LONG) == pytest.approx(3, rel=0.1)


@pytest.mark.slow
def test_weights_hold_among_more_tenants_than_a_worker_has_room_for(site):
    names = [f"t{number}" for number in range(40)]
    for name in names:
        tenants.configure(site.redis, name, 3 if name == "t0" else 1, None)
        site.send_many(60, "bulk", name, texts=[SHORT if name == "t0" else "c c"] * 200)
    site.start_worker(*SMALL_BATCHES, faulty=True)
    eventually(lambda: site.redis.llen("test:launched") > 120_000)
    launched = site.launched()[20_000:120_000]
    assert launched.count(SHORT) / len(launched) == pytest.approx(3 / 42, rel=0.15)


@pytest.mark.parametrize("withdrawn", [0, 1])
@pytest.mark.parametrize("copies", [1, 30], ids=["small", "staged"])
def test_one_list_gets_each_tenants_own_replies_once(site, copies, withdrawn):
    site.start_worker("--frontends", 0, faulty=True)
    site.send(texts=["hold"])
    site.wait_until_launched("hold")
    texts = {}
    for number, text in enumerate("abcdefghi"):
        tenant, inbox = f"t{number % 3}", f"inbox-{number % 2}"
        texts[site.send(tenant=tenant, texts=[text] * copies, reply_to=inbox)] = text
    eventually(lambda: site.depth("live").held == 10)
    stream = keys.requests("tiny", "live", "t1")
    for entry, fields in site.redis.xrange(stream)[:withdrawn]:
        site.redis.pipeline().xack(stream, keys.GROUP, entry).xdel(stream, entry).execute()
        del texts[msgpack.unpackb(fields[b"request"])["id"]]
    site.release()
    site.wait_until_drained()
    lists = [site.redis.lpop(f"{keys.REPLIES}inbox-{number}", 99) for number in range(2)]
    replies = [msgpack.unpackb(body) for bodies in lists for body in bodies]
    assert sorted(reply["id"] for reply in replies) == sorted(texts)
    for reply in replies:
        assert_vectors_of(site.model_folder, [texts[reply["id"]]] * copies, vectors_in(reply))
    # It takes three of these replies to fill a staged list, and no stream has three for one inbox.
    commands = site.redis.info("commandstats").keys()
    assert bool(commands & {"cmdstat_renamenx", "cmdstat_lindex"}) == (copies > 1)


def test_every_client_sets_the_tenant(site):
    with Client(site.url, model=site.model, tenant="search") as client:
        client.submit("embed", texts="a")
        client.submit("embed", texts="a", tenant="ads", lane="bulk")
        client.submit("embed", texts="a", tenant="default")
    streams = [f"{site.stream()}:search", f"{site.stream('bulk')}:ads", site.stream()]
    assert [site.redis.xlen(stream) for stream in streams] == [1, 1, 1]
    assert site.redis.smembers("encoderq:tenants:tiny") == {b"search", b"ads"}
    with pytest.raises(ValueError, match="cannot be a tenant's name"):
        Client(site.url, tenant="a:b")
    fake = FakeClient(tenant="search")
    fake.embed("a", lane="bulk")
    assert (fake.requests[0]["tenant"], fake.requests[0]["lane"]) == ("search", "bulk")


@pytest.mark.parametrize("words", [["embed"], ["run", "embed"]], ids=["embed", "run"])
def test_bulk_commands_set_the_tenant(served, tmp_path, words):
    (file := tmp_path / "in.txt").write_text("a\nb\n")
    out, tenant = tmp_path / "out.npy", f"bulk-{len(words)}"
    served.command(*words, file, "--out", out, "--tenant", tenant)
    stream = served.redis.xinfo_stream(f"{served.stream('bulk')}:{tenant}")
    assert stream["entries-added"] >= 1


def test_each_tenant_has_its_own_limit(site):
    assert "at most 2 queued" in site.command("tenants", "set", "ads", "--max-queued", 2)
    with Client(site.url, model=site.model, max_queued=3, queue_timeout_s=0) as client:
        for tenant, most, limit in [("ads", 2, "--max-queued"), ("search", 3, r"\(max_queued")]:
            for _ in range(most):
                client.submit("embed", texts="a", tenant=tenant)
            with pytest.raises(QueueFull, match=f"holds {most} requests.*{limit}"):
                client.submit("embed", texts="a", tenant=tenant)
        assert "no limit" in site.command("tenants", "set", "ads", "--max-queued", 0)
        client.submit("embed", texts="a", tenant="ads")


def test_celery_tasks_go_to_their_tenants_queues(served):
    tenants.configure(served.redis, "limited", None, 1)
    served.send(tenant="limited", texts=["hold"])
    served.wait_until_launched("hold")
    push(served, *(message(kwargs={"texts": [LONG], "tenant": "crawl"}) for _ in range(300)))
    fields = {"texts": ["swift"], "tenant": "search"}
    push(served, message("swift", fields), message("full", fields | {"tenant": "limited"}))
    push(served, message("wrong", fields | {"tenant": "a:b"}))
    assert state(served, "full")["result"]["exc_message"][1] == "queue_full"
    assert "tenant must be" in state(served, "wrong")["result"]["exc_message"][0]
    assert served.ask(tenant="search", texts=1)["status"] == "error"
    served.release()
    assert_vectors_of(served.model_folder, ["swift"], state(served, "swift")["result"]["vectors"])
    assert served.launched().index("swift") < 10
    served.wait_until_drained()


def test_cancels_and_deadlines_reach_every_tenants_queue(site):
    by_id, by_job, late, kept = (
        site.send(tenant=tenant, texts=["a"], **fields)
        for tenant, fields in zip("abcd", [{}, {"job": "j"}, {"allotted_ms": 1}, {}], strict=True)
    )
    push(site, message("before", {"texts": ["a"], "tenant": "e", "job": "j"}))
    site.client.cancel(by_id)
    site.client.cancel_job("j")
    push(site, message("after", {"texts": ["a"], "tenant": "e", "job": "j"}))
    site.start_worker()
    statuses = [site.reply(name)["status"] for name in (by_id, by_job, late, kept)]
    assert statuses == ["cancelled", "cancelled", "timed_out", "ok"]
    assert [state(site, name)["status"] for name in ("before", "after")] == ["REVOKED", "SUCCESS"]


@pytest.mark.slow
def test_a_tenants_request_is_taken_over(site):
    first = site.start_worker(faulty=True)
    name = site.send(tenant="search", texts=["hold"])
    site.wait_until_launched("hold")
    first.stop(signal.SIGKILL)
    site.start_worker()
    assert site.only_reply(name)["status"] == "ok"


def test_one_tenants_broken_keys_stop_no_other(served):
    assert served.ask(tenant="broken", texts=["a"])["status"] == "ok"
    served.redis.set(f"{served.stream()}:broken", "text")
    served.redis.sadd("encoderq:tenants:tiny", "broken", "no such:name", b"\xff")
    for tenant in ("search", "default", None):
        assert served.ask(tenant=tenant, texts=["a"])["status"] == "ok"
    assert any("a tenant is not served" in line["event"] for line in log_of(served.workers[0]))


def test_a_tenants_dead_letter_is_replayed(served):
    served.redis.set("encoderq:replies:blocked", "text")
    served.send(tenant="search", texts=["a"], reply_to="blocked")
    eventually(lambda: served.redis.xlen(keys.DEAD))
    served.redis.delete("encoderq:replies:blocked")
    served.command("dead", "replay", "--all")
    assert served.reply("blocked")["status"] == "ok"


def test_status_and_drop_cover_every_tenant(site):
    site.send_many(2, "bulk", "ads", texts=["a"])
    site.send(tenant="search", texts=["a"])
    model = json.loads(site.command("status", "--json"))["models"]["tiny"]
    assert [model["queues"][lane]["waiting"] for lane in keys.LANES] == [1, 2]
    assert model["tenants"]["ads"]["bulk"]["waiting"] == 2
    assert "bulk  ads" in site.command("status")
    assert "3 request(s)" in site.command("drop", "tiny", "--yes")
    assert site.redis.keys() == []


@pytest.mark.slow
def test_usage_is_counted_with_a_bound_on_labels_and_outlives_the_worker(tmp_path, tiny):
    with Site(tmp_path, tiny) as site:
        port = free_port()
        site.send_many(3, tenant="search", texts=[SHORT, SHORT])
        site.let_pass(100)
        worker = site.start_worker("--metrics-port", port)
        line = 'encoderq_tenant_tokens_total{model="tiny",tenant="search"} 24.0'
        eventually(lambda: line in http_get(port, "/metrics")[1])
        for number in range(150):
            site.send(tenant=f"t{number}", texts=["a"])
        line = 'encoderq_tenant_requests_total{model="tiny",tenant="(other)"} 51.0'
        eventually(lambda: line in http_get(port, "/metrics")[1])
        eventually(lambda: len(queues.active(site.redis, ["tiny"])) == len(keys.LANES))
        worker.stop()
        rows = map(json.loads, site.command("tenants", "list", "--json").splitlines())
        by_name = {row["tenant"]: row for row in rows}
        assert len(by_name) == 152
        assert (by_name["search"]["requests"], by_name["search"]["tokens"]) == (3, 24)
        assert by_name["search"]["wait_s"] > 0.3
