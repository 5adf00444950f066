"""The processes of a run. Each reads, sends and writes its own inputs, so that together they can
keep up with a GPU. The command's own process hands the inputs out, and hears how they go."""

import gc
import math
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Any, NamedTuple, cast

import redis

from encoderq import EncoderqError
from encoderq._malloc import keep_freed_buffers
from encoderq.window import Piece, Window
from encoderq_ops.bulk.folder.inputs import Input
from encoderq_ops.bulk.folder.job import Accept, InputJob
from encoderq_ops.bulk.folder.plan import Plan, Report
from encoderq_ops.bulk.folder.recordings import RecordingJob
from encoderq_ops.bulk.folder.texts import TextJob
from encoderq_ops.bulk.sending import Pace, answered, in_background, patient_dispatcher

_REPORT_EVERY_S = 0.1
# While a block is written, the results of this many requests can wait their turn.
_UNWRITTEN = 32
_WANTS_INPUT = None


class Waiting(NamedTuple):
    why: str


class Processes(ExitStack):
    """Starts them at once, so that they load while the command makes its plan."""

    def __init__(self, count: int) -> None:
        super().__init__()
        # A fork would inherit the threads and connections of a store's library.
        context = multiprocessing.get_context("spawn")
        # Arrow's own allocator holds on to much of what is freed.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        self._pipes: list[Connection] = []
        # A process inherits this, so that Ctrl-C does not reach it even while it loads.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for _ in range(count):
                ours, theirs = context.Pipe()
                with theirs:
                    (process := context.Process(target=_serve, args=[theirs])).start()
                self._pipes.append(self.enter_context(ours))
                self.callback(process.join)
                self.callback(process.kill)
        finally:
            signal.signal(signal.SIGINT, handler)

    def run(self, plan: Plan, inputs: Sequence[Input]) -> Iterator[Report | Waiting | None]:
        """Give what the processes tell, or now and then None, until every input has ended.

        Raises:
            Exception: Whatever has stopped one of them.
        """
        waiting, left, pipes = iter(inputs), len(inputs), self._pipes[: len(inputs)]
        try:
            for pipe in pipes:
                pipe.send((plan, next(waiting)))
            while left:
                for pipe in cast("list[Connection]", wait(pipes, _REPORT_EVERY_S)):
                    if (message := pipe.recv()) is _WANTS_INPUT:
                        pipe.send(next(waiting, None))
                    elif isinstance(message, Exception):
                        raise message
                    else:
                        left -= isinstance(message, Report) and message.has_ended
                        yield message
                yield None
        except (EOFError, BrokenPipeError, ConnectionResetError):
            raise EncoderqError(
                "one of the run's processes has died, perhaps for want of memory (see --processes)"
            ) from None


def _serve(pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    keep_freed_buffers()
    gc.freeze()
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        plan, first = pipe.recv()
        sender = _Sender(pipe, plan)
        try:
            sender.run(first)
        except (EncoderqError, redis.RedisError, OSError) as error:
            sender.tell(error)
        except Exception as error:  # noqa: BLE001 (or the command would blame a want of memory)
            traceback.print_tb(error.__traceback__)  # not the message, which could quote a text
            sender.tell(EncoderqError(f"the run has failed with a {type(error).__name__}"))
        pipe.recv()  # until it is ended, since its exit would be taken for a crash


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class _Sender:
    """Has one window for all its inputs, which so stays full from one to the next."""

    def __init__(self, pipe: Connection, plan: Plan) -> None:
        self._pipe, self._plan = pipe, plan
        self._lock = threading.Lock()
        self._reported_at = 0.0

    def run(self, first: Input) -> None:
        plan = self._plan
        window = Window(
            patient_dispatcher(plan.redis, plan.tenant, plan.sample.model),
            plan.items,
            plan.window,
            {**plan.options, "job": plan.job},
            on_wait=lambda why: self.tell(Waiting(why)),
            revision=plan.sample.revision,
        )
        # A worker decodes its requests side by side, so with many open, the first would end late.
        first_open = 2 if plan.task in ("transcribe", "generate") else math.inf
        with closing(window), in_background(_UNWRITTEN) as background:
            for (job, accept), pieces in answered(window, self._batches(first), first_open):
                background(partial(self._accept, job, accept, pieces))

    def tell(self, message: object) -> None:
        with self._lock:
            self._pipe.send(message)

    def _batches(self, source: Input | None) -> Iterator[tuple[tuple[InputJob, Accept], Any]]:
        kind, pace = RecordingJob if self._plan.task == "transcribe" else TextJob, Pace()
        while source:
            job = kind(source, self._plan, pace)
            for accept, items in job.batches():
                yield (job, accept), items
            self.tell(_WANTS_INPUT)
            source = self._pipe.recv()

    def _accept(self, job: InputJob, accept: Accept, pieces: list[Piece]) -> None:
        accept(pieces)
        if job.report.has_ended or monotonic() > self._reported_at + _REPORT_EVERY_S:
            self._reported_at = monotonic()
            self.tell(job.report)
