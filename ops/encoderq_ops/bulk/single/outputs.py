"""Turns the spool into the output. Other formats than .npy are made from it while it grows."""

import json
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from encoderq_ops.bulk.columns import Columns, Values, Vectors
from encoderq_ops.bulk.formats import NPY_HEADER_BYTES, WRITERS
from encoderq_ops.bulk.single.spool import CONVERTED, FAILED, IDS, VECTORS, Spool

#: By the output's suffix.
FORMATS = {".npy": "npy", ".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_ROWS_A_BLOCK = 16_384
_POLL_S = 0.02


def beside(out: Path, name: str) -> Path:
    return out.with_name(f"{out.name}.{name}")


class Output(ExitStack):
    """Writes the output file, which appears whole, and last, or not at all."""

    def __init__(self, out: Path, spool: Spool, about: dict[str, Any]) -> None:
        super().__init__()
        self._out = out
        self._spool = spool
        self._about = about
        self._is_complete = False
        self._is_closed = threading.Event()
        self._converting = None
        # The spool is a .npy file already.
        if (kind := FORMATS[out.suffix.lower()]) != "npy":
            thread = self.enter_context(ThreadPoolExecutor(1))
            self._converting = thread.submit(self._convert, kind)
            self.callback(self._is_closed.set)

    def check(self) -> None:
        """A full disk should be heard of now, and not in the morning."""
        if self._converting and self._converting.done():
            self._converting.result()

    def publish(self) -> None:
        self._is_complete = True
        spool = self._spool
        spool.seal()
        if self._converting:
            self._converting.result()
        for name in (FAILED, IDS):
            # A copy, so that the spool stays whole until `out` is there.
            if spool.state.sizes[name] and (name == FAILED or not self._converting):
                with (
                    (spool.folder / name).open("rb") as old,
                    beside(self._out, name).open("wb") as new,
                ):
                    shutil.copyfileobj(old, new)
                    _sync(new)
            else:
                beside(self._out, name).unlink(missing_ok=True)
        if sys.platform == "win32":
            spool.close()  # it cannot move a file that is open
        (spool.folder / (CONVERTED if self._converting else VECTORS)).replace(self._out)
        spool.remove()

    def _convert(self, kind: str) -> None:
        with (self._spool.folder / CONVERTED).open("w+b") as file:
            with closing(WRITERS[kind](file)) as writer:
                writer.about = self._about
                for columns in self._blocks():
                    writer.write(columns)
            _sync(file)

    def _blocks(self) -> Iterator[Columns]:
        spool, sample = self._spool, self._spool.no_vector
        with ExitStack() as stack:
            vectors, ids, failures = (
                stack.enter_context((spool.folder / name).open("rb"))
                for name in (VECTORS, IDS, FAILED)
            )
            vectors.seek(NPY_HEADER_BYTES)
            first, failures_read, failed = 0, 0, np.empty(0, np.int64)
            while rows := self._wait_for_rows(first):
                # Only what the state counts is sure to be whole.
                more = [
                    json.loads(x)["row"]
                    for x in islice(failures, spool.state.failed - failures_read)
                ]
                failures_read += len(more)
                failed = np.append(failed[failed >= first], np.array(more, np.int64))
                block = np.frombuffer(vectors.read(rows * sample.nbytes), sample.dtype)
                block = block.reshape(rows, -1)
                is_failed = np.isin(np.arange(first, first + rows), failed)
                yield {
                    **_ids(list(islice(ids, rows))),
                    "vector": Vectors(block[~is_failed] if is_failed.any() else block, is_failed),
                }
                first += rows

    def _wait_for_rows(self, first: int) -> int:
        """Wait for a full block, so that the file does not depend on how the run went."""
        while not self._is_closed.is_set():
            if self._is_complete or self._spool.state.rows >= first + _ROWS_A_BLOCK:
                return min(self._spool.state.rows - first, _ROWS_A_BLOCK)
            self._is_closed.wait(_POLL_S)
        raise CancelledError


def _ids(lines: list[bytes]) -> Columns:
    """In Parquet they are 64-bit integers if all of them are, and else strings."""
    ids = json.loads(b"[%b]" % b",".join(lines))
    return {"id": Values(ids, int if ids.count(None) == len(ids) else None)} if ids else {}


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
