"""Runs a problem's layer norm as a second kernel, after a GEMM that cannot apply it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from encoderq_kernels import launch
from encoderq_worker.backends.cuda.gemm.base import Candidate, Library, Operands, Problem


@dataclass(frozen=True)
class GemmThenNorm:
    gemm: Candidate

    def launch(self, operands: Operands) -> None:
        before = _before_norm(operands)
        self.gemm.launch(before)
        if norm := operands.norm:
            copy = {"fp8_out": norm.fp8_out, "fp8_scale": norm.fp8_scale}
            launch.norm(before.out, operands.out, norm.gain, norm.bias, norm.eps, **copy)

    def profile(self, operands: Operands) -> dict[str, float]:
        return self.gemm.profile(_before_norm(operands))


def _before_norm(operands: Operands) -> Operands:
    """The last norm of a pass in BF16 gives FP16, so the sum may be of another type than `out`."""
    like = operands.out if operands.residual is None else operands.residual
    return operands._replace(out=operands.out.view(like.dtype), norm=None)


def then_norm(problem: Problem, gemms: Sequence[Candidate]) -> list[Candidate]:
    return [GemmThenNorm(gemm) if problem.has_norm else gemm for gemm in gemms]


class WithSeparateNorm:
    """Completes a library that knows nothing of norms."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.name, self.version = library.name, library.version
        self.is_complete = library.is_complete

    def prepare(self, problems: Collection[Problem]) -> int:
        return self._library.prepare(problems)

    def candidates(self, problem: Problem, operands: Operands) -> list[Candidate]:
        return then_norm(problem, self._library.candidates(problem, operands))
