"""Shows that `encoderq run` resumes exactly, and that its memory does not follow the input.

    python -m benchmarks.shards [--s3] [ROWS...]

For each size it makes 200 Parquet shards, and embeds them twice: once in peace, and once with two
`kill -9`s on the way. It starts its own Redis, a worker whose model does next to nothing, and with
`--s3` a MinIO for the inputs and the outputs. It fails if the two runs' files differ.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from encoderq_ops.bulk.folder.stores import Location
from tests.support.models import write_tiny_model
from tests.support.runs import COMMAND, NO_METADATA, object_store
from tests.support.site import Site

SHARDS = 200
SOME_ROWS_FAILED = 3
MIB = 1 << 20


def write_shards(folder: Location, rows: int) -> None:
    """One row in a thousand has no text, so that failures are resumed too."""
    folder.system.makedirs(folder.path, exist_ok=True)
    for shard in range(SHARDS):
        ids = range(shard * rows // SHARDS, (shard + 1) * rows // SHARDS)
        table = pa.table({"id": ids, "text": [f"row {n}" if n % 1000 else None for n in ids]})
        with folder.system.open((folder / f"part-{shard:03}.parquet").path, "wb") as file:
            pq.write_table(table, file)


def outputs(url: str) -> list[str]:
    with suppress(FileNotFoundError):  # a draft went while they were listed
        return sorted(x for x in Location.parse(url).files() if not x.startswith("_encoderq"))
    return []


def peak_mib(run: subprocess.Popen[bytes]) -> float:
    """Of all its processes together, until it ends. Shared pages count once."""
    peak, first = 0, psutil.Process(run.pid)
    while run.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(x.memory_full_info().pss for x in [first, *first.children()]))
        time.sleep(0.05)
    return peak / MIB


def kill_after(run: subprocess.Popen[bytes], out: str, shards: int) -> int:
    """Gives the number of shards that were finished."""
    while run.poll() is None and (done := sum("/" not in x for x in outputs(out))) < shards:
        time.sleep(0.1)
    run.kill()
    if run.wait() != -signal.SIGKILL:
        sys.exit("the run ended before it could be killed; take more rows")
    return done


def content(url: str, name: str) -> bytes:
    with (Location.parse(url) / name).reading() as file:
        return file.read()


def measure(site: Site, url: Callable[[str], str], rows: int) -> dict[str, object]:
    source, clean, killed = (url(f"{rows}-{name}") for name in ("in", "clean", "killed"))
    write_shards(Location.parse(source), rows)

    def start(out: str) -> subprocess.Popen[bytes]:
        flags = ["--out", out, "--keep", "id", "--redis", site.url, "--quiet", "--processes", "2"]
        return subprocess.Popen([*COMMAND, "embed", source, *flags], stderr=subprocess.DEVNULL)

    began, mib = time.monotonic(), peak_mib(run := start(clean))
    seconds = time.monotonic() - began
    kills = [kill_after(start(killed), killed, SHARDS * n // 4) for n in (1, 2)]
    if {run.returncode, start(killed).wait()} != {SOME_ROWS_FAILED}:
        sys.exit("a run did not finish")
    names = outputs(clean)
    shards = (pa.BufferReader(content(clean, name)) for name in names if "/" not in name)
    ids = [n for shard in shards for n in pq.read_table(shard, columns=["id"])["id"].to_pylist()]
    return {
        "rows": len(ids),
        "seconds": round(seconds, 1),
        "peak_mib": round(mib),
        "killed_after_shards": kills,
        "is_in_order": ids == [*range(rows)],
        "is_identical": names == outputs(killed)
        and all(content(clean, name) == content(killed, name) for name in names),
    }


if __name__ == "__main__":
    os.environ.update(NO_METADATA)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        site = stack.enter_context(Site(folder, write_tiny_model(folder / "idle", layers=0)))
        site.start_worker("--backend", "cpu")
        url = f"{folder}/{{}}".format
        if "--s3" in sys.argv:
            _, url = stack.enter_context(object_store(folder))
        for size in [int(x) for x in sys.argv[1:] if x != "--s3"] or (100_000, 1_000_000):
            figures = measure(site, url, size)
            sys.stdout.write(json.dumps(figures) + "\n")
            if not (figures["is_in_order"] and figures["is_identical"]):
                sys.exit("the output is wrong")
