"""Products and convolutions into which ONNX Runtime's optimiser has fused their neighbours.

They are taken apart again, and the passes fuse what the device has kernels for.
"""

from collections.abc import Sequence
from typing import Any

import framework_core as fc
from framework_core.core.formula import widened
from framework_core.core.tensor import Tensor, op
from framework_core.lowering.checks import require
from framework_core.onnx.context import Context, Lowering, Value
from framework_core.onnx.operators import products, quantization, recurrent, windows
from framework_core.onnx.operators.activations import activation
from framework_core.onnx.operators.quantization import scaled_product
from framework_core.onnx.schemas import FLOAT, FLOATS, INT, INTS, MICROSOFT, STRING, STRINGS, schema


def _activated(ctx: Context, y: Tensor, parameters: Sequence[float | None]) -> Any:
    if not (name := ctx.get("activation")):
        return y
    return ctx.cast(activation(name, *(iter([p]) for p in parameters))(widened(y)), y.dtype)


def _conv(
    ctx: Context, x: Tensor, w: Tensor, b: Tensor | None = None, z: Tensor | None = None
) -> Any:
    y = windows.convolve(ctx, "conv2d", x, w, b)
    require(z is None or z.shape == y.shape, f"Z must have the result's shape {y.shape}")
    return _activated(ctx, y if z is None else y + z, ctx.get("activation_params", ()))


def _gemm(ctx: Context, a: Tensor, b: Tensor, c: Tensor | None = None) -> Any:
    parameters = [ctx.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    if ctx.get("activation") == "Selu":
        del parameters[1]
    return _activated(ctx, products.LOWERINGS["Gemm"](ctx, a, b, c), parameters)


def _matmul(ctx: Context, a: Tensor, b: Tensor) -> Any:
    def arranged(x: Tensor, side: str) -> Tensor:
        if ctx[f"transBatch{side}"]:
            require(a.ndim == b.ndim > 2, "transBatch needs stacks of matrices of one rank")
            x = fc.moveaxis(x, 0, -2)
        return x.mT if ctx[f"trans{side}"] and x.ndim > 1 else x

    left, right = arranged(a, "A"), arranged(b, "B")
    if ctx["alpha"] == 1:
        return left @ right
    return ctx.cast(widened(left) @ widened(right) * ctx["alpha"], a.dtype)


def _integer_to_float(ctx: Context, *inputs: Value | None) -> Any:
    given = ctx.tensors(inputs, 7)
    return ctx.cast(scaled_product(ctx, *given), given[2].dtype)


def _dynamic_matmul(ctx: Context, *inputs: Value | None) -> Tensor:
    x, b, b_scale, b_zero, bias = ctx.tensors(inputs, 5)
    a, a_scale, a_zero = op.dynamic_quantize(x)
    return scaled_product(ctx, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _dynamic_lstm(ctx: Context, *inputs: Value | None) -> Any:
    """The input is quantised once for each direction, and the hidden state in each step."""
    x, w, r, *optional, w_scale, w_zero, r_scale, r_zero = ctx.tensors(inputs, 12)
    require(w.ndim == r.ndim == 3, "W and R must be [directions, inputs or hidden, 4 * hidden]")

    def product(scales: Tensor, zeros: Tensor) -> recurrent.Product:
        return lambda d, y, weight, bias: _dynamic_matmul(ctx, y, weight, scales[d], zeros[d], bias)

    multiply = product(w_scale, w_zero), product(r_scale, r_zero)
    return recurrent.LOWERINGS["LSTM"](ctx, x, w.mT, r.mT, *optional, products=multiply)


def _channels_last(lowering: Lowering) -> Lowering:
    def run(ctx: Context, x: Tensor, *others: Value | None) -> Any:
        if not ctx.get("channels_last", 1):
            return lowering(ctx, x, *others)
        return fc.moveaxis(lowering(ctx, fc.moveaxis(x, -1, 1), *others), 1, -1)

    return run


_WINDOW: dict[str, Any] = dict.fromkeys(
    ("kernel_shape", "pads", "strides", "dilations"), (INTS, False)
)
_WINDOW |= {"auto_pad": "NOTSET"}
_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0}
_ACTIVATION = {f"activation_{name}": (FLOAT, False) for name in ("alpha", "beta", "gamma")}
_LSTM = {"activations": (STRINGS, False), "clip": (FLOAT, False), "hidden_size": (INT, False)}
_LSTM |= {"activation_alpha": (FLOATS, False), "activation_beta": (FLOATS, False)}

_TABLE: dict[str, tuple[Lowering, str, dict[str, Any], str]] = {
    "DequantizeLinear": (
        quantization.LOWERINGS["DequantizeLinear"],
        "x scale zero_point?",
        {"axis": 1},
        "y",
    ),
    "DynamicQuantizeLSTM": (
        _dynamic_lstm,
        "X W R B? sequence_lens? initial_h? initial_c? P? "
        "W_scale W_zero_point R_scale R_zero_point",
        {**_LSTM, "direction": "forward", "input_forget": 0},
        "Y? Y_h? Y_c?",
    ),
    "DynamicQuantizeMatMul": (_dynamic_matmul, "A B b_scale b_zero_point? bias?", {}, "Y"),
    "FusedConv": (
        _conv,
        "X W B? Z?",
        {
            **_WINDOW,
            "group": 1,
            "activation": (STRING, False),
            "activation_params": (FLOATS, False),
        },
        "Y",
    ),
    "FusedGemm": (
        _gemm,
        "A B C?",
        {**_PRODUCT, **_ACTIVATION, "beta": 1.0, "activation": (STRING, False)},
        "Y",
    ),
    "FusedMatMul": (_matmul, "A B", {**_PRODUCT, "transBatchA": 0, "transBatchB": 0}, "Y"),
    "MatMulIntegerToFloat": (
        _integer_to_float,
        "A B a_scale b_scale a_zero_point? b_zero_point? bias?",
        {},
        "Y",
    ),
    "NhwcMaxPool": (
        _channels_last(windows.LOWERINGS["MaxPool"]),
        "x",
        {**_WINDOW, "kernel_shape": (INTS, True), "ceil_mode": 0},
        "y",
    ),
    "QLinearConv": (
        _channels_last(quantization.LOWERINGS["QLinearConv"]),
        "x x_scale x_zero_point w w_scale w_zero_point y_scale y_zero_point B?",
        {**_WINDOW, "group": 1, "channels_last": 0},
        "y",
    ),
    "QuantizeLinear": (
        quantization.LOWERINGS["QuantizeLinear"],
        "x scale zero_point?",
        {"axis": 1},
        "y",
    ),
}

LOWERINGS = {f"{MICROSOFT}.{kind}": entry[0] for kind, entry in _TABLE.items()}
SCHEMAS = {name: schema(name, *_TABLE[name.rpartition(".")[2]][1:]) for name in LOWERINGS}
