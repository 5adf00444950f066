"""A TCP proxy in front of a test's Redis, which cuts connections at chosen moments."""

import socket
import socketserver
import threading
from contextlib import suppress
from select import select


class Proxy(socketserver.ThreadingTCPServer):
    """Each fault waits for the first bytes that hold its marker, and happens once."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = ("127.0.0.1", port)
        self.url = f"redis://127.0.0.1:{self.server_address[1]}/0"
        self.faults = []
        self.held = None
        self.sent = bytearray()

    def cut(self, moment, marker):
        """`moment` says what is lost with the connection.

        command  a command with the marker; it is kept for `deliver_late`
        answer   the answer to a command with the marker, which Redis has carried out
        midway   the second half of an answer with the marker
        """
        self.faults.append((moment, marker))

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
        with suppress(ConnectionError), socket.create_connection(self.server.target) as redis:
            while all(self._relay(x, redis) for x in select([self.request, redis], [], [])[0]):
                pass

    def _relay(self, source, redis):
        """Whether the connection goes on."""
        proxy, data = self.server, source.recv(1 << 16)
        if source is redis:
            is_cut = proxy.is_due("midway", data)
            self.request.sendall(data[: len(data) // 2] if is_cut else data)
        elif is_cut := proxy.is_due("command", data):
            proxy.held = data
        else:
            proxy.sent += data
            redis.sendall(data)
            if is_cut := proxy.is_due("answer", data):
                redis.recv(1 << 16)
        return data and not is_cut
