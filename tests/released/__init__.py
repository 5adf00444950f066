"""What released versions promised: their public names, and that what they stored still opens."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.site import ROOT

#: Each released version's commit. Add one, and run `python -m tests.released.record VERSION`.
RELEASES = {"0.1": "5e04031"}
# -P keeps the current folder, and so today's code, off the path.
PYTHON = (sys.executable, "-P")


def recording_path(version):
    return Path(__file__).with_name(f"{version}.json")


def recording(version):
    return json.loads(recording_path(version).read_bytes())


class Release:
    """A released version's code, from git's history, run with today's dependencies."""

    def __init__(self, version, folder):
        archive = subprocess.check_output(["git", "archive", RELEASES[version]], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        paths = [str(folder / name) for name in ("producer", "worker", "ops", "kernels", ".")]
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}

    def python(self, *arguments):
        command = [*PYTHON, *map(str, arguments)]
        return subprocess.check_output(command, env=self.environment, text=True)

    def worker(self, site, *arguments, module="encoderq_ops"):
        worker = site.new_worker(*arguments)
        worker._command[: worker._command.index("worker")] = [*PYTHON, "-m", module]
        worker._environment = self.environment
        return worker
