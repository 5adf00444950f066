"""What Flower and `celery inspect` see."""

import json
import os
import shutil
import sys
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from encoderq_ops.processes import Child, free_port
from tests.support.celery_side import Theirs, message, push, state, value
from tests.support.site import PATIENCE_S, Site, environment, eventually, frozen, http_get

SECRET = "swordfish"


class Flower(Child):
    """Stock Flower, knowing nothing but the broker."""

    def __init__(self, site):
        self.port = free_port()
        command = [sys.executable, "-m", "celery", "-b", site.url, "flower", "--address=127.0.0.1"]
        variables = environment(FLOWER_UNAUTHENTICATED_API="true")
        super().__init__([*command, f"--port={self.port}"], site.folder / "flower.log", variables)

    def is_ready(self):
        status, text = http_get(self.port, "/api/workers?status=true")
        return status == 200 and True in json.loads(text).values()

    def api(self, path):
        status, text = http_get(self.port, f"/api/{path}")
        return json.loads(text) if status == 200 else {}

    def task(self, name, wanted):
        eventually(lambda: self.api(f"task/info/{name}").get("state") == wanted)
        return self.api(f"task/info/{name}")


@pytest.fixture(scope="module")
def _watched(tmp_path_factory, tiny):
    with Site(tmp_path_factory.mktemp("watched"), tiny) as site:
        site.start_worker("--max-num-tokens", 64, "--event-rate", 20, "--frontends", 2, faulty=True)
        site.flower = site.enter_context(Flower(site))
        site.theirs = site.enter_context(Theirs(site))
        yield site


@pytest.fixture
def watched(_watched):
    _watched.redis.delete("test:launched", "test:release")
    # Long enough for the worker to allow itself events again.
    _watched.let_pass(500)
    return _watched


