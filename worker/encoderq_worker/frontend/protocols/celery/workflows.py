"""Sends what follows a task: its callbacks or errbacks, its chain's next step, its chord's body.

The task's entry stays in Redis until this is done, so each of them is sent at least once. All the
tasks that have ended go through each stage together, so that a distant Redis costs few round trips.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.inbox import Inbox
from encoderq_worker.core.threads import Stopped
from encoderq_worker.frontend.protocols.celery.canvas_app import CanvasApp, unless_refused
from encoderq_worker.frontend.protocols.celery.chords import COUNTED, ChordPart, Chords
from encoderq_worker.frontend.protocols.celery.envelope import Envelope
from encoderq_worker.frontend.protocols.celery.outbox import Message
from encoderq_worker.frontend.protocols.celery.states import RESULTS, decode_state
from encoderq_worker.frontend.request import Request

_LOOK_AGAIN_S = 0.5


@dataclass(slots=True)
class _Ended:
    """A task whose workflow is to go on."""

    request: Request
    body: bytes | None
    context: Context
    #: Empty if it could not be read.
    state: str = ""
    value: Any = None
    #: Whether its chord needs Celery's own, slower handling.
    leaves_chord_to_celery: bool = False
    has_claimed_chord: bool = False


class _Step(NamedTuple):
    """A signature's messages, and what to do if they cannot be sent."""

    messages: list[Message]
    fail: Callable[[Exception], None]


