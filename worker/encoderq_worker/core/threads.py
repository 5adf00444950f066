"""Threads that the worker cannot do without."""

import logging
import os
import threading
from collections.abc import Callable
from typing import NoReturn

import structlog

log = structlog.get_logger()

EXIT_BROKEN = 70


class Stopped(Exception):
    """Unwinds a thread that was waiting for something when it was told to stop."""


def die(reason: str, exc_info: bool = False) -> NoReturn:
    """Exit at once. Our leases then expire, and another worker takes over what we held."""
    log.critical(f"{reason}; exiting so that other workers take over", exc_info=exc_info)
    logging.shutdown()
    os._exit(EXIT_BROKEN)


def start_thread(name: str, run: Callable[[], None]) -> threading.Thread:
    """Start a thread whose error ends the worker, which would else hold its requests for ever."""

    def guarded() -> None:
        try:
            run()
        except Stopped:
            pass
        except BaseException:  # noqa: BLE001
            die(f"the thread {name} failed", exc_info=True)

    thread = threading.Thread(target=guarded, name=name, daemon=True)
    thread.start()
    return thread
