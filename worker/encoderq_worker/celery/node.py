"""The Celery worker that hosts the service, and gives it remote control and signals."""

from typing import Any

from celery import bootsteps, signals
from celery.worker import state

from encoderq.celery import make_app
from encoderq_worker.celery.control import install_commands
from encoderq_worker.service import Service


class _ServiceStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """A step of the consumer, so the service starts only when control commands are heard.

    Such steps stop and start on every reconnect, which the service must not follow.
    """

    requires = ("celery.worker.consumer.control:Control",)

    def __init__(self, consumer: Any, *, service: Service, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._service: Service | None = service

    def start(self, _consumer: Any) -> None:
        if self._service:
            service, self._service = self._service, None
            service.start()


def run_node(service: Service) -> int:
    """Runs until a signal or `celery control shutdown`, and gives the exit status."""
    host = service.host
    app = make_app(
        host.config.redis,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        worker_cancel_long_running_tasks_on_connection_loss=True,
        worker_detect_quorum_queues=False,
    )
    # kombu gets no task message: a malformed one can end a stock worker. With no queue it also
    # leaves alone the `unacked` keys that it shares with other apps.
    app.amqp.TaskConsumer = lambda channel, **options: app.amqp.Consumer(channel, [], **options)
    app.steps["consumer"].add(_ServiceStep)
    install_commands(service)
    signals.setup_logging.connect(_keep_our_logging)

    worker = app.Worker(
        hostname=host.name,
        # CUDA does not survive a fork.
        pool_cls="solo",
        concurrency=1,
        quiet=True,
        redirect_stdouts=False,
        without_mingle=True,
        without_gossip=True,
        service=service,
    )
    try:
        worker.start()
    finally:
        service.stop(drain=state.should_terminate is None)
    return int(worker.exitcode or 0)


def _keep_our_logging(**_options: Any) -> None:
    """Celery configures no logging of its own if this signal has a receiver."""
