"""The front end's side of a model's engine. Only plain data passes between the two."""

import threading
import time
from collections.abc import Callable, Container, Iterable
from typing import Protocol

from encoderq.keys import LANES
from encoderq_worker.core.errors import RequestFailure
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.engine.core import EngineInfo
from encoderq_worker.engine.request import EngineOutput, EngineRequest, Progress, Stage
from encoderq_worker.frontend.groups import Group, form_groups, join, split
from encoderq_worker.frontend.request import Request

#: A request with the engine's input for it, or with why it has none.
Prepared = tuple[Request, EngineRequest | RequestFailure]
#: A model's name, and its `EngineInfo.number`.
EngineName = tuple[str, int]


class Engines(Protocol):
    """The worker's engines, which may be in another process. No call waits."""

    def submit(self, engine: EngineName, requests: list[EngineRequest]) -> None: ...

    def terminate(
        self, engine: EngineName, keys: Container[int], reason: RequestFailure
    ) -> None: ...


class EngineClient:
    """Submits requests to the engine, and puts each in `ended` exactly once, however it ends.

    The engine takes a group for one request. So if a member is aborted, or the engine fails on it,
    the whole group ends there, and the other members are submitted again, each alone.
    """

    def __init__(
        self,
        engines: Engines,
        model: str,
        info: EngineInfo,
        new_inbox: Callable[[], Inbox[list[Request]]] = Inbox,
    ) -> None:
        self._engines = engines
        self._name = model, info.number
        self.info = info
        #: For each lane, the requests that wait for their reply to be written.
        self.ended = {lane: new_inbox() for lane in LANES}
        self._submitted: dict[int, Group] = {}
        self._aborted: dict[Request, RequestFailure] = {}
        # A cancel can come while its request is being tokenised.
        self._lock = threading.Lock()

    def submit(self, prepared: list[Prepared]) -> None:
        """Hand one lane's requests over, unless they have ended or have nothing to run."""
        members: Group = []
        with self._lock:
            for request, made in prepared:
                if isinstance(made, RequestFailure):
                    self._end_early([request], made)
                elif not made.lengths:
                    self._end_early([request], None)
                elif not request.has_ended:
                    members.append((request, made))
            self._submit(form_groups(members, self.info))

    def abort(self, requests: list[Request], reason: RequestFailure) -> None:
        """End requests wherever they are. It does nothing to one that has ended."""
        with self._lock:
            submitted = [x for x in requests if x.group_key is not None and not x.has_ended]
            self._aborted.update(dict.fromkeys(submitted, reason))
            keys = {each.group_key for each in submitted if each.group_key is not None}
            self._engines.terminate(self._name, keys, reason)
            self._end_early([each for each in requests if each.group_key is None], reason)

    def process_outputs(self, outputs: list[EngineOutput]) -> None:
        ended: list[Request] = []
        again: list[Group] = []
        with self._lock:
            for output in outputs:
                group, failure = self._submitted.pop(output.key, None), output.failure
                if group is None:  # it is from an earlier engine of this name
                    continue
                is_final = len(group) == 1 or not failure or failure.code == "timed_out"
                for member, its_output in zip(group, split(group, output), strict=True):
                    request, earlier = member[0], member[0].output
                    reason = self._aborted.pop(request, None) if self._aborted else None
                    # What the engine must still do for it, if anything.
                    following, request.output = None if is_final else member[1], its_output
                    if member[1].audio_features and request.params and not failure:
                        following = request.params.next_round(member[1], its_output)
                        request.output = _after(earlier, its_output)
                    if following and not reason:
                        again.append([(request, following)])
                    else:
                        request.end(reason if following else failure)
                        ended.append(request)
            self._submit(again)
        self._put(ended)

    def _submit(self, groups: Iterable[Group]) -> None:
        inputs = []
        for group in groups:
            inputs.append(made := join(group))
            self._submitted[made.key] = group
            for request, _ in group:
                request.group_key = made.key
        if inputs:
            self._engines.submit(self._name, inputs)

    def _end_early(self, requests: Iterable[Request], reason: RequestFailure | None) -> None:
        ended = [request for request in requests if not request.has_ended]
        for request in ended:
            request.output = EngineOutput(request.key, reason, [], {}, ended_at=time.monotonic())
            request.end(reason)
        self._put(ended)

    def _put(self, ended: list[Request]) -> None:
        for lane, inbox in self.ended.items():
            if its := [request for request in ended if request.lane == lane]:
                inbox.put(its)


def _after(earlier: EngineOutput, output: EngineOutput) -> EngineOutput:
    """A round's output, with the tokens and the times of all rounds so far."""
    if not earlier.lengths:
        return output
    lengths, times = earlier.lengths + output.lengths, (earlier.submitted_at, earlier.started_at)
    return EngineOutput(output.key, None, lengths, output.parts, *times, output.ended_at)


def progress_of(request: Request, in_engine: Progress) -> tuple[Stage, float]:
    """A request's stage, and when it was first launched, or 0."""
    if request.has_ended:
        return Stage.ENDED, request.output.started_at
    key = request.key if request.group_key is None else request.group_key
    return in_engine.get(key, (Stage.PREPARING, 0.0))
