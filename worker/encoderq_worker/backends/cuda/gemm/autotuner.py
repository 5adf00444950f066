"""Chooses the fastest kernel for each GEMM and bucket, and remembers it in the engine cache."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import structlog

from encoderq_worker.backends.cuda.gemm.base import (
    FP8,
    Candidate,
    GemmError,
    Library,
    Operands,
    Problem,
)
from encoderq_worker.core.memo import Memo

log = structlog.get_logger()

#: Gives the microseconds of one launch of each candidate.
Timer = Callable[[Sequence[Candidate], Operands], list[float]]


class Choice(NamedTuple):
    library: str
    #: The winner's place among that library's candidates.
    place: int
    #: The time of each library's best candidate. Empty if there was only one candidate.
    microseconds: dict[str, float]


class Autotuner:
    """Runs GEMMs. A problem's first launch may time its candidates, and so must not be captured."""

    def __init__(
        self,
        libraries: Sequence[Library],
        problems: Collection[Problem],
        cache: Path,
        device: str,
        timer: Timer,
    ) -> None:
        """Prepare the libraries. One that fails is left out, if another can run every problem."""
        self._libraries = {library.name: library for library in libraries}
        self._cache, self._device, self._timer = cache, device, timer
        self._chosen: dict[Problem, Candidate] = {}
        self.choices: dict[Problem, Choice] = {}
        self.scratch_bytes = 0
        while not self._prepare(problems):
            pass
        self.names = list(self._libraries)

    def kernel(self, problem: Problem, operands: Operands) -> Candidate:
        if problem not in self._chosen:
            remembered = self._remembered(problem, operands)
            self._chosen[problem] = remembered or self._fastest(problem, operands)
        return self._chosen[problem]

    def _prepare(self, problems: Collection[Problem]) -> bool:
        """Whether all libraries could. None is prepared for a problem that it is known to lose."""
        stored = {problem: self._memo(problem).read() for problem in problems}
        self.choices = {problem: Choice(*each) for problem, each in stored.items() if each}
        for name, library in self._libraries.items():
            wanted = [x for x in problems if self._may_win(name, x)]
            try:
                self.scratch_bytes = max(self.scratch_bytes, library.prepare(wanted))
            except GemmError as error:
                del self._libraries[name]
                if not any(other.is_complete for other in self._libraries.values()):
                    raise
                log.warning("going on without a library", library=name, why=str(error))
                return False
        return True

    def _may_win(self, library: str, problem: Problem) -> bool:
        return problem not in self.choices or self.choices[problem].library == library

    def _remembered(self, problem: Problem, operands: Operands) -> Candidate | None:
        if not (choice := self.choices.get(problem)):
            return None
        candidates = self._libraries[choice.library].candidates(problem, operands)
        if choice.place < len(candidates) and not _fault(candidates[choice.place], operands):
            return candidates[choice.place]
        for library in self._libraries.values():
            with suppress(GemmError):
                library.prepare([problem])
        return None

    def _fastest(self, problem: Problem, operands: Operands) -> Candidate:
        usable: dict[tuple[str, int], Candidate] = {}
        why = "no library has a kernel for it"
        for name, library in self._libraries.items():
            for place, candidate in enumerate(library.candidates(problem, operands)):
                if fault := _fault(candidate, operands):
                    why = fault
                else:
                    usable[name, place] = candidate
        if not usable:
            raise GemmError(f"cannot run {problem}: {why}. Try another --matmul or --precision")
        if problem.in_type == FP8:
            # Libraries round differently, and FP8 would make much of that. So that a vector does
            # not depend on its bucket, the last library that has a kernel always runs it.
            last, _ = next(reversed(usable))
            usable = {key: each for key, each in usable.items() if key[0] == last}
        times = {}
        if len(usable) > 1:
            times = dict(zip(usable, self._timer(list(usable.values()), operands), strict=True))
        ranking = sorted(usable, key=lambda each: times.get(each, 0))
        best = {name: times[name, place] for name, place in reversed(ranking) if times}
        self.choices[problem] = Choice(*ranking[0], best)
        self._memo(problem).write(self.choices[problem])
        return usable[ranking[0]]

    def _memo(self, problem: Problem) -> Memo:
        versions = [(name, library.version) for name, library in self._libraries.items()]
        return Memo(self._cache, "gemm", self._device, versions, problem)


def _fault(candidate: Candidate, operands: Operands) -> str | None:
    """Launch it once, which also loads its kernels. Gives the reason if it cannot run."""
    try:
        candidate.launch(operands)
    except GemmError as error:
        return str(error)
    return None
