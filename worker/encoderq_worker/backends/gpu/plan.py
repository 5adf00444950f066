"""Cuts a network into FP16 steps: products, each with what it can take in, and kernels of ours."""

from collections import Counter
from dataclasses import dataclass, replace

from encoderq_worker.backends.gpu.steps import Step, kernel_of
from encoderq_worker.models.network import Add, AddNorm, Gelu, Linear, Network, Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Step):
    """`factor * x @ weight.T + bias`, plus the second input if there is one, then perhaps GELU."""

    #: cuBLASLt's GELU is the tanh form, which is within 0.0005 of the exact one.
    gelu: bool = False
    factor: float = 1.0


def split(network: Network, fuse_gelu: bool = True) -> list[Step]:
    readers = Counter(value for op in network.ops for value in op.inputs)
    steps: list[Step] = []

    def open_product(value: Value) -> Product | None:
        """The last step, if it is a bare product whose result only one op reads."""
        last = steps[-1] if steps else None
        if not isinstance(last, Product) or last.gelu or len(last.inputs) > 1:
            return None
        return last if last.outputs == (value,) and readers[value] == 1 else None

    for op in network.ops:
        product = open_product(op.inputs[0])
        match op:
            case Linear():
                name = f"linear {op.inputs[0].width}x{op.out.width}"
                weights = (op.weight, op.bias)
                steps.append(
                    Product(name=name, inputs=op.inputs, outputs=(op.out,), weights=weights)
                )
            case Gelu() if product and fuse_gelu:
                name = f"{product.name} + gelu"
                steps[-1] = replace(product, name=name, outputs=(op.out,), gelu=True)
            case Add(inputs=(_, residual)) if product and residual not in product.inputs:
                steps[-1] = replace(_with_residual(product, residual), outputs=(op.out,))
            case AddNorm(inputs=(summed, residual)) if product and residual not in product.inputs:
                steps[-1] = _with_residual(product, residual)
                steps.append(
                    replace(kernel_of(op), name="norm", inputs=(summed,), overwrites=summed)
                )
            case _:
                steps.append(kernel_of(op))
    return steps


def _with_residual(product: Product, residual: Value) -> Product:
    """The product is bound by arithmetic, so it has time to read the residual."""
    name, inputs = f"{product.name} + residual", (*product.inputs, residual)
    return replace(product, name=name, inputs=inputs, overwrites=residual)
