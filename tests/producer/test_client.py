import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from encoderq import Cancelled, Client, NoDefaultModel, QueueFull, RequestError, TimedOut
from tests.support.models import assert_vectors_of
from tests.support.site import frozen


def test_the_client_and_the_command_line_import_nothing_heavy():
    code = "import sys, encoderq, encoderq.celery, encoderq_ops.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"cupy", "tensorrt_rtx", "onnx", "onnxruntime", "tokenizers", "encoderq_worker"}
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
    assert not served.redis.keys(f"*{handle.id}*")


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


def test_a_models_id_in_place_of_its_name_gets_a_hint():
    with pytest.raises(ValueError, match="did you mean 'e5-small-v2'"):
        Client(model="intfloat/e5-small-v2")
