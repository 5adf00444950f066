"""`encoderq gateway` as a child process, and plain HTTP requests to it."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple

from encoderq_ops.processes import Child, free_port
from tests.support.site import PATIENCE_S, WORKER_PROGRAM, environment, http_get


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def ok(self):
        assert self.status in (200, 202), self.body
        return self.json

    @property
    def error(self):
        """The status, code and index, in whichever dialect's shape."""
        error = self.json["error"] if isinstance(self.json.get("error"), dict) else self.json
        return self.status, error["code"], error["index"]


class LocalGateway(Child):
    def __init__(self, site, *flags, program=WORKER_PROGRAM):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [*program, "gateway", "--redis", site.url, "--port", self.port, *flags]
        super().__init__(
            list(map(str, command)), site.folder / f"gateway{self.port}.log", environment()
        )

    def is_ready(self):
        return http_get(self.port, "/no-such-route")[0] == 404

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)

    def send(self, method, path, body=None, key=None, **headers):
        """Gives the open connection. `allotted_ms=1` stands for X-Encoderq-Allotted-Ms: 1."""
        headers = {_header(name): str(value) for name, value in headers.items()}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        connection = self.connect()
        connection.request(method, path, body, headers)
        return connection

    def get(self, path, **options):
        return answer_on(self.send("GET", path, **options))

    def post(self, path, body, **options):
        return answer_on(self.send("POST", path, body, **options))

    def delete(self, path, **options):
        return answer_on(self.send("DELETE", path, **options))


def _header(name):
    return ("x-encoderq-" * (name in ("lane", "allotted_ms", "job")) + name).replace("_", "-")


def answer_on(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, dict(response.headers), response.read())


def start_gateway(site, *flags):
    return site.enter_context(LocalGateway(site, *flags))


def form(file, **fields):
    """The body and the header of a multipart form."""
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts.append(b'name="file"; filename="../speech.wav"\r\n\r\n' + file)
    start = b"--boundary-of-ours\r\nContent-Disposition: form-data; "
    body = b"".join(start + part + b"\r\n" for part in parts) + b"--boundary-of-ours--\r\n"
    return {"body": body, "content_type": "multipart/form-data; boundary=boundary-of-ours"}
