"""Tokenises requests for the executor."""

import time
from queue import SimpleQueue
from typing import Any

import structlog

from encoderq_worker.core.errors import RequestFailure, timed_out
from encoderq_worker.core.threads import start_thread
from encoderq_worker.engine.base import BaseExecutor
from encoderq_worker.engine.request import Request, Stage, TaskParams
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.sequences import of_texts

log = structlog.get_logger()

# Requests up to this size are tokenised together, and at once: a change of thread would cost more.
_SMALL_BYTES = 16_384
# A larger one goes to a thread, and is checked for its end after each share of its texts.
_THREADS = 3


class Preprocessor:
    """Each lane has its own, so that live requests never wait for bulk ones to be tokenised."""

    def __init__(
        self, name: str, tokenizer: Tokenizer, executor: BaseExecutor[Any], max_reply_bytes: int
    ) -> None:
        self._tokenizer = tokenizer
        self._executor = executor
        self._max_reply_bytes = max_reply_bytes
        self._large: SimpleQueue[tuple[Request, TaskParams]] = SimpleQueue()
        for number in range(_THREADS):
            start_thread(f"{name}.prepare.{number}", self._prepare_large_ones)

    def prepare(self, requests: list[Request]) -> None:
        small = []
        for request in requests:
            if params := request.params:
                if request.size > _SMALL_BYTES or (params.tokenize and params.is_slow):
                    self._large.put((request, params))
                elif params.tokenize:
                    self._prepare_alone(request, params)
                else:
                    small.append((request, params))
        try:
            tokens, truncated = self._tokenizer.encode(
                [t for _, params in small for t in params.texts]
            )
        except Exception:  # noqa: BLE001 (tried again one by one, which finds the request at fault)
            for pair in small:
                self._large.put(pair)
            return
        ready, first = [], 0
        for request, params in small:
            end = first + len(params.texts)
            request.set_tokens(tokens[first:end], truncated[first:end])
            if self._accept(request, params):
                ready.append(request)
            first = end
        if ready:
            self._executor.submit(ready)

    def _prepare_large_ones(self) -> None:
        while True:
            self._prepare_alone(*self._large.get())

    def _prepare_alone(self, request: Request, params: TaskParams) -> None:
        # The texts are not kept for as long as the request is.
        tokenize, params.tokenize = params.tokenize, None
        parts = []
        try:
            for part in (
                tokenize(self._tokenizer) if tokenize else of_texts(params.texts, self._tokenizer)
            ):
                if request.stage is Stage.ENDED or time.monotonic() > request.deadline:
                    raise timed_out()
                parts.append(part)
        except RequestFailure as failure:
            self._executor.terminate([request], failure.with_traceback(None))
            return
        except Exception as error:  # noqa: BLE001 (one request must not end the worker)
            # Only the type: the message could quote the text.
            log.error("the tokenizer failed", id=request.id, error=type(error).__name__)
            self._executor.terminate(
                [request], RequestFailure("engine_error", "the tokenizer failed")
            )
            return
        request.set_sequences(parts)
        if self._accept(request, params):
            self._executor.submit([request])

    def _accept(self, request: Request, params: TaskParams) -> bool:
        request.normalize, request.wants = params.normalize, params.wants
        request.output_bytes = params.output_bytes(len(request.lengths), request.offsets[-1])
        params.texts = []
        if not params.may_truncate and any(request.truncated):
            index = request.truncated.index(True)
            message = f"item {index} is over the model's limit of {self._tokenizer.limit} tokens"
            failure = RequestFailure("too_large", message, index)
        elif request.output_bytes > self._max_reply_bytes:
            failure = RequestFailure(
                "too_large",
                f"the output would take {request.output_bytes} bytes in FP32, and the limit is "
                f"{self._max_reply_bytes} (--max-reply-bytes); send fewer texts at a time",
            )
        else:
            return True
        self._executor.terminate([request], failure)
        return False
