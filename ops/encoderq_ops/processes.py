"""A private Redis and a worker as child processes, for the demo, benchmarks and tests."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType

import redis
from typing_extensions import Self

from encoderq import EncoderqError
from encoderq.connection import connect
from encoderq.presence import live_workers

_POLL_S = 0.02
_STOP_S = 20.0


class ProcessFailed(EncoderqError):
    """A child could not be started, or ended before it was ready."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Child:
    """A process that starts on entry and stops on exit. Its output goes to the file `log`."""

    def __init__(
        self, command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self._command = command
        self._environment = environment
        self.log = log
        self.process: subprocess.Popen[bytes]

    def start(self) -> None:
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=self._environment,
            )

    def wait_until_ready(self, timeout_s: float = 900) -> None:
        give_up = time.monotonic() + timeout_s
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > give_up:
                tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
                raise ProcessFailed(f"{self.log.stem} did not start:\n{tail}")
            time.sleep(_POLL_S)

    def is_ready(self) -> bool:
        return True

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        self.process.send_signal(how)
        try:
            return self.process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop()


class PrivateRedis(Child):
    """A Redis on a free loopback port, which keeps nothing unless `options` say so."""

    def __init__(self, folder: Path, *options: str) -> None:
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if program is None:
            raise ProcessFailed(
                "redis-server is not on the PATH. Install it with `apt-get install redis-server` "
                "or `conda install -c conda-forge redis-server`"
            )
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        address = ["--bind", "127.0.0.1", "--port", str(self.port)]
        command = [program, *address, "--dir", str(folder), "--save", "", *options]
        super().__init__(command, folder / "redis.log")

    def is_ready(self) -> bool:
        try:
            with connect(self.url, may_be_replica=True) as connection:
                return bool(connection.ping())
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False


class LocalWorker(Child):
    """`encoderq worker` with `arguments`. It is ready when its heartbeat shows."""

    def __init__(
        self,
        url: str,
        log: Path,
        *arguments: str,
        program: Sequence[str] = (sys.executable, "-m", "encoderq_ops"),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.url = url
        self.name = f"{log.stem}-{os.urandom(3).hex()}@local"
        command = [*program, "worker", "--redis", url, "--name", self.name, *arguments]
        super().__init__(command, log, environment)

    def is_ready(self) -> bool:
        try:
            with connect(self.url) as connection:
                return self.name in live_workers(connection)
        except redis.ConnectionError:
            return False
