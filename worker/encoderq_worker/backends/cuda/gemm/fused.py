"""GEMMs by our own kernel, which applies the exact activation before it writes its result.

The libraries need a second pass over the result for that, so this can be the faster even where
its multiplication is not.
"""

from collections.abc import Collection
from dataclasses import dataclass

from encoderq_kernels import launch
from encoderq_kernels.reference import Activation
from encoderq_worker.backends.cuda.gemm.base import Operands, Problem


@dataclass(frozen=True)
class FusedKernel:
    activation: Activation

    def launch(self, operands: Operands) -> None:
        weights = operands.weight, operands.bias
        launch.linear(operands.x, operands.out, *weights, self.activation, operands.factor)

    def profile(self, _operands: Operands) -> dict[str, float]:
        return {}


class FusedKernels:
    name, is_complete = "encoderq", False
    # Raise it when a change to the kernel may make it win or lose.
    version = "1"

    def prepare(self, _problems: Collection[Problem]) -> int:
        return 0

    def candidates(self, problem: Problem, _operands: Operands) -> list[FusedKernel]:
        is_fp16 = problem.in_type == problem.out_type == "float16"
        is_suited = is_fp16 and problem.activation != "identity"
        return [FusedKernel(problem.activation)] if is_suited else []
