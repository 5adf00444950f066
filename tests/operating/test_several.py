"""Several models in a worker, several workers for a name, and several GPUs."""

import os
import signal
import sys

import psutil
import pytest

from encoderq import RequestError
from encoderq.presence import live_workers
from encoderq_ops import supervisor
from encoderq_ops.processes import Child
from encoderq_worker import StartupError, WorkerConfig
from encoderq_worker.backends.devices import Gpu, visible_gpus
from tests.support.celery_side import message, push, state
from tests.support.models import assert_vectors_of, write_tiny_model
from tests.support.site import encoderq, environment, eventually, log_of, vectors_in


@pytest.fixture
def other(tmp_path):
    return write_tiny_model(tmp_path / "other", seed=1)


def test_one_models_backlog_does_not_hold_up_another(site, other):
    site.start_worker("--model", other, "--max-batch-size", 2, faulty=True)
    backlog = [site.send(texts="hold"), *(site.send(texts="a") for _ in range(100))]
    site.wait_until_launched("hold")
    for lane in ("live", "bulk"):
        result = site.client.embed("b", model="other", lane=lane, timeout=60)
        assert_vectors_of(other, ["b"], result.vectors)
    assert site.redis.xlen(site.stream()) > 90
    site.release()
    assert_vectors_of(site.model_folder, ["a"], vectors_in(site.reply(backlog[-1])))


@pytest.mark.slow
def test_other_weights_under_a_name_are_refused_unless_they_replace(site, other):
    old = site.start_worker()
    flags = ["--redis", site.url, "--model", f"tiny={other}", "--name", old.name]
    refused = encoderq("worker", *flags)
    also_other = site.start_worker("--model", other)
    assert refused.returncode == 1
    assert "--replace" in refused.stderr
    revision = site.ask(texts="a")["revision"]

    new = site.start_worker("--replace", model=f"tiny={other}")
    assert old.process.wait(60) == 0
    eventually(lambda: list(live_workers(site.redis)[also_other.name]["models"]) == ["other"])
    site.let_pass(500)
    for reply in [site.ask(texts="a") for _ in range(10)]:
        assert reply["revision"] != revision
        assert_vectors_of(other, ["a"], vectors_in(reply))

    new.stop()
    site.start_worker()
    assert site.ask(texts="a")["revision"] == revision


def test_each_gpu_gets_a_worker_with_its_own_name_and_port(monkeypatch):
    gpus = [Gpu(number, f"GPU-{number}{number}", "H100", 90) for number in range(3)]
    monkeypatch.setattr(supervisor.devices, "visible_gpus", lambda: gpus)

    monkeypatch.setattr(supervisor, "USABLE_CORES", 26)

    def tails(frontends=2, **settings):
        config = WorkerConfig(frontends=frontends, **settings)
        return [each[4:] for each in supervisor.one_for_each_gpu(config, ["worker"])]

    assert tails(None, gpu="all") == [["--gpu", gpu.uuid, "--frontends", "4"] for gpu in gpus]
    assert tails(gpu="all") == [["--gpu", gpu.uuid] for gpu in gpus]
    assert tails(gpu="2, GPU-0,2", name="w@h", metrics_port=9400) == [
        ["--gpu", "GPU-22", "--name", "w-gpu2@h", "--metrics-port", "9400"],
        ["--gpu", "GPU-00", "--name", "w-gpu0@h", "--metrics-port", "9401"],
    ]
    with pytest.raises(StartupError, match="--gpu 7"):
        tails(gpu="0,7")


def start_supervisor(site, *models):
    worker = [sys.executable, "-m", "encoderq_ops", "worker", "--redis", site.url]
    commands = [[*worker, "--model", str(model)] for model in models]
    code = f"from encoderq_ops.supervisor import Supervisor; exit(Supervisor({commands}).run())"
    child = Child([sys.executable, "-c", code], site.folder / "supervisor.log", environment())
    return site.enter_context(child)


