"""The Celery node that hosts the worker, and gives it remote control and signals."""

import logging
import os
import threading
import warnings
from typing import Any

from celery import bootsteps, signals
from celery.apps import worker as program
from celery.exceptions import SecurityWarning
from celery.worker import heartbeat, state

from encoderq.celery.connections import App
from encoderq.connection_classes import deadline
from encoderq.retries import moment
from encoderq_worker.app.celery_node.control import Inspection, install_control
from encoderq_worker.app.celery_node.events import Events
from encoderq_worker.app.frontend import LAST_WORDS_S
from encoderq_worker.app.worker import Worker
from encoderq_worker.core.errors import StartupError
from encoderq_worker.core.threads import start_thread
from encoderq_worker.engine.request import Stage

_LOOK_FOR_SIGNAL_S = 0.25
_CELERYS_TURN_S = 2.5


class _WorkerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Starts the worker as a step of Celery's consumer, so only once control commands are heard.

    Such steps stop and start on every reconnect, which the service must not follow.
    """

    requires = ("celery.worker.consumer.control:Control",)

    def __init__(self, consumer: Any, *, worker: Worker, events: Events, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._worker = worker
        self._events = events
        self._has_started = False

    def start(self, consumer: Any) -> None:
        hub = consumer.hub

        def after_first_tick() -> None:
            hub.on_tick.discard(after_first_tick)
            hub.call_soon(self._start_worker, consumer)

        # kombu subscribes to control commands in the event loop's first tick.
        hub.on_tick.add(after_first_tick)

    def _start_worker(self, consumer: Any) -> None:
        if self._has_started:
            return
        self._has_started = True
        # On from the start: Flower switches events on only every few seconds.
        consumer.event_dispatcher.groups.add("task")
        self._events.is_enabled = lambda: (
            "task" in getattr(consumer.event_dispatcher, "groups", ["task"])
        )
        start_thread("events", self._events.run)
        try:
            self._worker.start(on_idle=_shut_down)
        except StartupError as error:
            raise SystemExit(f"Error: {error}") from None


class _Running:
    """Stands in for the set whose size Celery's own heartbeat reports as `active`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __len__(self) -> int:
        # The heartbeat reads this next, as `processed`.
        state.all_total_count[0] = self._worker.totals.counts.endings.total()
        held = (report.held for report in self._worker.frontends.reports())
        return sum(each[model, Stage.RUNNING] for each in held for model in self._worker.specs)


class _Shutdown:
    """Stops the worker once. Celery's thread may be stuck on a Redis that is away or silent."""

    def __init__(self, worker: Worker, events: Events) -> None:
        self._worker = worker
        self._events = events
        self._once = threading.Lock()
        self._has_begun = threading.Event()

    def run(self) -> None:
        with self._once:
            if not self._has_begun.is_set():
                self._has_begun.set()
                self._worker.stop(drain=state.should_terminate is None)
                with deadline(moment(LAST_WORDS_S)):
                    self._events.send()

    def watch(self) -> None:
        """After a signal, ends the process if Celery does not."""
        while state.should_stop is None and state.should_terminate is None:
            if self._has_begun.wait(_LOOK_FOR_SIGNAL_S):
                return
        if not self._has_begun.wait(_CELERYS_TURN_S):
            self.run()
            logging.shutdown()
            os._exit(int(state.should_terminate or 0))


def run_node(worker: Worker) -> int:
    """Runs until a signal or `celery control shutdown`, and gives the exit status."""
    app = App(
        worker.broker.target,
        worker.broker.target,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        worker_cancel_long_running_tasks_on_connection_loss=True,
        worker_detect_quorum_queues=False,
    )
    # kombu gets no task message: a malformed one can end a stock worker. With no queue it also
    # leaves alone the `unacked` keys that it shares with other apps.
    app.amqp.TaskConsumer = lambda channel, **options: app.amqp.Consumer(channel, [], **options)
    app.steps["consumer"].add(_WorkerStep)
    install_control(worker.broker)
    Inspection(worker).install()
    heartbeat.active_requests = _Running(worker)
    events = Events(worker, app)
    # Its advice is for tasks that run code, and names a flag that we do not have.
    warnings.simplefilter("ignore", SecurityWarning)
    signals.setup_logging.connect(_keep_our_logging)
    # Celery would print lines that are not JSON, and on SIGHUP would start the program again.
    program.safe_say = program.install_worker_restart_handler = lambda *_, **__: None

    celery_worker = app.Worker(
        hostname=worker.name,
        # CUDA does not survive a fork.
        pool_cls="solo",
        concurrency=1,
        quiet=True,
        redirect_stdouts=False,
        without_mingle=True,
        without_gossip=True,
        worker=worker,
        events=events,
        task_events=False,
    )
    shutdown = _Shutdown(worker, events)
    start_thread("shutdown", shutdown.watch)
    try:
        celery_worker.start()
    finally:
        shutdown.run()
    return int(celery_worker.exitcode or 0)


def _shut_down() -> None:
    state.should_stop = 0


def _keep_our_logging(**_options: Any) -> None:
    """Celery configures no logging of its own if this signal has a receiver."""
