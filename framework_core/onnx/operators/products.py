"""Matrix products and Einsum."""

from typing import Any

import framework_core as fc
from device_sdk.host import dtypes
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.lowering.einsum import Equation
from framework_core.onnx.context import Context, Lowering


def _matmul(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    return op.matmul(a, b)


def _gemm(ctx: Context, a: Tensor, b: Tensor, c: Tensor | None = None) -> Any:
    require(b.ndim == 2, "B must be a matrix")
    a, b = a.mT if ctx["transA"] and a.ndim > 1 else a, b.mT if ctx["transB"] else b
    alpha, beta = ctx["alpha"], ctx["beta"]
    dtype, c = a.dtype, None if beta == 0 else c
    is_bias = c is not None and c.shape in (b.shape[1:], (1, b.shape[1]))
    if alpha != 1 or (c is not None and (beta != 1 or not is_bias)):
        # In a half type the product might overflow before it is scaled, or before C is added.
        a, b, c = widened(a), widened(b), None if c is None else widened(c)
    c = c if c is None or beta == 1 else c * beta
    if c is not None and is_bias and alpha == 1 and dtype in dtypes.FLOATS:
        return ctx.cast(op.linear(a, b, fc.reshape(c, c.size)), dtype)
    y = a @ b if alpha == 1 else a @ b * alpha
    return ctx.cast(y if c is None else y + fc.broadcast_to(c, y.shape), dtype)


def _einsum(ctx: Context, *inputs: Any) -> Any:
    equation = Equation(ctx["equation"], [x.shape for x in inputs])
    operands = map(ctx.widened, inputs) if equation.rounds_twice else inputs
    return ctx.cast(equation.evaluate([ctx.tensor(x) for x in operands]), inputs[0].dtype)


LOWERINGS: dict[str, Lowering] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
