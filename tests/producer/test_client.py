import asyncio
import copy
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pickle import dumps, loads

import numpy as np
import pytest
import redis

from encoderq import (
    AsyncClient,
    Cancelled,
    Client,
    NoDefaultModel,
    QueueFull,
    RequestError,
    TimedOut,
    dispatcher,
)
from tests.support.models import assert_vectors_of
from tests.support.site import eventually, frozen


def test_the_client_and_the_command_line_import_nothing_heavy():
    code = "import sys, encoderq, encoderq.celery, encoderq_ops.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"cupy", "tensorrt_rtx", "onnx", "onnxruntime", "tokenizers", "structlog"}
    heavy |= {"langchain_core", "pyarrow", "encoderq_worker.app", "encoderq_worker.models"}
    assert not heavy & set(modules)


@pytest.mark.parametrize("container", [list, tuple, iter, np.array])
def test_the_only_model_is_the_default(served, tiny, container):
    with Client(served.url) as client:
        result = client.embed(container(["ab", "c"]))
    assert result.model == "tiny"
    assert result.vectors.flags.writeable
    assert_vectors_of(tiny, ["ab", "c"], result.vectors)


def test_a_read_reply_leaves_nothing_in_redis_and_can_be_read_again(served):
    handle = served.client.submit("embed", texts="a")
    assert np.array_equal(handle.get().vectors, handle.get(timeout=0).vectors)
    eventually(lambda: not served.redis.keys(f"*{handle.id}*"))


def test_a_wait_that_ends_leaves_the_request_alive(served, tiny):
    with frozen(served.workers[0]):
        handle = served.client.submit("embed", texts="a")
        with pytest.raises(TimeoutError):
            handle.get(timeout=0.01)
    assert_vectors_of(tiny, "a", handle.get().vectors)


def test_a_handle_cancels(served):
    with frozen(served.workers[0]):
        handle = served.client.submit("embed", texts="a")
        handle.cancel()
    with pytest.raises(Cancelled):
        handle.get()


def test_a_bad_text_is_named_by_its_index(served):
    with pytest.raises(RequestError) as raised:
        served.client.embed(["a", "\ud800"])
    assert (raised.value.code, raised.value.index) == ("invalid_request", 1)


def test_threads_can_share_a_client(served, tiny):
    texts = list(map(str, range(200)))
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(served.client.embed, texts))
    assert_vectors_of(tiny, texts, np.vstack([result.vectors for result in results]))


def test_a_timeout_says_which_models_are_served(served):
    with pytest.raises(TimeoutError, match="no live worker serves 'typo'; served are: tiny"):
        served.client.embed("a", model="typo", timeout=0.01)


def test_allotted_time_ends_with_no_worker_at_all(site):
    with pytest.raises(TimedOut, match="no live worker"):
        site.client.embed("a", allotted_ms=20)


def test_a_call_that_gives_up_cancels_its_request(site):
    with pytest.raises(TimeoutError):
        site.client.embed("a", timeout=0.01)
    assert site.redis.xlen("encoderq:cancels") == 1


def test_with_no_worker_there_is_no_default_model(site):
    with pytest.raises(NoDefaultModel, match="encoderq worker"):
        Client(site.url).embed("a")


def test_the_queue_bound_refuses_and_sends_nothing(site):
    client = Client(site.url, model="tiny", max_queued=2, queue_timeout_s=0)
    client.submit("embed", texts="a")
    client.submit("embed", texts="a")
    with pytest.raises(QueueFull, match="max_queued"):
        client.submit("embed", texts="a")
    assert site.redis.xlen(site.stream()) == 2


@pytest.mark.parametrize(
    "given", ["owner/tiny", "owner/tiny@refs/pr/130", "tiny=owner/other@v1", "/models/tiny/"]
)
def test_a_model_can_be_named_as_its_worker_was_told(served, given):
    with Client(served.url, model=given) as client:
        assert client.embed("a", timeout=60).model == "tiny"
    assert served.client.embed("a", model=given, timeout=60).model == "tiny"


@pytest.mark.parametrize("given", ["", "a b", "owner/a:b"])
def test_what_cannot_be_a_name_is_refused(given):
    with pytest.raises(ValueError, match="cannot be a model's name"):
        Client(model=given)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_client_works_on_both_sides_of_a_fork(served, tiny):
    def work(name):
        texts = [f"{name}{number}" for number in range(50)]
        assert_vectors_of(tiny, texts, np.vstack([served.client.embed(x).vectors for x in texts]))

    def connections():
        return served.redis.info("stats")["total_connections_received"]

    work("before")
    before = connections()
    fork = multiprocessing.get_context("fork")
    # The children only embed, since ONNX Runtime's threads do not survive a fork.
    texts = [[f"{name}{number}" for number in range(50)] for name in "abc"]
    answers = fork.Queue()

    def child(mine):
        answers.put((mine, [served.client.embed(text).vectors[0] for text in mine]))
        served.client.close()

    children = [fork.Process(target=child, args=[mine]) for mine in texts]
    for each in children:
        each.start()
    work("during")
    for _ in children:
        assert_vectors_of(tiny, *answers.get(timeout=60))
    for each in children:
        each.join()
    work("after")
    assert connections() >= before + len(children)


def test_a_connection_that_redis_closed_is_no_outage(site):
    client = Client(site.url, model="tiny", reconnect_s=0)
    client.submit("embed", texts="a")
    site.redis.client_kill_filter(_type="normal", skipme=True)
    site.redis.script_flush()
    client.submit("embed", texts="b")
    assert site.redis.xlen(site.stream()) == 2


def test_a_timeout_also_bounds_the_wait_for_room_and_for_redis(site):
    client = Client(site.url, model="tiny", max_queued=0, queue_timeout_s=None, reconnect_s=1e6)
    with pytest.raises(QueueFull):
        client.embed("a", timeout=0.05)
    site.server.stop()
    with pytest.raises(TimeoutError, match="Redis is away"):
        client.embed("a", timeout=0.05)
    with pytest.raises(TimeoutError, match="Redis is away"):
        Client(site.url, reconnect_s=1e6).embed("a", timeout=0.05)
    with pytest.raises(redis.ConnectionError):
        Client(site.url, model="tiny", reconnect_s=0.05).embed("a")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: loads(dumps(x))])
def test_a_client_is_copied_by_its_settings(served, tiny, duplicate):
    with Client(served.url, model="tiny") as client:
        client.submit("embed", texts="a").get()
        assert_vectors_of(tiny, "b", duplicate(client).embed("b").vectors)
    looped = duplicate(AsyncClient(served.url, model="tiny", max_queued=0, queue_timeout_s=0))
    with pytest.raises(QueueFull):
        asyncio.run(looped.embed("a"))


def test_a_timeout_holds_and_nothing_spins_when_the_queue_is_dropped(site):
    stream = "encoderq:requests:typo:live"
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(site.client.embed, "a", model="typo", timeout=1.5)
        eventually(lambda: site.redis.delete(stream))
        site.redis.config_resetstat()
        with pytest.raises(TimeoutError, match="no live worker serves 'typo'"):
            call.result()
    assert site.redis.info("stats")["total_commands_processed"] < 100
    assert not site.redis.exists(stream)


@pytest.mark.slow
def test_a_call_whose_request_alone_is_lost_sends_it_again(site, monkeypatch):
    monkeypatch.setattr(dispatcher, "CHECK_S", 0)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(site.client.embed, "a", timeout=60)
        eventually(lambda: site.redis.delete(site.stream()))
        site.start_worker()
        assert call.result().tokens == [3]
