"""Forks processes on request, from a copy of the worker as it was before it touched CUDA.

So they start at once, also after one has been killed, and share their modules and tokenizers.
"""

import os
import select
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
_REAP_EVERY_S, _CLOSE_PATIENCE_S = 1.0, 5.0

#: Ends of socket pairs, between this process and one that the server has forked.
Sockets = list[socket.socket]
_SOCKETS = 2


class ForkServer:
    """Its end ends this process, and this process's end ends it and all that it has forked."""

    def __init__(self, run: Callable[[Sockets], None], kind: str) -> None:
        """Fork the server. Each of its children calls `run`, with two sockets to this process.

        `kind` is what the log calls a child.
        """
        self._kind = kind
        self._end, theirs = socket.socketpair()
        self._is_closed = False
        if not (pid := os.fork()):
            self._end.close()
            _run_and_exit(lambda: _serve(theirs, run, kind))
        theirs.close()
        self._pid = pid
        self._watcher = start_thread("fork-server", self._watch)

    def fork(self) -> Sockets:
        """Start a process, and give the sockets to it."""
        ours, theirs = zip(*(socket.socketpair() for _ in range(_SOCKETS)), strict=True)
        with suppress(ConnectionError):
            socket.send_fds(self._end, [b"."], [each.fileno() for each in theirs])
        for each in theirs:
            each.close()
        return list(ours)

    def close(self) -> None:
        """Kill all the processes, and wait until they are gone."""
        if not self._is_closed:
            self._is_closed = True
            self._end.shutdown(socket.SHUT_WR)
            self._watcher.join(_CLOSE_PATIENCE_S)
            if self._watcher.is_alive():
                # Its children end by themselves, when this process does.
                os.kill(self._pid, signal.SIGKILL)

    def _watch(self) -> None:
        with suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(self._pid, 0)
        if not self._is_closed:
            die(f"the process that starts {self._kind}s has ended")


def _serve(end: socket.socket, run: Callable[[Sockets], None], kind: str) -> None:
    children: set[int] = set()
    for how in _IGNORED:
        signal.signal(how, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    poll = select.poll()
    poll.register(end, select.POLLIN)
    while True:
        is_asked = poll.poll(_REAP_EVERY_S * 1000)
        _reap(children, kind)
        if not is_asked:
            continue
        if not (descriptors := socket.recv_fds(end, 1, _SOCKETS)[1]):
            break
        if not (pid := os.fork()):
            end.close()
            _run_and_exit(lambda: run([socket.socket(fileno=each) for each in descriptors]))
        children.add(pid)
        for each in descriptors:
            os.close(each)
    for pid in children:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _reap(children: set[int], kind: str) -> None:
    while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        children.discard(ended[0])
        status = os.waitstatus_to_exitcode(ended[1])
        log.warning(f"a {kind} has ended", pid=ended[0], status=status)


def _run_and_exit(run: Callable[[], None]) -> NoReturn:
    """A child must not return into its parent's code, or run its exit handlers."""
    try:
        run()
        os._exit(0)
    except BaseException:
        log.exception("a process of the worker failed")
    finally:
        os._exit(EXIT_BROKEN)
