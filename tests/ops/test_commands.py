import re
from dataclasses import fields

import pytest

from encoderq_ops.commands import worker
from encoderq_ops.processes import free_port
from encoderq_worker import WorkerConfig
from tests.support.models import MINILM, source
from tests.support.site import encoderq, log_of

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def assert_refused(finished, words):
    assert finished.returncode != 0
    assert words in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.slow
def test_the_demo_searches_cancels_and_times_out():
    finished = encoderq("demo", "--model", source(MINILM))
    assert finished.returncode == 0, finished.stderr
    assert re.search(r"My internet is down.*\n.*Restart the router", finished.stdout)
    assert ": Cancelled" in finished.stdout
    assert ": TimedOut" in finished.stdout


def test_the_log_is_json_and_says_which_back_end_and_why(served):
    served.ask(texts="a private text")
    worker_log = log_of(served.workers[0])
    assert len(worker_log) == len(served.workers[0].log.read_text().splitlines())
    (choice,) = (line for line in worker_log if line["event"] == "chose a back end")
    assert "GPU" in choice["why"]
    assert "private" not in str(worker_log)


@pytest.mark.parametrize("choice", [["--backend", "tensorrt"], ["--gpu", "0"]])
@pytest.mark.slow_variants
def test_asking_for_the_gpu_never_falls_back(site, tiny, choice):
    finished = encoderq("worker", "--model", tiny, "--redis", site.url, *choice, **NO_GPU)
    assert_refused(finished, "no NVIDIA GPU is visible")


@pytest.mark.slow
def test_build_needs_a_gpu(tiny):
    assert_refused(encoderq("build", tiny, **NO_GPU), "no NVIDIA GPU is visible")


@pytest.mark.gpu
def test_build_fills_the_cache_for_a_worker(site, tiny, tmp_path):
    settings = ["--engine-cache", tmp_path / "engines", "--max-num-tokens", 64]
    assert "building engines" in encoderq("build", tiny, *settings).stderr
    worker_log = log_of(site.start_worker("--backend", "tensorrt", "--gpu", 0, *settings))
    assert "building engines" not in [line["event"] for line in worker_log]


def test_a_missing_redis_is_named_without_its_password(tiny):
    url = f"redis://:sesame@127.0.0.1:{free_port()}"
    finished = encoderq("worker", ENCODERQ_MODEL=str(tiny), ENCODERQ_REDIS=url)
    assert_refused(finished, "cannot use Redis at redis://127.0.0.1")
    assert "sesame" not in finished.stderr


def test_a_stock_worker_on_our_app_is_told_what_to_run(site):
    assert_refused(site.celery("worker", "-P", "prefork", "-c", 4), "encoderq worker --model")


def test_every_setting_has_a_flag_and_a_variable():
    variables = {option.name: option.envvar for option in worker.command.params}
    for setting in fields(WorkerConfig):
        assert variables[setting.name] == f"ENCODERQ_{setting.name.upper()}"
