"""The cancels that a worker has heard."""

from collections import OrderedDict
from itertools import islice

from encoderq_worker.request import Request


class CancelSet:
    def __init__(self) -> None:
        # By field and value, the time of the latest such cancel, oldest first.
        self._heard: OrderedDict[tuple[str, str], int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._heard)

    def add(self, field: str, value: str, at_ms: int) -> None:
        self._heard[field, value] = at_ms
        self._heard.move_to_end((field, value))

    def covers(self, request: Request) -> bool:
        heard = self._heard
        if ("id", request.id) in heard:
            return True
        if request.labels and not heard.keys().isdisjoint(request.labels):
            return True
        job = request.job
        return job is not None and heard.get(("job", job), -1) >= request.enqueued_ms

    def latest_ids(self, most: int) -> list[str]:
        return [value for field, value in islice(reversed(self._heard), most) if field == "id"]

    def forget_before(self, at_ms: int) -> None:
        while self._heard and next(iter(self._heard.values())) < at_ms:
            self._heard.popitem(last=False)
