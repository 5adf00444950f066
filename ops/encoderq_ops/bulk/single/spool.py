"""`OUT.partial/`: the rows that are done, in files that only grow, and their checkpoint."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from encoderq import RequestError
from encoderq.window import Piece
from encoderq_ops.bulk.formats import blank_like, npy_header
from encoderq_ops.bulk.json_text import json_line
from encoderq_ops.bulk.locking import locked
from encoderq_ops.bulk.single.batches import Batch
from encoderq_ops.bulk.single.checkpoint import CannotResume, Checkpoint
from encoderq_ops.reading.rows import Failure

VECTORS, IDS, FAILED, CONVERTED = "vectors.npy", "ids.jsonl", "failed.jsonl", "converted"
_CHECKPOINT = "checkpoint.json"
_SAVE_EVERY_S = 0.5


class Spool(ExitStack):
    """The finished rows on disk. `state` changes at a stroke, so it can be saved at any moment.

    Args:
        fresh: Of a run that has done nothing yet.
        sample: Vectors such as the model gives.
    """

    def __init__(self, out: Path, fresh: Checkpoint, sample: NDArray[Any], restart: bool) -> None:
        super().__init__()
        self.folder = out.with_name(f"{out.name}.partial")
        self.no_vector = blank_like(sample)
        #: The label of requests that an earlier run may have left in the queue.
        self.earlier_job: str | None = None
        self.folder.mkdir(exist_ok=True)
        with ExitStack() as opened:
            self._files = {
                name: opened.enter_context((self.folder / name).open("ab"))
                for name in (VECTORS, IDS, FAILED)
            }
            opened.enter_context(locked(self.folder / VECTORS, self.folder))
            self.state = fresh if restart else self._resumed(fresh)
            self.state.save(self.folder / _CHECKPOINT)
            for name, file in self._files.items():
                file.truncate(self.state.sizes.get(name, 0))
                file.seek(0, os.SEEK_END)
            if not self.state.sizes:
                self._write(VECTORS, self._npy_header())
            self.push(opened.pop_all())
        # The disk's waits are another thread's, so that the workers are fed meanwhile.
        self._stop = threading.Event()
        self._saver = self.enter_context(ThreadPoolExecutor(1)).submit(self._keep_saving)
        self.callback(self._stop.set)

    def append(self, batch: Batch, pieces: list[Piece]) -> None:
        if self._saver.done():
            self._saver.result()
        state, failures, place, truncated = self.state, batch.failures, 0, 0
        for _, piece in pieces:
            if isinstance(piece, RequestError):
                failures.setdefault(place, Failure(piece.code, piece.message))
                vectors = self.no_vector[np.newaxis]
            else:
                vectors, truncated = piece.vectors, truncated + piece.truncated.count(True)
                if lost := [n - place for n in failures if place <= n < place + len(vectors)]:
                    vectors[lost] = self.no_vector
            self._write(VECTORS, vectors.data)
            place += len(vectors)
        if batch.id_lines:
            self._write(IDS, batch.id_lines)
        if failures:
            self._write(FAILED, _failure_lines(batch, state.rows))
        self.state = replace(
            state,
            rows=state.rows + place,
            digest=batch.digest,
            failed=state.failed + len(failures),
            truncated=state.truncated + truncated,
            sizes={name: file.tell() for name, file in self._files.items()},
        )

    def allow_mending(self) -> None:
        """Let the input change before the run resumes, though not in the rows that are done."""
        self.state = replace(self.state, input_bytes=None)

    def seal(self) -> None:
        """Make the files whole, and safe on the disk."""
        with (self.folder / VECTORS).open("r+b") as file:
            file.write(self._npy_header())
        self._stop.set()
        self._saver.result()

    def remove(self) -> None:
        self.close()
        for name in (_CHECKPOINT, CONVERTED, *self._files):
            (self.folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # what else is in it is not ours
            self.folder.rmdir()

    def _write(self, name: str, data: bytes | memoryview) -> None:
        self._files[name].write(data)
        self._files[name].flush()

    def _resumed(self, fresh: Checkpoint) -> Checkpoint:
        path = self.folder / _CHECKPOINT
        if not path.exists():
            return fresh
        saved = Checkpoint.load(path)
        self.earlier_job = saved.job
        if not saved.rows:
            return fresh
        saved.check_same_work(fresh)
        for name, file in self._files.items():
            if file.tell() < saved.sizes.get(name, 0):
                raise CannotResume(f"{self.folder / name} is shorter than it was")
        return saved

    def _keep_saving(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stop.wait(_SAVE_EVERY_S)
            # In this order, no checkpoint ever counts a row that a power cut could still take.
            state = self.state
            for file in self._files.values():
                os.fsync(file.fileno())
            state.save(self.folder / _CHECKPOINT)

    def _npy_header(self) -> bytes:
        return npy_header(self.state.rows, self.no_vector)


def _failure_lines(batch: Batch, first_row: int) -> bytes:
    return b"".join(
        json_line(
            {"row": first_row + n, "line": batch.lines[n], "id": batch.ids[n]} | why._asdict()
        )
        for n, why in sorted(batch.failures.items())
    )
