"""A TCP proxy in front of a test's Redis, which cuts, mutes or delays connections."""

import socket
import socketserver
import threading
import time
from collections import deque
from contextlib import suppress
from select import select


class Proxy(socketserver.ThreadingTCPServer):
    """Each fault waits for the first bytes that hold its marker, and happens once."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port, round_trip_s=0.0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = ("127.0.0.1", port)
        self.url = f"redis://127.0.0.1:{self.server_address[1]}/0"
        self.round_trip_s = round_trip_s
        self.faults = []
        self.held = None
        #: What clients have sent, as it came.
        self.sent = []
        self.muted_before = 0.0

    def cut(self, moment, marker):
        """`moment` says what is lost with the connection.

        command  a command with the marker; it is kept for `deliver_late`
        answer   the answer to a command with the marker, which Redis has carried out
        midway   the second half of an answer with the marker
        """
        self.faults.append((moment, marker))

    def mute(self, *, later_ones_too=False):
        """The open connections carry nothing more, and stay open."""
        self.muted_before = float("inf") if later_ones_too else time.monotonic()

    def deliver_late(self):
        """Gives Redis's answer."""
        with socket.create_connection(self.target) as server:
            server.sendall(self.held)
            return server.recv(1 << 16)

    def is_due(self, moment, data):
        is_due = bool(self.faults) and self.faults[0][0] == moment and self.faults[0][1] in data
        return is_due and self.faults.pop(0)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self._opened_at, self._answers = time.monotonic(), deque()
        with suppress(ConnectionError), socket.create_connection(self.server.target) as redis:
            for end in (self.request, redis):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while all(self._relay(source, redis) for source in self._readable(redis)):
                pass

    def _readable(self, redis):
        """Meanwhile it passes on the answers whose delay is over."""
        answers = self._answers
        while answers and answers[0][0] <= time.monotonic():
            self.request.sendall(answers.popleft()[1])
        timeout = max(answers[0][0] - time.monotonic(), 0) if answers else None
        return select([self.request, redis], [], [], timeout)[0]

    def _relay(self, source, redis):
        """Whether the connection goes on."""
        proxy, data = self.server, source.recv(1 << 16)
        if self._opened_at < proxy.muted_before:
            return data
        if source is redis and proxy.round_trip_s:
            self._answers.append((time.monotonic() + proxy.round_trip_s, data))
            return data
        if source is redis:
            is_cut = proxy.is_due("midway", data)
            self.request.sendall(data[: len(data) // 2] if is_cut else data)
        elif is_cut := proxy.is_due("command", data):
            proxy.held = data
        else:
            proxy.sent.append(data)
            redis.sendall(data)
            if is_cut := proxy.is_due("answer", data):
                redis.recv(1 << 16)
        return data and not is_cut
