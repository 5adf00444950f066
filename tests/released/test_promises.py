"""Today's code against what each released version recorded."""

import base64
import json

import msgpack
import numpy as np
import pytest

from encoderq import Cancelled, RequestError, keys
from encoderq.tasks import read_reply
from encoderq_ops.processes import free_port
from tests.released import RELEASES, recording, surface
from tests.released.record import EMBED_FLAGS, ROWS, write_rows
from tests.support.celery_side import state
from tests.support.models import assert_vectors_of
from tests.support.site import Site, encoderq, eventually, metrics_of

# Users never call these constructors, whose arguments are private.
MADE_BY_US = {"encoderq.Handle", "encoderq.AsyncHandle"}
# Each new default means what the old one did, for everything that worked with the old one.
NEW_DEFAULTS = {("encoderq_worker.WorkerConfig", "precision", "'fp16'"): "'auto'"}


@pytest.fixture(scope="module", params=RELEASES)
def recorded(request):
    return recording(request.param)


@pytest.fixture(scope="module")
def upgraded(recorded, tmp_path_factory, tiny):
    """A Redis as the release left it, with today's worker."""
    with Site(tmp_path_factory.mktemp("upgraded"), tiny) as site:
        for key, dump in recorded["redis"].items():
            if key != keys.WORKERS:  # its worker is dead, whatever our clock says
                site.redis.restore(key, 0, base64.b64decode(dump))
        site.metrics_port = free_port()
        site.start_worker("--metrics-port", site.metrics_port)
        yield site


def test_every_python_name_takes_the_calls_that_it_took(recorded):
    today = surface.python_names()
    assert not recorded["python"].keys() - today.keys()
    for name, released in recorded["python"].items():
        if released is None or name in MADE_BY_US:
            continue
        now = today[name]
        before = [[x, kind, NEW_DEFAULTS.get((name, x, old), old)] for x, kind, old in released]
        assert [each for each in before if each not in now] == [], name
        by_place = [each for each in before if each[1].startswith("POSITIONAL")]
        assert now[: len(by_place)] == by_place, name
        required = [x for x in now if x not in before and x[2] is None and "VAR" not in x[1]]
        assert required == [], name


def test_every_flag_is_there_with_its_variable(recorded):
    assert not recorded["flags"].items() - surface.flags().items()


def test_every_metric_is_there_with_its_labels(recorded, upgraded):
    upgraded.ask(texts="a")
    wanted = recorded["metrics"].items()

    def missing():
        today = dict(metrics_of(upgraded.metrics_port))
        return [name for name, labels in wanted if name not in today or {*labels} - today[name]]

    eventually(lambda: not missing())


@pytest.mark.parametrize("text", ["queued", "unread"])
def test_a_queued_request_is_answered_and_an_unread_reply_is_read(recorded, upgraded, tiny, text):
    result = read_reply("embed", upgraded.reply(recorded["ids"][text]))
    assert_vectors_of(tiny, [text], result.vectors)


@pytest.mark.parametrize("text", ["task", "delayed"])
def test_a_celery_task_runs(recorded, upgraded, tiny, text):
    assert_vectors_of(tiny, [text], state(upgraded, recorded["ids"][text])["result"]["vectors"])


def test_a_cancel_holds(recorded, upgraded):
    with pytest.raises(Cancelled):
        read_reply("embed", upgraded.reply(recorded["ids"]["cancelled"]))


def test_a_dead_letter_is_listed_and_replayed(recorded, upgraded, tiny):
    name, url = recorded["ids"]["dead"], upgraded.url
    with pytest.raises(RequestError, match="4 workers were lost"):
        read_reply("embed", msgpack.unpackb(upgraded.redis.lpop(keys.REPLIES + name)))
    listed = json.loads(encoderq("dead", "list", "--json", "--redis", url).stdout)
    assert encoderq("dead", "replay", listed["entry"], "--redis", url).returncode == 0
    assert_vectors_of(tiny, ["dead"], read_reply("embed", upgraded.reply(name)).vectors)


def test_a_half_done_run_is_resumed(recorded, upgraded, tiny, tmp_path):
    (folder := tmp_path / "out.npy.partial").mkdir()
    for name, content in recorded["partial"].items():
        (folder / name).write_bytes(base64.b64decode(content))
    done = json.loads((folder / "checkpoint.json").read_bytes())["rows"]
    assert 0 < done < len(ROWS)
    files = [write_rows(tmp_path / "in.csv"), "--out", tmp_path / "out.npy"]
    finished = encoderq("embed", *files, *EMBED_FLAGS, "--redis", upgraded.url)
    assert f"after {done} rows" in finished.stderr, finished.stderr
    assert_vectors_of(tiny, ROWS, np.load(tmp_path / "out.npy"))
