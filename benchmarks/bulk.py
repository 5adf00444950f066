"""Shows that `encoderq embed` resumes exactly, and that its memory does not follow the input.

    python -m benchmarks.bulk [ROWS...]

For each size it makes a CSV with ids, and embeds it twice: once in peace, and once with two
`kill -9`s on the way. It starts its own Redis, and a worker whose model does next to nothing. It
prints a line of JSON for each size, and fails if the two runs' files differ. It needs Linux.
"""

import filecmp
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tests.support.models import write_tiny_model
from tests.support.site import Site

FILES = ("out.npy", "out.npy.ids.jsonl", "out.npy.failed.jsonl")
SOME_ROWS_FAILED = 3
MIB = 1 << 20


def write_corpus(path: Path, rows: int) -> None:
    """One row in a thousand has no text, so that failures are resumed too."""
    with path.open("w") as file:
        file.write("id,text\n")
        file.writelines(f"doc-{n},{f'row {n}' if n % 1000 else ''}\n" for n in range(rows))


def start(site: Site, corpus: Path, folder: Path) -> subprocess.Popen[bytes]:
    folder.mkdir(exist_ok=True)
    flags = ["--out", folder / FILES[0], "--id-column", "id", "--redis", site.url, "--quiet"]
    return subprocess.Popen([sys.executable, "-m", "encoderq_ops", "embed", corpus, *flags])


def peak_mib(run: subprocess.Popen[bytes]) -> float:
    """Until it ends. `ru_maxrss` would count what this process held when it forked."""
    peak_kib = 0
    while run.poll() is None:
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{run.pid}/status").read_text()
            peak_kib = int(status.split("VmHWM:")[1].split()[0])
        time.sleep(0.02)
    return peak_kib / 1024


def kill_after(run: subprocess.Popen[bytes], folder: Path, rows: int) -> int:
    """Gives the rows in its checkpoint."""
    checkpoint, done = folder / f"{FILES[0]}.partial" / "checkpoint.json", 0
    while done < rows and run.poll() is None:
        time.sleep(0.02)
        with suppress(FileNotFoundError):
            done = json.loads(checkpoint.read_bytes())["rows"]
    run.kill()
    if run.wait() != -signal.SIGKILL:
        sys.exit("the run ended before it could be killed; take more rows")
    return done


def measure(folder: Path, rows: int) -> dict[str, object]:
    corpus, clean, killed = folder / "in.csv", folder / "clean", folder / "killed"
    write_corpus(corpus, rows)
    with Site(folder, write_tiny_model(folder / "idle", layers=0)) as site:
        site.start_worker("--backend", "cpu")
        before, run = os.times(), start(site, corpus, clean)
        command_mib, after = peak_mib(run), os.times()
        redis_mib = site.redis.info("memory")["used_memory_peak"] / MIB

        kills = [kill_after(start(site, corpus, killed), killed, rows * n // 4) for n in (1, 2)]
        if {run.returncode, start(site, corpus, killed).wait()} != {SOME_ROWS_FAILED}:
            sys.exit("a run did not finish")
    cpu_s = after.children_user + after.children_system
    cpu_s -= before.children_user + before.children_system
    return {
        "rows": len(np.load(clean / FILES[0], mmap_mode="r")),
        "command_peak_mib": round(command_mib, 1),
        "command_cpu_s": round(cpu_s, 2),
        "redis_peak_mib": round(redis_mib, 1),
        "killed_after_rows": kills,
        "is_identical": all(filecmp.cmp(clean / x, killed / x, shallow=False) for x in FILES),
    }


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as name:
            figures = measure(Path(name), size)
        sys.stdout.write(json.dumps(figures) + "\n")
        if figures["rows"] != size or not figures["is_identical"]:
            sys.exit("the output is wrong")
