"""Has suspected poison messages run with nothing else in the worker.

A crash is then the suspect's own, and harms no other request. One that outlasts its turn goes on
beside other requests, but never beside another suspect.
"""

import random
import threading

import structlog

from encoderq_worker.app.frontends import Frontends
from encoderq_worker.monitoring.reports import Report

log = structlog.get_logger()

# Suspects have the worker for about this long at a time, and then other requests have it as long.
_TURN_S = 2.0


def isolate_suspects(frontends: Frontends, stopping: threading.Event) -> None:
    drain_s = _TURN_S
    while frontends.suspect_waits.wait() and not stopping.is_set():
        is_known = frontends.refresh()
        frontends.suspect_waits.clear()
        askers = [x for x in frontends.handles() if x.report and x.report.suspect_waits]
        if is_known and askers and not any(each.holds_suspect for each in frontends.reports()):
            log.warning("workers died holding a request; claims pause to try it alone")
            frontends.pause_claims(True)
            is_alone = frontends.wait_until(_is_idle, drain_s)
            # Else a suspect could wait for ever behind requests that each take longer.
            drain_s = _TURN_S if is_alone else 2 * drain_s
            if is_alone:
                # At random, so that one lane's suspects cannot keep the other's waiting.
                random.choice(askers).frontend.try_suspects(_TURN_S)  # noqa: S311
                frontends.wait_until(lambda report: not report.has_errand)
            frontends.pause_claims(False)
        stopping.wait(drain_s)


def _is_idle(report: Report) -> bool:
    return not report.is_claiming and report.busy_since is None