@pytest.mark.slow
def test_a_supervisor_restarts_a_killed_worker_and_stops_whole(site):
    parent = start_supervisor(site, site.model_folder, site.model_folder)
    eventually(lambda: len(live_workers(site.redis)) == 2)
    first = set(live_workers(site.redis))
    os.kill(psutil.Process(parent.process.pid).children()[0].pid, signal.SIGKILL)
    eventually(lambda: set(live_workers(site.redis)) - first)
    children = psutil.Process(parent.process.pid).children()
    assert parent.stop() == 0
    assert [child.is_running() for child in children] == [False, False]


@pytest.mark.slow
def test_a_supervisor_outlasts_a_worker_that_cannot_start_again_for_a_while(site):
    parent = start_supervisor(site, site.model_folder)
    eventually(lambda: live_workers(site.redis))
    site.server.stop()
    os.kill(psutil.Process(parent.process.pid).children()[0].pid, signal.SIGKILL)
    eventually(lambda: "cannot use Redis" in parent.log.read_text())
    site.server.start()
    site.server.wait_until_ready()
    assert site.ask(texts="a")["status"] == "ok"


@pytest.mark.slow
def test_a_supervisor_stops_if_one_worker_refuses_to_start(site):
    assert start_supervisor(site, site.model_folder, site.folder / "missing").process.wait(60) == 1


@pytest.mark.gpu
def test_gpu_all(site):
    command = [sys.executable, "-m", "encoderq_ops", "worker", "--redis", site.url, "--gpu", "all"]
    command += ["--model", str(site.model_folder), "--max-num-tokens", "64"]
    parent = site.enter_context(Child(command, site.folder / "all.log", environment()))
    eventually(lambda: len(live_workers(site.redis)) == len(visible_gpus()))
    assert_vectors_of(site.model_folder, ["a"], vectors_in(site.ask(texts="a")))
    assert parent.stop() == 0


@pytest.mark.slow
def test_a_name_that_gets_other_weights_is_announced_and_pinned_requests_are_refused(site, other):
    def announcements(worker):
        eventually(lambda: any(line["event"] == "ready" for line in log_of(worker)))
        return [line for line in log_of(worker) if "OTHER WEIGHTS" in line["event"]]

    with site.new_worker() as first:
        revision = site.ask(texts="a")["revision"]
    with site.new_worker() as same:
        assert announcements(first) == announcements(same) == []
    pinned, unpinned = site.send(texts="a", revision=revision), site.send(texts="a")
    push(site, message("task", {"texts": "a", "revision": revision}))

    (warning,) = announcements(site.start_worker(model=f"tiny={other}"))
    new_revision = site.reply(unpinned)["revision"]
    assert (warning["earlier_revision"], warning["revision"]) == (revision, new_revision)
    error = site.reply(pinned)["error"]
    assert (error["code"], new_revision in error["message"]) == ("wrong_revision", True)
    stored = state(site, "task")
    assert stored["result"]["exc_message"][1] == "wrong_revision"
    assert (stored["revision"], stored["precision"][:2]) == (new_revision, "fp")


def test_a_flag_sets_prompts_and_the_error_tells_which_there_are(site, other):
    prompts = '{"tiny": {"query": "q ", "passage": "p "}}'
    site.start_worker("--model", other, ENCODERQ_PROMPTS=prompts)
    for name, prefix in [("query", "q "), ("passage", "p "), ("document", "")]:
        vectors = site.client.embed("a", prompt_name=name).vectors
        assert_vectors_of(site.model_folder, [f"{prefix}a"], vectors)
    assert_vectors_of(
        other, ["a"], site.client.embed("a", model="other", prompt_name="query").vectors
    )
    with pytest.raises(RequestError, match=r"has no prompts.*add nothing.*--prompts"):
        site.client.embed("a", model="other", prompt_name="passage")
    with pytest.raises(RequestError, match=r"prompts are \['query', 'passage'\]"):
        site.client.embed("a", prompt_name="poem")


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        ("query=q", "JSON"),
        ('{"query": "q"}', "several"),
        ('{"typo": {}}', "'typo'"),
        ('{"tiny": {"a": 1}}', "not text"),
    ],
)
@pytest.mark.slow
def test_prompts_that_cannot_be_meant_are_refused(tiny, other, prompts, words):
    refused = encoderq("worker", "--model", tiny, "--model", other, "--prompts", prompts)
    assert (refused.returncode in (1, 2), words in refused.stderr) == (True, True)
