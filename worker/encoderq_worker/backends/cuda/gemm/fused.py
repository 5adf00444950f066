"""GEMMs by our own kernels, which apply the exact activation before they write their result.

The libraries need a second pass over the result for that, so ours can be the faster even where
their multiplication is not. Hopper's kernel takes BF16 and FP8 too, and other GPUs' only FP16.
"""

from collections.abc import Collection
from dataclasses import dataclass

from encoderq_kernels import gemm_launch, launch
from encoderq_kernels.gemm_sources import LARGE_TILE, Tile
from encoderq_kernels.reference import Activation
from encoderq_worker.backends.cuda.gemm.base import Candidate, Operands, Problem

# Each list of tiles is for problems of at least so many tokens.
_TILES = {
    2048: [LARGE_TILE, Tile(128, 128, cluster=2)],
    256: [Tile(128, 128, cluster=2), Tile(64, 64)],
    0: [Tile(64, 64)],
}


@dataclass(frozen=True)
class LinearKernel:
    activation: Activation

    def launch(self, operands: Operands) -> None:
        weights = operands.weight, operands.bias
        launch.linear(operands.x, operands.out, *weights, self.activation, operands.factor)

    def profile(self, _operands: Operands) -> dict[str, float]:
        return {}


@dataclass(frozen=True)
class HopperKernel:
    activation: Activation
    tile: Tile

    def launch(self, operands: Operands) -> None:
        gemm_launch.gemm(
            self.tile,
            operands.x,
            operands.out,
            operands.weight,
            operands.bias,
            self.activation,
            operands.factor,
            residual=operands.residual,
            fp8_scale=operands.scales,
        )

    def profile(self, _operands: Operands) -> dict[str, float]:
        return {}


class FusedKernels:
    name, is_complete = "encoderq", False
    # Raise it when a change to a kernel may make it win or lose.
    version = "2"

    def prepare(self, _problems: Collection[Problem]) -> int:
        return 0

    def candidates(self, problem: Problem, operands: Operands) -> list[Candidate]:
        if gemm_launch.can_write(operands.out) and not problem.is_scaled_by_row:
            tiles = next(each for least, each in _TILES.items() if problem.tokens >= least)
            return [HopperKernel(problem.activation, tile) for tile in tiles]
        is_fp16 = problem.in_type == problem.out_type == "float16"
        is_suited = is_fp16 and problem.activation != "identity"
        return [LinearKernel(problem.activation)] if is_suited else []
