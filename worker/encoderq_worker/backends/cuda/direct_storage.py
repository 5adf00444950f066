"""Reads stored bytes straight into the GPU's memory, through NVIDIA's KvikIO.

On a disk that it cannot use, cuFile may end its process. So a child process, which runs this
module, tries each disk first.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import structlog

from encoderq_worker.models.weights import TensorRef

log = structlog.get_logger()

_TRIAL_S = 60
_TRIAL_BYTES = 1 << 20


def _is_emulated() -> bool:
    """Whether KvikIO has been told to use its own reader, which goes through the host."""
    return os.environ.get("KVIKIO_COMPAT_MODE", "").upper() in ("ON", "TRUE", "YES", "1")


class Reader:
    def __init__(self) -> None:
        #: For the log.
        self.way = "KvikIO's compatibility mode" if _is_emulated() else "GPUDirect Storage"
        self._usable: dict[int, bool] = {}

    def can_read(self, weight: TensorRef) -> bool:
        """Whether the GPU is to hold it just as it is stored, and its disk passes the trial."""
        return all(
            (part.stored, part.scale, part.stride) == (weight.dtype, 1, 0)
            and self._is_usable(part.file.path)
            for part in weight.parts
        )

    def read(self, piece: TensorRef, rows: Any) -> None:
        import kvikio

        (part,) = piece.parts
        with kvikio.CuFile(part.file.open_path) as file:
            part.file.check_read(file.pread(rows, piece.nbytes, part.offset).get(), piece.nbytes)

    def _is_usable(self, path: Path) -> bool:
        if (disk := path.stat().st_dev) not in self._usable:
            if why := why_not(path):
                log.warning("GPUDirect Storage cannot be used, so the default loader is", why=why)
            self._usable[disk] = not why
        return self._usable[disk]


def why_not(path: Path) -> str | None:
    if not find_spec("kvikio"):
        return "KvikIO is missing; install encoderq's direct-storage extra"
    command = [sys.executable, "-m", __name__, str(path)]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TRIAL_S, check=False
        )
    except subprocess.TimeoutExpired:
        return "a trial read did not end"
    last_words = trial.stderr.strip().rpartition("\n")[2]
    return f"a trial read ended with {trial.returncode}: {last_words}" if trial.returncode else None


def _try_to_read(path: Path) -> str | None:
    import cupy
    import kvikio
    import kvikio.cufile_driver
    import kvikio.defaults

    if not _is_emulated():
        if kvikio.defaults.is_compat_mode_preferred() or not kvikio.cufile_driver.get(
            "is_gds_available"
        ):
            return "this machine has no driver for it (nvidia-fs)"
        # Or it would go through the host without a word, for a disk that it cannot use.
        kvikio.defaults.set("compat_mode", kvikio.CompatMode.OFF)
    with path.open("rb") as plain, kvikio.CuFile(path) as file:
        expected = plain.read(_TRIAL_BYTES)
        file.read(found := cupy.empty(len(expected), cupy.uint8))
    return None if found.get().tobytes() == expected else "it read other bytes than the file has"


if __name__ == "__main__":
    sys.exit(_try_to_read(Path(sys.argv[1])))
