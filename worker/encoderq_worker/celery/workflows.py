"""Sends what follows a task: its callbacks or errbacks, its chain's next step, its chord's body.

The task's entry stays in Redis until this is done, so each of them is sent at least once.
"""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import redis
import structlog
from celery import Celery
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from encoderq_worker.celery.canvas_app import unless_refused
from encoderq_worker.celery.envelope import Envelope
from encoderq_worker.celery.states import RESULTS, decode_state
from encoderq_worker.queue.link import Link
from encoderq_worker.request import Request
from encoderq_worker.threads import Stopped

log = structlog.get_logger()

_LOOK_AGAIN_S = 0.5


class Workflows:
    """Each lane has its own, with a thread, since a step costs as much as many requests."""

    def __init__(self, app: Celery, link: Link) -> None:
        self._app = app
        self._link = link
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def follow(self, request: Request, body: bytes | None, done: Callable[[], None]) -> None:
        self._chores.put(partial(self._follow, request, body, done))

    def run(self) -> None:
        while True:
            self._chores.get()()

    def _follow(self, request: Request, body: bytes | None, done: Callable[[], None]) -> None:
        envelope: Envelope = request.context
        context = Context(
            envelope.workflow,
            id=request.id,
            group=envelope.group,
            group_index=envelope.group_index,
            root_id=envelope.root_id or request.id,
        )
        persist: Callable[..., Any] = partial(unless_refused, self._link)
        try:
            state, value = persist(lambda: self._stored(request.id, body))
            persist(lambda: self._send_steps(context, state, value))
            is_settled = persist(lambda: self._return_to_chords(context, state, value))
        except Stopped:
            raise
        except Exception as error:  # noqa: BLE001 (a malformed signature must not end the worker)
            # Only the type: the message could quote the signature's arguments.
            request.set_aside = f"its workflow could not go on ({type(error).__name__})"
            is_settled = True
        if is_settled:
            envelope.is_continued = True
            done()
            return
        # Only the chords are left to do.
        workflow = envelope.workflow or {}
        for sent in ("callbacks", "errbacks", *(["chain"] if state == "SUCCESS" else [])):
            workflow.pop(sent, None)
        timer = threading.Timer(_LOOK_AGAIN_S, self.follow, (request, body, done))
        timer.daemon = True
        timer.start()

    def _stored(self, task_id: str, body: bytes | None) -> tuple[str, Any]:
        backend = self._app.backend
        if (stored := body or backend.client.get(RESULTS + task_id)) is None:
            # Its producer has read the state and removed it.
            return "REVOKED", TaskRevokedError("revoked")
        meta = decode_state(stored)
        if meta["status"] == "SUCCESS":
            return "SUCCESS", meta["result"]
        return meta["status"], backend.exception_to_python(meta["result"])

    def _send_steps(self, context: Context, state: str, value: Any) -> None:
        if state == "FAILURE":
            self._app.backend._call_task_errbacks(context, value, None)
        if state != "SUCCESS":
            return
        steps: list[tuple[Any, dict[str, Any]]] = [
            (callback, {}) for callback in context.callbacks or []
        ]
        if context.chain:
            steps.append((context.chain[-1], {"chain": context.chain[:-1]}))
        for step, options in steps:
            try:
                self._app.signature(step).apply_async(
                    (value,), parent_id=context.id, root_id=context.root_id, **options
                )
            except (Stopped, redis.RedisError):
                raise
            except Exception as error:
                cause = RuntimeError(f"a step could not be sent ({type(error).__name__})")
                self._app.backend._fail_chain(context.chain if options else None, cause)
                raise

    def _return_to_chords(self, context: Context, state: str, value: Any) -> bool:
        """Gives whether every chord that this completes has had its body sent, or has failed."""
        backend, groups = self._app.backend, []
        if context.chord:
            backend.on_chord_part_return(context, state, value)
            groups.append(context.group)
        if state != "SUCCESS" and context.chain:
            # Also after a revoke, unlike stock Celery, where a chord of chains then waits for ever.
            backend._fail_chain(context.chain, value, state=state)
            steps = [step.get("options", {}) for step in context.chain]
            groups += [options.get("group_id") for options in steps if "chord" in options]
        return not any(self._is_stuck(group) for group in groups if group)

    def _is_stuck(self, group: str) -> bool:
        """The worker that claimed a complete chord may have died before it sent the body."""
        key = partial(self._app.backend.get_key_for_group, group)
        reads = self._app.backend.client.pipeline()
        returned, (size, more) = reads.zcard(key(".j")).mget(key(".s"), key(".t")).execute()
        return size is not None and bool(returned == int(size) + int(more or 0))
