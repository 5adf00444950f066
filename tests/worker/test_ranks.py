"""Two real NCCL ranks share the GPU, and serve through Redis."""

import psutil
import pytest

from encoderq_worker.core.threads import EXIT_BROKEN
from tests.support.models import assert_vectors_of, write_saved_model
from tests.support.site import PATIENCE_S, eventually, log_of, processes_of, survivors, vectors_in

pytestmark = pytest.mark.gpu

RANKS = "--gpu", "0,0", "--tensor-parallel-size", 2, "--max-num-tokens", 128, "--frontends", 2


def rank_1(worker):
    lines = [line for line in log_of(worker) if line["event"] == "a rank has joined"]
    return psutil.Process(lines[0]["pid"])


@pytest.mark.parametrize("matmul", ["auto", "tensorrt", "cublaslt"])
def test_two_models_on_two_ranks_give_the_cpus_answers(site, tmp_path, matmul):
    qwen = write_saved_model("qwen3-embedding", tmp_path)
    worker = site.start_worker(*RANKS, "--matmul", matmul, "--model", qwen)
    texts = [f"{'a b ' * (number % 20)}c" for number in range(40)]
    handles = {
        (folder, lane): site.client.submit("embed", texts=texts, model=folder.name, lane=lane)
        for folder in (site.model_folder, qwen)
        for lane in ("bulk", "live")
    }
    for (folder, _), handle in handles.items():
        assert_vectors_of(folder, texts, handle.get(PATIENCE_S).vectors, atol=0.05)
    site.command("models", "remove", qwen.name)
    assert site.ask(texts="a")["status"] == "ok"
    processes = processes_of(worker)
    assert worker.stop() == 0
    assert not survivors(processes)


def test_a_request_in_flight_is_revoked(site):
    site.start_worker(*RANKS, faulty=True)
    name = site.send("bulk", texts=["hold", *["a " * 50] * 500])
    site.wait_until_launched("hold")
    assert site.celery("revoke", name).returncode == 0
    site.wait_until_heard("bulk")
    site.release()
    assert site.only_reply(name)["status"] == "cancelled"
    assert len(site.launched()) < 100
    assert_vectors_of(site.model_folder, ["a b"], vectors_in(site.ask(texts="a b")))


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_the_group_ends_with_one_rank_and_nothing_is_lost(site, fault):
    worker = site.start_worker(*RANKS, "--engine-timeout-s", 3)
    processes, names = processes_of(worker), site.send_many(20, "bulk", texts=["a " * 50] * 200)
    eventually(lambda: site.redis.exists(*(f"encoderq:replies:{name}" for name in names)))
    getattr(rank_1(worker), fault)()
    names.append(site.send(texts="a"))
    assert worker.process.wait(PATIENCE_S) == EXIT_BROKEN
    assert not survivors(processes)
    site.start_worker("--backend", "cpu")
    assert {site.only_reply(name)["status"] for name in names} == {"ok"}
