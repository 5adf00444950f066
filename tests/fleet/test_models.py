"""Models are added to running workers and removed from them, and the others are not harmed."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from encoderq import desired, keys
from encoderq_ops.processes import free_port
from encoderq_worker.models.permission import NotPermitted, permitted_source
from tests.support.generating import write_tiny_t5
from tests.support.models import (
    MINILM,
    assert_vectors_of,
    source,
    write_saved_model,
    write_tiny_model,
)
from tests.support.site import PATIENCE_S, Site, encoderq, eventually, http_get, processes_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    for seed, name in enumerate(["second", "third"], 1):
        write_tiny_model(folder / name, seed=seed)
    return folder


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny, folder):
    with Site(tmp_path_factory.mktemp("fleet"), tiny) as site:
        flags = "--allow-model", f"{folder}/*", "--frontends", 2, "--drain-s", 1
        site.start_worker(*flags, faulty=True)
        yield site


def refusal(site, *arguments):
    finished = encoderq("models", *arguments, "--redis", site.url)
    assert finished.returncode == 1, finished.stdout
    return finished.stderr


def listed(site):
    rows = map(json.loads, site.command("models", "list", "--json").splitlines())
    return {row["name"]: row for row in rows}


def assert_serves(site, name, folder):
    assert_vectors_of(folder, ["a b"], site.client.embed("a b", model=name, timeout=60).vectors)


def threads_of(worker):
    return [process.num_threads() for process in processes_of(worker)]


def test_a_model_is_added_replaced_and_removed(fleet, folder):
    early = fleet.client.submit("embed", texts="a b", model="extra", tenant="search")
    assert "1 of 1 worker" in fleet.command("models", "add", f"extra={folder}/second")
    assert_vectors_of(folder / "second", ["a b"], early.get(PATIENCE_S).vectors)
    assert listed(fleet)["extra"]["source"] == str(folder / "second")
    for name in ("extra", "tiny"):
        assert "--replace" in refusal(fleet, "add", f"{name}={folder}/third")
    fleet.command("models", "add", f"extra={folder}/third", "--replace")
    assert_serves(fleet, "extra", folder / "third")
    fleet.command("models", "remove", "extra")
    assert list(listed(fleet)) == fleet.client.models() == ["tiny"]
    assert "there is no model" in refusal(fleet, "remove", "mistyped")
    assert_serves(fleet, "tiny", fleet.model_folder)


@pytest.mark.slow
def test_a_model_that_fails_to_load_is_reported_and_harms_nothing(fleet, folder, tiny):
    (write_tiny_model(folder / "broken") / "model.safetensors").write_bytes(b"not weights")
    fleet.command("models", "add", f"kept={folder}/second")
    before = desired.read(fleet.redis)
    assert "model.safetensors" in refusal(fleet, "add", f"kept={folder}/broken", "--replace")
    assert "there is no folder" in refusal(fleet, "add", folder / "missing")
    assert "does not permit" in refusal(fleet, "add", f"other={tiny}")
    assert desired.read(fleet.redis) == before
    fleet.redis.hset(
        keys.DESIRED, mapping={"a": "text", "b": desired.DesiredModel("1", 7).packed()}
    )
    fleet.command("models", "add", f"kept={folder}/second")
    fleet.redis.hdel(keys.DESIRED, "a", "b")
    assert_serves(fleet, "kept", folder / "second")
    fleet.command("models", "remove", "kept")


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_refused(site, folder):
    site.start_worker("--allow-model", "*", "--backend", "cpu", faulty=True, TEST_FREE_BYTES="9000")
    assert "does not fit" in refusal(site, "add", folder / "second")
    assert_serves(site, "tiny", site.model_folder)


@pytest.mark.slow
def test_what_a_removed_model_could_not_finish_waits_for_its_return(fleet, folder):
    fleet.command("models", "add", f"slow={folder}/second")
    handles = [fleet.client.submit("embed", texts=x, model="slow") for x in ("hold", "a b")]
    fleet.wait_until_launched("hold")
    with ThreadPoolExecutor(1) as thread:
        removed = thread.submit(fleet.command, "models", "remove", "slow")
        requeued = "encoderq:requests:slow:live", keys.GROUP, "-", "+", 1
        eventually(lambda: fleet.redis.xpending_range(*requeued, idle=10**12))
        fleet.release()
        assert "request(s) wait" in removed.result()
    fleet.release()
    fleet.command("models", "add", f"slow={folder}/second")
    assert_vectors_of(folder / "second", ["hold"], handles[0].get(PATIENCE_S).vectors)
    assert handles[1].get(PATIENCE_S)
    fleet.command("models", "remove", "slow")


@pytest.mark.slow
def test_a_front_end_that_starts_again_has_the_models_of_now(fleet, folder):
    def kill_front_ends():
        for process in processes_of(fleet.workers[0])[2:]:
            process.kill()

    fleet.command("models", "add", late := write_tiny_model(folder / "late"))
    kill_front_ends()
    assert_serves(fleet, "late", late)
    away = late.rename(folder / "away")
    kill_front_ends()
    assert eventually(lambda: listed(fleet)["late"]["not_served"])
    assert_serves(fleet, "tiny", fleet.model_folder)
    away.rename(late)
    assert_serves(fleet, "late", late)
    fleet.command("models", "remove", "late")


@pytest.mark.slow
@pytest.mark.parametrize("frontends", [0, 2])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def test_removed_models_give_back_their_threads_and_sockets(site, tmp_path, backend, frontends):
    others = write_tiny_t5(tmp_path / "t5"), write_saved_model("qwen3-reranker", tmp_path)
    flags = "--backend", backend, "--frontends", frontends, "--max-num-tokens", 512
    worker = site.start_worker("--allow-model", f"{tmp_path}/*", *flags)

    def cycle():
        for model in others:
            site.command("models", "add", model)
        assert site.client.generate("abc", model="t5", max_new_tokens=3).tokens == [3]
        assert len(site.client.rerank("a", ["b", "c"], model="qwen3-reranker").ranking) == 2
        for model in others:
            site.command("models", "remove", model.name)

    # Libraries start some threads of their own, once.
    cycle()
    site.let_pass(4000)
    engine = psutil.Process(worker.process.pid)
    threads, files = threads_of(worker), engine.num_fds()
    cycle()
    eventually(lambda: all(map(int.__le__, threads_of(worker), threads)))
    # The pool of connections to Redis may still grow a little.
    assert engine.num_fds() <= files + 4


@pytest.mark.slow
def test_workers_that_start_later_remember_and_others_refuse(site, folder):
    assert "no worker is alive" in refusal(site, "add", folder / "second")
    plain = site.start_worker()
    managed = site.start_worker("--allow-model", f"{folder}/sec*")
    assert_serves(site, "second", folder / "second")
    eventually(lambda: listed(site)["second"]["workers"] == [managed.name])
    assert "without --allow-model" in listed(site)["second"]["not_served"][plain.name]
    site.command("models", "remove", "tiny")
    assert site.client.models() == ["second"]
    for worker in (plain, managed):
        assert worker.stop() == 0
    site.start_worker("--allow-model", f"{folder}/*")
    assert eventually(site.client.models) == ["second"]
    site.start_worker()
    assert_serves(site, "tiny", site.model_folder)


@pytest.mark.slow
def test_only_a_replacement_that_has_been_loaded_overrides_a_workers_flags(site, folder):
    flags, port = ("--allow-model", f"{folder}/*"), free_port()
    site.start_worker(*flags).stop()
    assert "add --replace" in refusal(site, "add", f"tiny={folder}/typo")
    assert "no worker is alive" in refusal(site, "add", f"tiny={folder}/typo", "--replace")
    worker = site.start_worker(*flags)
    assert_serves(site, "tiny", site.model_folder)
    site.command("models", "add", f"tiny={folder}/second", "--replace")
    worker.stop()
    early = site.client.submit("embed", texts="a b")
    site.start_worker(*flags, "--metrics-port", port)
    eventually(lambda: http_get(port, "/ready")[0] == 200)
    assert site.client.models() == ["tiny"]
    assert_vectors_of(folder / "second", ["a b"], early.get(PATIENCE_S).vectors)


@pytest.mark.slow
def test_a_model_whose_loading_kills_the_worker_is_not_remembered(site, folder):
    os.mkfifo((stuck := write_tiny_model(folder / "stuck")) / "modules.json")
    worker = site.start_worker("--allow-model", f"{folder}/*", "--lease-s", 2, model=False)
    assert "No worker" not in site.command("status")
    with ThreadPoolExecutor(1) as thread:
        said = thread.submit(refusal, site, "add", stuck)
        eventually(lambda: listed(site).get("stuck", {}).get("not_served"))
        worker.stop(signal.SIGKILL)
        assert "the worker ended" in said.result()
    assert listed(site) == {}


@pytest.mark.slow
def test_a_model_from_the_hub_is_pinned_to_its_commit(site):
    site.start_worker("--allow-model", source("sentence-transformers/all-*"), model=False)
    site.command("models", "add", source(MINILM), "--prompts", '{"query": "q: "}')
    result = site.client.embed("a", model=MINILM, prompt_name="query")
    assert desired.read(site.redis)["all-MiniLM-L6-v2"].revision == result.revision


def test_only_valid_ids_and_resolved_paths_are_matched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("allowed/inner", "secret", "owner/local"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "allowed/link").symlink_to(tmp_path / "secret")
    (tmp_path / "alias").symlink_to(tmp_path / "allowed")
    patterns, inner = ["owner/*", "*/secret", f"{tmp_path}/alias/*"], f"{tmp_path}/allowed/inner"
    assert permitted_source("owner/model", patterns) == "owner/model"
    assert permitted_source(f"{tmp_path}/alias/inner", patterns) == inner
    outside = [f"{tmp_path}/allowed/link", f"{tmp_path}/allowed/../secret", "owner/local"]
    for given in [*outside, "owner/../other/model", "owner/a/b", "Owner/model", "other/model"]:
        with pytest.raises(NotPermitted):
            permitted_source(given, patterns)
