"""How long a request past each limit takes to be refused, while live queries go on.

    python -m benchmarks.refusals

The worker serves all-MiniLM-L6-v2 with the default limits, and its memory is capped. Times are
from the start of sending. It also times the takeover after a kill, at the default lease.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import oversized
from tests.support.models import MINILM, source
from tests.support.site import Site, eventually


def beside_queries(site: Site, call: Callable[[], object]) -> tuple[float, float]:
    """The call's seconds, and those of the slowest query meanwhile."""
    done, seconds = threading.Event(), []

    def query() -> None:
        while not done.is_set():
            start = time.perf_counter()
            site.client.embed("a live query")
            seconds.append(time.perf_counter() - start)

    (thread := threading.Thread(target=query)).start()
    start = time.perf_counter()
    call()
    took = time.perf_counter() - start
    done.set()
    thread.join()
    return took, max(seconds)


def refused(refusal: Callable[..., tuple[str, str]], *arguments: object) -> None:
    if (code := refusal(*arguments)[0]) != "too_large":
        raise SystemExit(f"the answer was {code}")


with TemporaryDirectory() as temporary, Site(Path(temporary), source(MINILM)) as site:
    worker = site.start_worker()
    oversized.cap_memory(worker)
    for name, fields, _ in oversized.cases():
        for protocol, (write, refusal) in oversized.PROTOCOLS.items():
            call = partial(refused, refusal, site, name, write(name, fields))
            took, query = beside_queries(site, call)
            sys.stdout.write(
                f"{name}, {protocol} protocol: {took:.2f} s; slowest query {query:.2f} s\n"
            )

    heir = site.start_worker()
    heir.process.send_signal(signal.SIGSTOP)
    site.let_pass(1000)
    request = site.send(texts=["a " * 200] * 8)
    eventually(lambda: site.depth().held)
    worker.stop(signal.SIGKILL)
    killed_at = time.perf_counter()
    heir.process.send_signal(signal.SIGCONT)
    status = site.reply(request)["status"]
    sys.stdout.write(
        f"{status} from another worker {time.perf_counter() - killed_at:.1f} s after\n"
    )
