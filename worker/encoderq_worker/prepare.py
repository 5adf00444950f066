"""Tokenises requests for the executor."""

import time
from collections.abc import Iterator
from queue import SimpleQueue

import structlog

from encoderq_worker.errors import Fault, timed_out
from encoderq_worker.executor.executor import Executor
from encoderq_worker.models.tokenizer import Tokenizer
from encoderq_worker.request import Request, Stage, TokenIds, Work
from encoderq_worker.threads import start_thread

log = structlog.get_logger()

# Requests up to this size are tokenised together, and at once: a change of thread would cost more.
_SMALL_BYTES = 16_384
# A larger one goes to a thread, and is checked for its end after each chunk.
_CHUNK_CHARS = 262_144
_CHUNK_TEXTS = 1024
_THREADS = 3


class Preparer:
    """Each lane has its own, so that live requests never wait for bulk ones to be tokenised."""

    def __init__(
        self, name: str, tokenizer: Tokenizer, executor: Executor, max_reply_bytes: int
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
                if request.size > _SMALL_BYTES or work.input_ids is not None:
                    self._large.put((request, work))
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
            if self._accept(request, work, tokens[first:end], truncated[first:end]):
                ready.append(request)
            first = end
        if ready:
            self._executor.submit(ready)

    def _prepare_large_ones(self) -> None:
        while True:
            self._prepare_alone(*self._large.get())

    def _prepare_alone(self, request: Request, work: Work) -> None:
        cut = [self._tokenizer.cut(ids) for ids in work.input_ids or []]
        tokens, truncated = [ids for ids, _ in cut], [flag for _, flag in cut]
        try:
            for chunk in _chunks(work.texts):
                if request.stage is Stage.ENDED or time.monotonic() > request.deadline:
                    self._executor.terminate([request], timed_out())
                    return
                more, flags = self._tokenizer.encode(chunk)
                tokens += more
                truncated += flags
        except Exception as error:  # noqa: BLE001 (one request must not end the worker)
            # Only the type: the message could quote the text.
            log.error("the tokenizer failed", id=request.id, error=type(error).__name__)
            self._executor.terminate([request], Fault("engine_error", "the tokenizer failed"))
            return
        if self._accept(request, work, tokens, truncated):
            self._executor.submit([request])

    def _accept(
        self, request: Request, work: Work, tokens: list[TokenIds], truncated: list[bool]
    ) -> bool:
        request.set_tokens(tokens, truncated)
        request.normalize, request.wants_hidden = work.normalize, work.wants_hidden
        request.output_bytes = work.output_bytes(len(tokens), request.offsets[-1])
        work.texts = []
        if not work.may_truncate and any(truncated):
            index = truncated.index(True)
            message = f"item {index} is over the model's limit of {len(tokens[index])} tokens"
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


def _chunks(texts: list[str]) -> Iterator[list[str]]:
    first = chars = 0
    for end, text in enumerate(texts, 1):
        chars += len(text)
        if chars >= _CHUNK_CHARS or end - first == _CHUNK_TEXTS or end == len(texts):
            yield texts[first:end]
            first, chars = end, 0