@pytest.fixture
def browser(tmp_path):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("google-chrome") or ""
    assert options.binary_location, "this test needs chromium and chromedriver on the PATH"
    flags = (
        "headless disable-gpu no-first-run disable-background-networking disable-component-update"
    )
    for flag in [*flags.split(), "window-size=1400,620", f"user-data-dir={tmp_path}/profile"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@contextmanager
def events_of(site):
    """Gives a list that holds, at the end, every task event up to then."""
    heard, last, listening = [], uuid.uuid4().hex, threading.Event()

    def listen():
        with site.theirs.app.connection() as connection:
            receiver = site.theirs.app.events.Receiver(connection, {"*": heard.append})
            for _ in receiver.itercapture(timeout=PATIENCE_S, wakeup=True):
                listening.set()
                if any(e.get("uuid") == last and e["type"] == "task-failed" for e in heard):
                    return

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    assert listening.wait(PATIENCE_S)
    yield heard
    site.wait_until_drained()
    site.ask(id=last, texts=1)
    thread.join()


@pytest.mark.slow
def test_in_a_browser_one_request_succeeds_and_another_is_stopped(watched, browser):
    def page_shows(path, *words):
        browser.get(f"http://127.0.0.1:{watched.flower.port}{path}")
        eventually(lambda: all(w in browser.find_element(By.TAG_NAME, "body").text for w in words))

    done = watched.theirs.embed(["a", "b"]).delay()
    watched.flower.task(done.id, "SUCCESS")
    page_shows("/tasks", done.id, "encoderq.embed", "SUCCESS")

    long = watched.theirs.embed(["hold", *["a" * 60] * 50]).delay()
    watched.flower.task(long.id, "STARTED")
    page_shows(f"/task/{long.id}", "STARTED")
    browser.find_element(By.ID, "task-terminate").click()
    eventually(lambda: watched.redis.xlen("encoderq:cancels"))
    watched.wait_until_heard()
    watched.release()
    assert state(watched, long.id)["status"] == "REVOKED"
    watched.flower.task(long.id, "REVOKED")
    page_shows("/tasks", long.id, "REVOKED")
    if path := os.environ.get("FLOWER_SCREENSHOT"):
        browser.save_screenshot(Path(path))

    page_shows(f"/worker/{watched.workers[0].name}", watched.workers[0].name, "Queues")


def test_the_life_of_a_plain_request(watched):
    name = watched.send(texts=["hold", "b"], lane="bulk")
    assert "'lane': 'bulk'" in watched.flower.task(name, "STARTED")["kwargs"]
    watched.let_pass(300)
    watched.release()
    shown = watched.flower.task(name, "SUCCESS")
    assert shown["name"] == "encoderq.embed"
    assert shown["worker"] == watched.workers[0].name
    assert shown["result"] == "{'texts': 2, 'tokens': 6}"
    assert 0.3 <= shown["runtime"] <= shown["succeeded"] - shown["received"] + 0.001


def test_the_states_of_requests_that_end_early(watched):
    watched.cancel(id="cancelled")
    watched.send(id="cancelled", texts="a")
    watched.flower.task("cancelled", "REVOKED")
    late = watched.flower.task(watched.send(texts="a", allotted_ms=0.001), "FAILURE")
    assert "TimeLimitExceeded" in late["exception"]
    assert "invalid_request" in watched.flower.task(watched.send(texts=1), "FAILURE")["exception"]

    delayed = watched.theirs.embed("a").apply_async(countdown=3600)
    watched.flower.task(delayed.id, "RECEIVED")
    delayed.revoke()
    watched.flower.task(delayed.id, "REVOKED")


def test_the_queues_depth(watched):
    with frozen(watched.workers[0]):
        push(watched, *(message(kwargs={"texts": "a"}) for _ in range(3)))
        queues = watched.flower.api("queues/length")["active_queues"]
    assert queues == [{"name": "encoderq.tiny", "messages": 3}]
    watched.wait_until_drained()


def test_successes_are_sampled_but_failures_are_not_and_no_event_holds_a_text(watched):
    with events_of(watched) as heard:
        good = [message(kwargs={"texts": SECRET}) for _ in range(300)]
        bad = [message(kwargs={"texts": SECRET, SECRET: 1}) for _ in range(100)]
        start_ms = watched.now_ms()
        for first in range(0, 300, 10):
            push(watched, *good[first : first + 10])
            watched.wait_until_drained()
        seconds = (watched.now_ms() - start_ms) / 1000
        push(watched, *bad)

    def ids(kind):
        return {event["uuid"] for event in heard if event["type"] == f"task-{kind}"}

    assert 0 < len(ids("succeeded")) <= 20 * (seconds + 2)
    assert ids("failed") >= {each["headers"]["id"] for each in bad}
    assert ids("received") == ids("succeeded") | ids("failed")
    assert SECRET not in repr(heard)
    assert SECRET not in watched.workers[0].log.read_text()


def test_inspect_tells_the_truth_under_load(watched):
    def ask(what, *args):
        inspect = watched.theirs.app.control.inspect(timeout=PATIENCE_S, limit=1)
        return getattr(inspect, what)(*args)[watched.workers[0].name]

    total = ask("stats")["total"].get("encoderq.embed", 0)
    running = watched.theirs.embed("hold " + "a" * 61).delay()
    eventually(watched.launched)
    waiting = [watched.send(texts="b" * 62) for _ in range(30)]
    eventually(lambda: len(ask("active")) + len(ask("reserved")) == 31)

    assert ask("ping") == {"ok": "pong"}
    assert "encoderq.embed" in ask("registered")
    active, reserved = ([task["id"] for task in ask(what)] for what in ("active", "reserved"))
    assert len(active) == len(watched.launched()) <= 2
    assert active + reserved == [running.id, *waiting]
    assert ask("query_task", waiting[-1])[waiting[-1]][0] == "reserved"
    assert sum(ask("stats")["encoderq"]["tiny"]["held"].values()) == 31

    watched.release()
    value(running)
    watched.wait_until_drained()
    eventually(lambda: ask("stats")["total"]["encoderq.embed"] == total + 31)
    assert ask("active") == ask("reserved") == []
    assert ask("stats")["encoderq"]["tiny"]["iterations"][-1]["tokens"] == 64
