"""Commits one lane's outcomes, a batch at a time."""

from collections.abc import Callable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any

import structlog

from encoderq import keys
from encoderq_worker.errors import Fault, timed_out
from encoderq_worker.queue.door import Door, Outcome
from encoderq_worker.queue.host import Host
from encoderq_worker.request import Request

log = structlog.get_logger()

# The verdicts of commit.lua.
LOST, WRITTEN, LATE = range(3)
# Redis does nothing else during a call, so each is kept short.
_OUTCOMES_A_CALL = 512
_BYTES_A_CALL = 4 << 20


class Finisher:
    def __init__(
        self,
        host: Host,
        doors: Mapping[str, Door],
        release: Callable[[list[Request], list[Request]], None],
    ) -> None:
        """`release` gets the requests that we are done with, and those of them that we answered."""
        self._link = host.link
        self._doors = doors
        self._release = release
        self._script = host.link.script("commit")
        self._settings = [keys.GROUP, max(round(host.config.result_ttl * 1000), 1)]
        self._ended: SimpleQueue[list[Request]] = SimpleQueue()

    def put(self, requests: list[Request]) -> None:
        self._ended.put(requests)

    def run(self) -> None:
        while True:
            requests = self._ended.get()
            for _ in range(self._ended.qsize()):
                requests = requests + self._ended.get()
            for call in self._calls(requests):
                self._commit(call)

    def _calls(self, requests: list[Request]) -> Iterator[dict[Request, Outcome]]:
        call: dict[Request, Outcome] = {}
        size = 0
        for request in requests:
            call[request] = outcome = self._outcome(request)
            size += len(outcome.body)
            if len(call) == _OUTCOMES_A_CALL or size >= _BYTES_A_CALL:
                yield call
                call, size = {}, 0
        if call:
            yield call

    def _outcome(self, request: Request) -> Outcome:
        if request.set_aside:
            log.warning("an entry is set aside", entry=request.origin, why=request.set_aside)
        if not request.id:
            return Outcome("none")
        door = self._doors[request.origin.stream]
        try:
            return door.outcome(request)
        except Exception:
            log.exception("a result could not be encoded", id=request.id)
            request.end(Fault("engine_error", "the worker failed to encode the result"))
            return door.outcome(request)

    def _commit(self, call: dict[Request, Outcome]) -> None:
        arguments: list[Any] = self._settings.copy()
        for request, outcome in call.items():
            arguments += (*request.origin, *outcome, request.set_aside)
        verdicts = self._link.persist(lambda: self._script([keys.DEAD], arguments))

        done, answered, late = [], [], []
        for request, verdict in zip(call, verdicts, strict=True):
            if verdict == LATE:
                request.end(timed_out())
                late.append(request)
                continue
            done.append(request)
            if verdict == WRITTEN:
                answered.append(request)
        self._release(done, answered)
        if late:
            self.put(late)
