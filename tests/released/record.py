"""Records a released version's public names, and data that its own code has stored.

    python -m tests.released.record VERSION

Have Redis 7.0 first on the PATH: later versions read its dumps, and it cannot read theirs.
"""

import base64
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from encoderq import keys
from encoderq_ops.processes import free_port
from tests.released import PYTHON, Release, recording_path, surface
from tests.support.models import write_tiny_model
from tests.support.site import Site, eventually, metrics_of

#: The run is killed while the engine holds the fifth.
ROWS = ["one", "two", "three", "four", "hold", "six"]
EMBED_FLAGS = ["--id-column", "id", "--batch-size", "2", "--window", "1"]
# Each is sent by the release's own client or Celery app, and is its own text.
_SUBMIT = "print(Client(url, model='tiny').submit('embed', texts=text, lane='bulk').id)"
_TASK = "print(make_app(url).send_task('encoderq.embed', [text], queue='encoderq.tiny', {}).id)"


def write_rows(path):
    path.write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(ROWS)))
    return path


def record(release, site):
    ids, port = {}, free_port()

    def send(text, code):
        imports = "from encoderq import Client; from encoderq.celery import make_app"
        ids[text] = release.python("-c", f"{imports}; url, text = {site.url!r}, {text!r}; {code}")
        ids[text] = ids[text].strip()

    # As if four workers had died with it.
    send("dead", _SUBMIT)
    site.redis.xgroup_create(stream := site.stream("bulk"), keys.GROUP, "0")
    ((_, ((entry, _),)),) = site.redis.xreadgroup(keys.GROUP, "gone", {stream: ">"})
    site.redis.xclaim(stream, keys.GROUP, "gone", 0, [entry], time=1, retrycount=4)

    flags = ("--metrics-port", port)
    with release.worker(site, *flags, module="tests.support.faulty_worker") as worker:
        eventually(lambda: site.redis.xlen(keys.DEAD))
        send("unread", _SUBMIT)
        send("delayed", _TASK.format("countdown=20"))
        eventually(lambda: site.depth().delayed)
        metrics = {name: sorted(labels) for name, labels in metrics_of(port)}
        partial = _half_done_run(release, site)
        worker.stop(signal.SIGKILL)
    send("queued", _SUBMIT)
    send("task", _TASK.format(""))
    send("cancelled", _SUBMIT)
    release.python("-m", "encoderq_ops", "cancel", ids["cancelled"], "--redis", site.url)
    stored = {key.decode(): site.redis.dump(key) for key in site.redis.scan_iter()}
    return {
        **json.loads(release.python(surface.__file__)),
        "metrics": metrics,
        "ids": ids,
        "redis": _as_text({key: dump for key, dump in stored.items() if "test:" not in key}),
        "partial": _as_text(partial),
    }


def _half_done_run(release, site):
    files = [write_rows(site.folder / "in.csv"), "--out", site.folder / "out.npy"]
    command = [*PYTHON, "-m", "encoderq_ops", "embed", *files, *EMBED_FLAGS, "--redis", site.url]
    with subprocess.Popen(command, env=release.environment) as run:
        site.wait_until_launched("hold")
        run.send_signal(signal.SIGINT)
    return {path.name: path.read_bytes() for path in (site.folder / "out.npy.partial").iterdir()}


def _as_text(contents):
    return {name: base64.b64encode(content).decode() for name, content in contents.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder, version = Path(temporary), sys.argv[1]
        with Site(folder, write_tiny_model(folder / "tiny")) as site:
            recorded = record(Release(version, folder / "release"), site)
    parts = (
        f'"{part}": {{\n'
        + ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in sorted(items.items()))
        + "\n}"
        for part, items in recorded.items()
    )
    recording_path(version).write_text("{\n" + ",\n".join(parts) + "\n}\n")
