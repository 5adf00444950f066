"""Tokenises requests for the executor."""

import time
from queue import SimpleQueue
from typing import Any

import structlog

from encoderq_worker.core.errors import Fault, timed_out
from encoderq_worker.core.threads import start_thread
from encoderq_worker.engine.base import BaseExecutor
from encoderq_worker.engine.request import Request, Stage, Work
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.sequences import of_texts

log = structlog.get_logger()

# Requests up to this size are tokenised together, and at once: a change of thread would cost more.
_SMALL_BYTES = 16_384
# A larger one goes to a thread, and is checked for its end after each share of its texts.
_THREADS = 3


class Preparer:
    """Each lane has its own, so that live requests never wait for bulk ones to be tokenised."""

    def __init__(
        self, name: str, tokenizer: Tokenizer, executor: BaseExecutor[Any], max_reply_bytes: int
    ) -> None:
        self._tokenizer = tokenizer
        self._executor = executor
        self._max_reply_bytes = max_reply_bytes
        self._large: SimpleQueue[tuple[Request, Work]] = SimpleQueue()
        for number in range(_THREADS):
            start_thread(f"{name}.prepare.{number}", self._prepare_large_ones)

    def prepare(self, requests: list[Request]) -> None:
        small = []
        for request in requests:
            if work := request.work:
                if request.size > _SMALL_BYTES or (work.tokenize and work.is_slow):
                    self._large.put((request, work))
                elif work.tokenize:
                    self._prepare_alone(request, work)
                else:
                    small.append((request, work))
        try:
            tokens, truncated = self._tokenizer.encode([t for _, work in small for t in work.texts])
        except Exception:  # noqa: BLE001 (tried again one by one, which finds the request at fault)
            for pair in small:
                self._large.put(pair)
            return
        ready, first = [], 0
        for request, work in small:
            end = first + len(work.texts)
            request.set_tokens(tokens[first:end], truncated[first:end])
            if self._accept(request, work):
                ready.append(request)
            first = end
        if ready:
            self._executor.submit(ready)

    def _prepare_large_ones(self) -> None:
        while True:
            self._prepare_alone(*self._large.get())

    def _prepare_alone(self, request: Request, work: Work) -> None:
        # The texts are not kept for as long as the request is.
        tokenize, work.tokenize = work.tokenize, None
        parts = []
        try:
            for part in (
                tokenize(self._tokenizer) if tokenize else of_texts(work.texts, self._tokenizer)
            ):
                if request.stage is Stage.ENDED or time.monotonic() > request.deadline:
                    raise timed_out()
                parts.append(part)
        except Fault as fault:
            self._executor.terminate([request], fault.with_traceback(None))
            return
        except Exception as error:  # noqa: BLE001 (one request must not end the worker)
            # Only the type: the message could quote the text.
            log.error("the tokenizer failed", id=request.id, error=type(error).__name__)
            self._executor.terminate([request], Fault("engine_error", "the tokenizer failed"))
            return
        request.set_sequences(parts)
        if self._accept(request, work):
            self._executor.submit([request])

    def _accept(self, request: Request, work: Work) -> bool:
        request.normalize, request.wants = work.normalize, work.wants
        request.output_bytes = work.output_bytes(len(request.lengths), request.offsets[-1])
        work.texts = []
        if not work.may_truncate and any(request.truncated):
            index = request.truncated.index(True)
            message = f"item {index} is over the model's limit of {self._tokenizer.limit} tokens"
            fault = Fault("too_large", message, index)
        elif request.output_bytes > self._max_reply_bytes:
            fault = Fault(
                "too_large",
                f"the output would take {request.output_bytes} bytes in FP32, and the limit is "
                f"{self._max_reply_bytes} (--max-reply-bytes); send fewer texts at a time",
            )
        else:
            return True
        self._executor.terminate([request], fault)
        return False
