"""A front end in a process of its own."""

import os
import socket
import time

import structlog

from encoderq_worker.app.frontend import LAST_WORDS_S, Frontend, FrontendPlan, Models
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.channel import Channel
from encoderq_worker.core.process import tune_for_serving
from encoderq_worker.core.threads import EXIT_BROKEN, start_thread

log = structlog.get_logger()

_LOOK_EVERY_S = 1.0


def run_frontend(models: Models, end: socket.socket) -> None:
    """Serve the engine's process at the other end of the socket, until that has ended."""
    tune_for_serving()
    channel = Channel(end, "engine")
    if plan := channel.receive():
        frontend = Frontend(plan, models, Broker(plan.config.redis), channel.remote)
        start_thread("watchdog", lambda: _leave_if_frozen(channel, frontend, plan))
        channel.serve(frontend)


def _leave_if_frozen(channel: Channel, frontend: Frontend, plan: FrontendPlan) -> None:
    """Beside a frozen engine we would keep our requests from other workers for ever."""
    silent_s = 0.0
    while silent_s < silence_limit_s(plan.config.lease_s):
        calls = channel.calls
        time.sleep(_LOOK_EVERY_S)
        silent_s = silent_s + _LOOK_EVERY_S if channel.calls == calls else 0
    log.warning("the engine's process is silent, so this front end requeues what it holds")
    for model in plan.engines:
        frontend.stop_claiming(model)
    time.sleep(_LOOK_EVERY_S)
    frontend.close()
    time.sleep(LAST_WORDS_S)
    os._exit(EXIT_BROKEN)


def silence_limit_s(lease_s: float) -> float:
    """How long either side waits for a word from the other. They speak every second or two."""
    return max(lease_s, 5)
