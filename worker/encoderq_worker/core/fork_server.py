"""Forks processes on request, from a copy of the worker as it was before it touched CUDA.

So they start at once, also after one has been killed, and share their modules and tokenizers.
"""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import structlog

from encoderq_worker.core.threads import EXIT_BROKEN, die, start_thread

log = structlog.get_logger()

# A terminal or a service manager sends these to every process. The first one stops the others.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP)


class ForkServer:
    """Its end ends this process, and this process's end ends it and all that it has forked."""

    def __init__(self, run: Callable[[socket.socket], None]) -> None:
        """Fork the server. Each of its children calls `run`, with a socket to this process."""
        self._end, theirs = socket.socketpair()
        self._is_closed = False
        if not (pid := os.fork()):
            self._end.close()
            _run_and_exit(lambda: _serve(theirs, run))
        theirs.close()
        self._watcher = start_thread("fork-server", lambda: self._watch(pid))

    def fork(self) -> socket.socket:
        """Start a process, and give the socket to it."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._end, [b"."], [theirs.fileno()])
        return ours

    def close(self) -> None:
        """Kill all the processes, and wait until they are gone."""
        if not self._is_closed:
            self._is_closed = True
            self._end.shutdown(socket.SHUT_WR)
            self._watcher.join()

    def _watch(self, pid: int) -> None:
        with suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(pid, 0)
        if not self._is_closed:
            die("the process that starts front ends has ended")


def _serve(end: socket.socket, run: Callable[[socket.socket], None]) -> None:
    children: set[int] = set()

    def reap(*_signal: object) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                children.discard(ended[0])
                status = os.waitstatus_to_exitcode(ended[1])
                log.warning("a front end has ended", pid=ended[0], status=status)

    for how in _IGNORED:
        signal.signal(how, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(end, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as theirs:
            if not (pid := os.fork()):
                end.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _run_and_exit(lambda: run(theirs))
            children.add(pid)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for pid in children:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _run_and_exit(run: Callable[[], None]) -> NoReturn:
    """A child must not return into its parent's code, or run its exit handlers."""
    try:
        run()
        os._exit(0)
    except BaseException:
        log.exception("a process of the worker failed")
    finally:
        os._exit(EXIT_BROKEN)
