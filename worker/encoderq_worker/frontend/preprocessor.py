"""Tokenises requests, and makes the engine's input of each."""

import time
from collections.abc import Iterator
from queue import SimpleQueue

import structlog

from encoderq_worker.core.errors import RequestFailure, output_too_large, timed_out
from encoderq_worker.frontend.engine_client import Prepared
from encoderq_worker.frontend.request import Request
from encoderq_worker.models.tokenization.tokenizer import Tokenizer
from encoderq_worker.tasks.base import TaskParams
from encoderq_worker.tasks.sequences import Sequences

log = structlog.get_logger()

# Requests up to this size are tokenised together, and at once: a change of thread would cost more.
_SMALL_BYTES = 16_384


class Preprocessor:
    """Tokenises one lane's requests, so that live ones never wait for bulk ones."""

    def __init__(self, tokenizer: Tokenizer, max_reply_bytes: int) -> None:
        self._tokenizer = tokenizer
        self._max_reply_bytes = max_reply_bytes
        self._large: SimpleQueue[tuple[Request, TaskParams] | None] = SimpleQueue()

    def tokenize(self, requests: list[Request]) -> Iterator[list[Prepared]]:
        """Give the small requests as they are done, and leave the rest to `tokenize_large`."""
        plain = []
        for request in requests:
            if params := request.params:
                if request.size > _SMALL_BYTES or params.is_slow:
                    self._large.put((request, params))
                elif params.is_plain:
                    plain.append((request, params))
                else:
                    yield [self._tokenize_alone(request, params)]
        if plain:
            yield self._tokenize_together(plain)

    def tokenize_large(self) -> list[Prepared]:
        """Wait for a large request, and tokenise it. Several threads may call this."""
        if large := self._large.get():
            return [self._tokenize_alone(*large)]
        self._large.put(None)
        return []

    def close(self) -> None:
        """Have `tokenize_large` give nothing, in every thread, once no request is left."""
        self._large.put(None)

    def _tokenize_together(self, plain: list[tuple[Request, TaskParams]]) -> list[Prepared]:
        try:
            tokens, truncated = self._tokenizer.encode([t for _, x in plain for t in x.texts])
        except Exception:  # noqa: BLE001 (tried again one by one, which finds the request at fault)
            return [self._tokenize_alone(*pair) for pair in plain]
        prepared, first = [], 0
        for request, params in plain:
            end = first + len(params.texts)
            sequences = Sequences(tokens[first:end], truncated[first:end])
            prepared.append(self._prepare(request, params, sequences))
            first = end
        return prepared

    def _tokenize_alone(self, request: Request, params: TaskParams) -> Prepared:
        parts = []
        try:
            for part in params.tokenize(self._tokenizer):
                if request.has_ended or time.monotonic() > request.deadline:
                    raise timed_out()
                parts.append(part)
        except RequestFailure as failure:
            return request, failure.with_traceback(None)
        except Exception as error:  # noqa: BLE001 (one request must not end the worker)
            # Only the type: the message could quote the text.
            log.error("the tokenizer failed", id=request.id, error=type(error).__name__)
            return request, RequestFailure("engine_error", "the tokenizer failed")
        return self._prepare(request, params, Sequences.join(parts))

    def _prepare(self, request: Request, params: TaskParams, sequences: Sequences) -> Prepared:
        tokenizer = self._tokenizer
        if not params.may_truncate and any(sequences.truncated):
            index = sequences.truncated.index(True)
            limit = sequences.limit or tokenizer.limit
            message = f"item {index} is over the model's limit of {limit} tokens"
            return request, RequestFailure("too_large", message, index)
        try:
            made = params.engine_request(
                sequences, tokenizer, request.key, request.lane, request.deadline, request.share
            )
        except RequestFailure as failure:
            return request, failure.with_traceback(None)
        if made.output_bytes > self._max_reply_bytes:
            return request, output_too_large(made.output_bytes, self._max_reply_bytes)
        return request, made
