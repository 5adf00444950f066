"""A front end in a process of its own."""

import time

from encoderq_worker.app.frontend import Frontend
from encoderq_worker.app.pipelines import Models
from encoderq_worker.broker.connection import Broker
from encoderq_worker.core.channel import Channel
from encoderq_worker.core.fork_server import Sockets
from encoderq_worker.core.inbox import ChannelSelector
from encoderq_worker.core.process import tune_for_serving
from encoderq_worker.core.threads import die, start_thread

_LOOK_EVERY_S = 1.0


def run_frontend(models: Models, ends: Sockets) -> None:
    """Serve the engine's process at the other end of the sockets, until that has ended.

    Requests and outputs have a channel of their own, which the result writers read. The other is
    read by this thread, so that we report while they wait for Redis.
    """
    control, data = (Channel(end, "engine") for end in ends)
    if plan := control.receive():
        tune_for_serving(plan.lanes.get("bulk", 1))
        selector, broker = ChannelSelector(), Broker(plan.config.redis)
        frontend = Frontend(
            plan, models, broker, control.remote, data.remote, new_inbox=selector.new_inbox
        )
        selector.add(data, frontend)
        start_thread("watchdog", lambda: _die_if_silent(control, plan.config.lease_s))
        control.serve(frontend)


def _die_if_silent(control: Channel, lease_s: float) -> None:
    """Beside a frozen engine we would renew our leases for ever."""
    silent_s = 0.0
    while silent_s < silence_limit_s(lease_s):
        calls = control.calls
        time.sleep(_LOOK_EVERY_S)
        silent_s = silent_s + _LOOK_EVERY_S if control.calls == calls else 0
    die("the engine's process is silent")


def silence_limit_s(lease_s: float) -> float:
    """How long either side waits for a word from the other. They speak every second or two."""
    return max(lease_s, 5)