class Workflows:
    """Continues one lane's workflows, on its own thread: a step costs as much as many requests.

    A task passes the writer twice: once to store its result, and after this to delete its entry.
    """

    def __init__(self, app: CanvasApp, broker: Broker, ended: Inbox[list[Request]]) -> None:
        self._ended = ended
        self._app = app
        self._chords = Chords(app, broker)
        self._retry_forever: Callable[..., Any] = partial(unless_refused, broker)
        self._inbox = Inbox[dict[Request, bytes | None]]()

    def follow(self, bodies: dict[Request, bytes | None]) -> None:
        """Take tasks whose results are stored. A body is None if another was stored before."""
        self._inbox.put(bodies)

    def run(self, closed: threading.Event) -> None:
        self._app.connect()
        while not closed.is_set():
            bodies = {x: body for each in self._inbox.take(None) for x, body in each.items()}
            self._follow([_Ended(each, body, _context(each)) for each, body in bodies.items()])

    def _follow(self, tasks: list[_Ended]) -> None:
        for task in tasks:
            with _dead_lettering(task):
                task.state, task.value = self._retry_forever(partial(self._stored, task))
        readable = [task for task in tasks if task.state]
        steps = [step for task in readable for step in self._next_steps(task)]
        self._send(steps + self._chord_bodies(readable))
        if claimed := [task.context.group for task in readable if task.has_claimed_chord]:
            self._retry_forever(partial(self._chords.close, claimed))

        unsettled = {}
        for task in readable:
            with _dead_lettering(task):
                if not self._retry_forever(partial(self._finish_through_celery, task)):
                    unsettled[task.request] = task.body
                    _keep_only_chords(task)
        settled = [task.request for task in tasks if task.request not in unsettled]
        for request in settled:
            request.envelope.is_continued = True
        self._ended.put(settled)
        if unsettled:
            timer = threading.Timer(_LOOK_AGAIN_S, self.follow, [unsettled])
            timer.daemon = True
            timer.start()

    def _stored(self, task: _Ended) -> tuple[str, Any]:
        backend = self._app.backend
        if (stored := task.body or backend.client.get(RESULTS + task.request.id)) is None:
            # Its producer has read the state and removed it.
            return "REVOKED", TaskRevokedError("revoked")
        meta = decode_state(stored)
        if meta["status"] == "SUCCESS":
            return "SUCCESS", meta["result"]
        return meta["status"], backend.exception_to_python(meta["result"])

    def _next_steps(self, task: _Ended) -> Iterator[_Step]:
        context, backend = task.context, self._app.backend

        def send(step: Any, **options: Any) -> None:
            self._app.signature(step).apply_async(
                (task.value,), parent_id=context.id, root_id=context.root_id, **options
            )

        def fail(chain: Any, error: Exception) -> None:
            with _dead_lettering(task):
                cause = RuntimeError(f"a step could not be sent ({type(error).__name__})")
                self._retry_forever(lambda: backend._fail_chain(chain, cause))
                raise error

        if task.state == "FAILURE":
            errbacks = partial(backend._call_task_errbacks, context, task.value, None)
            yield self._collect(errbacks, partial(fail, None))
        if task.state == "SUCCESS":
            for callback in context.callbacks or []:
                yield self._collect(partial(send, callback), partial(fail, None))
            if chain := context.chain:
                yield self._collect(
                    partial(send, chain[-1], chain=chain[:-1]), partial(fail, chain)
                )

    def _chord_bodies(self, tasks: list[_Ended]) -> list[_Step]:
        """Counts the tasks towards their chords, and gives the body of each that is complete."""

        def send(task: _Ended, parts: list[bytes]) -> None:
            self._app.signature(task.context.chord).delay(self._chords.values(parts))

        def fail(task: _Ended, _error: Exception) -> None:
            # Celery meets the same error, and fails the chord as it should be failed.
            task.has_claimed_chord, task.leaves_chord_to_celery = False, True
            self._retry_forever(partial(self._chords.give_up_claim, task.context.group))

        members, rows, bodies = [], [], []
        for task in tasks:
            if task.context.chord and task.context.group:
                with _dead_lettering(task):
                    rows.append(self._chords.row(ChordPart(task.context, task.state, task.value)))
                    members.append(task)
        for task, verdict in zip(members, self._chords.count(rows), strict=True):
            if isinstance(verdict, list):
                task.has_claimed_chord = True
                bodies.append(self._collect(partial(send, task, verdict), partial(fail, task)))
            else:
                task.leaves_chord_to_celery = verdict != COUNTED
        return bodies

    def _collect(self, send: Callable[[], object], fail: Callable[[Exception], None]) -> _Step:
        def messages() -> list[Message]:
            with self._app.outbox.collecting() as collected:
                send()
            return collected

        try:
            return _Step(self._retry_forever(messages), fail)
        except Stopped:
            raise
        except Exception as error:  # noqa: BLE001 (a malformed signature must not end the worker)
            fail(error)
            return _Step([], fail)

    def _send(self, steps: list[_Step]) -> None:
        errors = iter(self._app.outbox.send([each for step in steps for each in step.messages]))
        for step in steps:
            if refusals := [error for _ in step.messages if (error := next(errors))]:
                step.fail(refusals[0])

    def _finish_through_celery(self, task: _Ended) -> bool:
        """Gives whether every chord that this completes has had its body sent, or has failed."""
        backend, context, groups = self._app.backend, task.context, []
        if task.leaves_chord_to_celery:
            backend.on_chord_part_return(context, task.state, task.value)
            groups.append(context.group)
        if task.state != "SUCCESS" and context.chain:
            # Also after a revoke, unlike stock Celery, where a chord of chains then waits for ever.
            backend._fail_chain(context.chain, task.value, state=task.state)
            steps = [step.get("options", {}) for step in context.chain]
            groups += [options.get("group_id") for options in steps if "chord" in options]
        return not any(self._chords.is_stuck(group) for group in groups if group)


def _context(request: Request) -> Context:
    envelope: Envelope = request.envelope
    return Context(
        envelope.workflow,
        id=request.id,
        group=envelope.group,
        group_index=envelope.group_index,
        root_id=envelope.root_id or request.id,
    )


def _keep_only_chords(task: _Ended) -> None:
    workflow = task.request.envelope.workflow or {}
    for sent in ("callbacks", "errbacks", *(["chain"] if task.state == "SUCCESS" else [])):
        workflow.pop(sent, None)


@contextmanager
def _dead_lettering(task: _Ended) -> Iterator[None]:
    """An error ends that task's workflow, and no other."""
    try:
        yield
    except Stopped:
        raise
    except Exception as error:  # noqa: BLE001 (a malformed signature must not end the worker)
        # Only the type: the message could quote the signature's arguments.
        task.request.dead_letter = f"its workflow could not go on ({type(error).__name__})"
