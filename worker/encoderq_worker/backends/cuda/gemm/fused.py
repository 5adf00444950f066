"""GEMMs by our own kernels, which apply the exact activation before they write their result.

The libraries need a second pass over the result for that, so ours can be the faster even where
their multiplication is not. Hopper's kernel can apply a layer norm too, and takes BF16 and FP8.
Other GPUs' takes only FP16.
"""

from collections.abc import Collection
from dataclasses import dataclass

from encoderq_kernels import gemm_launch, launch
from encoderq_kernels.gemm_sources import LARGE_TILE, Tile, norm_tile
from encoderq_kernels.reference import Activation
from encoderq_worker.backends.cuda.gemm.base import FP8, Candidate, Operands, Problem
from encoderq_worker.backends.cuda.gemm.separate_norm import then_norm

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
            norm=operands.norm,
        )

    def profile(self, _operands: Operands) -> dict[str, float]:
        return {}


class FusedKernels:
    name, is_complete = "encoderq", False
    # Raise it when a change to a kernel may make it win or lose.
    version = "3"

    def prepare(self, _problems: Collection[Problem]) -> int:
        return 0

    def candidates(self, problem: Problem, operands: Operands) -> list[Candidate]:
        if gemm_launch.can_write(operands.out) and not problem.is_scaled_by_row:
            return hopper_kernels(problem)
        is_fp16 = problem.in_type == problem.out_type == "float16"
        is_suited = is_fp16 and problem.activation != "identity"
        return [LinearKernel(problem.activation)] if is_suited else []


def hopper_kernels(problem: Problem) -> list[Candidate]:
    tiles = next(each for least, each in _TILES.items() if problem.tokens >= least)
    apart = then_norm(problem, [HopperKernel(problem.activation, tile) for tile in tiles])
    if not problem.has_norm:
        return apart
    whole_rows = (norm_tile(rows, problem.out_width) for rows in sorted({x.rows for x in tiles}))
    fused: list[Candidate] = [HopperKernel("identity", tile) for tile in whole_rows if tile]
    # The two round differently, so in FP8 all buckets must use the same.
    return fused if fused and problem.in_type == FP8 else fused + apart
