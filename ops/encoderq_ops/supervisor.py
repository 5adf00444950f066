"""Runs one worker process for each GPU. Importing this needs the worker's packages."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence

import structlog

from encoderq_worker import WorkerConfig
from encoderq_worker.backends import devices
from encoderq_worker.core.process import USABLE_CORES, default_frontends

log = structlog.get_logger()

_LOOK_EVERY_S = 0.2
_RESTART_AFTER_S = 2.0
# Of a worker that refused its flags, its model or its Redis. At its first start, that ends them
# all. Later it is more likely an outage, which is no reason to stop the others.
_REFUSALS = (1, 2)


def one_for_each_gpu(config: WorkerConfig, arguments: Sequence[str]) -> list[list[str]]:
    """The same command for each, with later flags for its GPUs, name, port and share of cores."""
    commands = []
    gpus = devices.groups(devices.visible_gpus(), config.gpu, config.tensor_parallel_size)
    for number, gpu in enumerate(gpus):
        own = ",".join(each.uuid for each in (gpu, *gpu.peers))
        command = [sys.executable, "-m", "encoderq_ops", *arguments, "--gpu", own]
        if config.name:
            node, at, host = config.name.partition("@")
            command += ["--name", f"{node}-gpu{gpu.index}{at}{host}"]
        if config.metrics_port:
            command += ["--metrics-port", str(config.metrics_port + number)]
        if config.frontends is None and len(gpus) > 1:
            command += ["--frontends", str(default_frontends(USABLE_CORES // len(gpus)))]
        commands.append(command)
    return commands


class Supervisor:
    """Starts again any worker that breaks, and passes signals on."""

    def __init__(self, commands: list[list[str]]) -> None:
        self._commands = commands
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._start_at: dict[int, float] = {}
        self._has_broken: set[int] = set()
        self._is_stopping = False

    def run(self) -> int:
        """Gives the exit status."""
        for how in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(how, self._stop)
        for number in range(len(self._commands)):
            self._start(number)
        status = 0
        while self._running or self._start_at:
            time.sleep(_LOOK_EVERY_S)
            for number, moment in list(self._start_at.items()):
                if self._is_stopping or time.monotonic() >= moment:
                    del self._start_at[number]
                    self._start(number)
            for number, child in list(self._running.items()):
                if (code := child.poll()) is None:
                    continue
                del self._running[number]
                if self._is_stopping or code == 0:
                    continue
                if code in _REFUSALS and number not in self._has_broken:
                    status = code
                    self._stop(signal.SIGTERM)
                else:
                    log.warning("a worker broke, and starts again", pid=child.pid, status=code)
                    self._has_broken.add(number)
                    self._start_at[number] = time.monotonic() + _RESTART_AFTER_S
        return status

    def _start(self, number: int) -> None:
        if not self._is_stopping:
            # In a session of its own, or Ctrl-C would reach it twice, which means "do not drain".
            self._running[number] = subprocess.Popen(self._commands[number], start_new_session=True)

    def _stop(self, how: int, _frame: object = None) -> None:
        self._is_stopping = True
        for child in self._running.values():
            child.send_signal(signal.SIGTERM if how == signal.SIGHUP else how)
