"""Those who are told what became of requests: statistics, Celery events and traces."""

from typing import Protocol

from encoderq_worker.request import Request


class Observer(Protocol):
    """Both methods run in the pipeline's own threads, so they must be quick and do no I/O."""

    def resumed(self, requests: list[Request]) -> None:
        """These were claimed, and some worker had claimed them before."""

    def answered(self, requests: list[Request]) -> None:
        """We committed their outcomes."""


class Observers(list[Observer]):
    def resumed(self, requests: list[Request]) -> None:
        for observer in self if requests else ():
            observer.resumed(requests)

    def answered(self, requests: list[Request]) -> None:
        for observer in self if requests else ():
            observer.answered(requests)
