"""The kinds of load that `encoderq bench` can put on running workers."""

import json
import math
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from encoderq import EncoderqError
from encoderq_ops.bench import load
from encoderq_ops.bench.load import Workers
from encoderq_ops.bench.producer import LoadPlan

Row = dict[str, Any]

# Single texts come through `reply_to` lists, since a `Client` costs more than the worker does.
_SINGLES_WINDOW = 512
# One process cannot keep its appointments at much more than this many requests a second.
_ARRIVALS_A_PRODUCER = 500


@dataclass(frozen=True, kw_only=True)
class Bench:
    """The measurements of `encoderq bench`. Each gives one or more named rows."""

    #: One text at a time on the live lane, which the others vary.
    plan: LoadPlan
    workers: Workers
    queries: list[str]
    texts_per_request: int
    producers: int
    window: int
    rates: tuple[float, ...]

    def throughput(self) -> Iterator[Row]:
        yield from self._run(throughput=self._backlog())

    def singles(self) -> Iterator[Row]:
        plan = replace(self._query(), pattern="pipelined", window=_SINGLES_WINDOW)
        yield from self._run(singles=(plan, self.producers))

    def idle(self) -> Iterator[Row]:
        yield from self._run(idle=(self._query(), 1))

    def arrivals(self) -> Iterator[Row]:
        for rate in self.rates:
            yield from self._run(arrivals=self._arrivals(rate))

    def mixed(self) -> Iterator[Row]:
        yield from self._run(live=self._arrivals(self.rates[0]), bulk=self._backlog())

    def _query(self) -> LoadPlan:
        return replace(self.plan, texts=self.queries)

    def _backlog(self) -> tuple[LoadPlan, int]:
        size, window = self.texts_per_request, self.window
        return replace(
            self.plan, lane="bulk", texts_per_request=size, window=window
        ), self.producers

    def _arrivals(self, rate: float) -> tuple[LoadPlan, int]:
        producers = math.ceil(rate / _ARRIVALS_A_PRODUCER)
        return replace(self._query(), pattern="arrivals", rate=rate / producers), producers

    def _run(self, **loads: tuple[LoadPlan, int]) -> Iterator[Row]:
        """Run loads at the same time. The workers' own figures go with the first."""
        results = load.run(*loads.values())
        rows = [{"name": name, **figures} for name, figures in zip(loads, results, strict=True)]
        plan, producers = next(iter(loads.values()))
        rows[0] |= self.workers.since_last_asked(plan.lane, max(row["seconds"] for row in results))
        if plan.rate:
            rows[0]["offered_per_s"] = plan.rate * producers
        yield from rows


MEASUREMENTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "throughput": Bench.throughput,
    "singles": Bench.singles,
    "idle": Bench.idle,
    "arrivals": Bench.arrivals,
    "mixed": Bench.mixed,
}


def run_peer(name: str, command: Sequence[str]) -> Row:
    """Run another program, whose last line is a JSON object of figures such as `texts_per_s`."""
    try:
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        return {**json.loads(output.splitlines()[-1]), "name": name}
    except (OSError, subprocess.CalledProcessError) as error:
        raise EncoderqError(f"{name} failed: {error}") from None
    except (IndexError, TypeError, ValueError):
        raise EncoderqError(f"the last line that {name} printed is not a JSON object") from None
