"""A site whose Redis has a replica, behind one address or behind three Sentinels."""

import shutil
import signal
from contextlib import suppress

import redis

from encoderq import Client
from encoderq.connection import connect
from encoderq_ops.processes import Child, PrivateRedis, free_port
from tests.support.proxy import Proxy
from tests.support.site import Site, eventually

_SYNC_AT_ONCE = ("--repl-diskless-sync-delay", "0")


def plain_client(port, password=None):
    """Unlike ours, it talks to a replica or a Sentinel as it is."""
    return redis.Redis("127.0.0.1", port, password=password, protocol=2, retry=None)


class _Replicated(Site):
    """`server` is the primary, and `replica` the other. `url` follows the primary."""

    def __init__(self, folder, model_folder, password=None):
        login = ("--requirepass", password, "--masterauth", password) if password else ()
        super().__init__(folder, model_folder, *_SYNC_AT_ONCE, *login)
        self._password = password
        (folder / "replica").mkdir()
        self.replica = self.enter_context(PrivateRedis(folder / "replica", *_SYNC_AT_ONCE, *login))
        self._rejoin()

    def on(self, server):
        return plain_client(server.port, self._password)

    def wait_until_replicated(self):
        def is_confirmed():
            with suppress(redis.ConnectionError), self.on(self.server) as primary:
                return primary.pipeline(False).publish("x", "").wait(1, 100).execute()[1]

        eventually(is_confirmed)

    def _rejoin(self):
        self.on(self.replica).replicaof("127.0.0.1", self.server.port)
        self.wait_until_replicated()

    def _use(self, url):
        self.url = url
        self.redis = self.enter_context(connect(url))
        self.client = self.enter_context(Client(url, model=self.model))

    def _swap(self):
        def is_promoted():
            # A Sentinel closes the connections of a server whose role it changes.
            with suppress(redis.ConnectionError), self.on(self.replica) as replica:
                return replica.info()["role"] == "master"

        eventually(is_promoted)
        self.server, self.replica = self.replica, self.server


class OneAddressSite(_Replicated):
    """New connections reach the primary, as by a DNS name. Open ones stay where they are."""

    def __init__(self, folder, model_folder):
        super().__init__(folder, model_folder)
        self.proxy = self.enter_context(Proxy(self.server.port))
        self._use(self.proxy.url)

    def fail_over(self):
        self.wait_until_replicated()
        self.on(self.server).execute_command("FAILOVER")
        self._swap()
        self.proxy.target = ("127.0.0.1", self.server.port)
        self.redis.connection_pool.disconnect()


class _Sentinel(Child):
    def __init__(self, folder, primary_port, password):
        self.port, self._password = free_port(), password
        lines = [f"port {self.port}", "bind 127.0.0.1", f"dir {folder}"]
        lines += [f"sentinel monitor main 127.0.0.1 {primary_port} 2"]
        lines += [
            "sentinel down-after-milliseconds main 2000",
            "sentinel failover-timeout main 4000",
        ]
        if password:
            lines += [f"requirepass {password}", f"sentinel auth-pass main {password}"]
        (settings := folder / f"sentinel{self.port}.conf").write_text("\n".join(lines) + "\n")
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        super().__init__([program, str(settings), "--sentinel"], settings.with_suffix(".log"))

    def client(self):
        return plain_client(self.port, self._password)

    def is_ready(self):
        with suppress(redis.ConnectionError):
            return self.client().ping()
        return False

    def knows(self, primary, replica):
        state, replicas = (
            self.client().sentinel_master("main"),
            self.client().sentinel_slaves("main"),
        )
        audio_features = [
            x["port"] for x in replicas if (x["flags"], x["master-link-status"]) == ("slave", "ok")
        ]
        found = (state["port"], state["flags"], state["num-other-sentinels"], audio_features)
        return found == (primary.port, "master", 2, [replica.port])


class SentinelSite(_Replicated):
    def __init__(self, folder, model_folder, password=None):
        super().__init__(folder, model_folder, password)
        self.sentinels = [
            self.enter_context(_Sentinel(folder, self.server.port, password)) for _ in range(3)
        ]
        hosts = ",".join(f"127.0.0.1:{each.port}" for each in self.sentinels)
        self._use(f"redis+sentinel://{f':{password}@' if password else ''}{hosts}/main/0")

    def wait_until_watched(self):
        self.wait_until_replicated()
        for sentinel in self.sentinels:
            eventually(lambda each=sentinel: each.knows(self.server, self.replica))

    def fail_over(self):
        """The old primary lives on, and takes writes for some seconds more."""
        self.wait_until_watched()
        self.sentinels[0].client().sentinel_failover("main")
        self._swap()

    def kill_primary(self):
        """It comes back as a replica, once the other has been promoted."""
        self.wait_until_watched()
        self.server.stop(signal.SIGKILL)
        self._swap()
        self.replica.start()
        self.replica.wait_until_ready()
        self.on(self.replica).replicaof("127.0.0.1", self.server.port)
