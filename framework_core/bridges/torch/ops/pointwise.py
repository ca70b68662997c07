"""Elementwise ops."""

import math
from collections.abc import Sequence
from typing import Any

import framework_core as fc
from device_sdk.host import DTypeError, InvalidArgumentError, dtypes, views
from device_sdk.host.ops import Check
from framework_core.array_api import creation
from framework_core.bridges.torch import memory_order
from framework_core.bridges.torch.ops.rules import as_mask, default_float, fitted, promoted
from framework_core.bridges.torch.ops.table import LOWERINGS, Function, lowers
from framework_core.core.tensor import Tensor, op
from framework_core.lowering import activations
from framework_core.lowering.arithmetic import clamp, floor_divide, fmod, truncated_divide
from framework_core.lowering.basics import cast, filled, working
from framework_core.lowering.checks import guarded, require


def _in_memory_order(function: Function, operands: Sequence[Any], rest: Sequence[Any] = ()) -> Any:
    """As in PyTorch, the result's axes lie in memory as those of the operands do."""
    layouts = [x._layout.example for x in operands if isinstance(x, Tensor)]
    if not all(x.contiguous for x in layouts):
        shape = views.broadcast_shapes(*(x.shape for x in layouts))
        order = memory_order.elementwise(shape, tuple((x.shape, x.strides) for x in layouts))
        if (moved := [axis for axis in order if shape[axis] > 1]) != sorted(moved):
            shape = views.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
            turned = [
                fc.permute_dims(fc.broadcast_to(x, shape), order) if isinstance(x, Tensor) else x
                for x in operands
            ]
            back = [order.index(axis) for axis in range(len(shape))]
            return fc.permute_dims(function(*turned, *rest), back)
    return function(*operands, *rest)


def pointwise(function: Function, count: int, domain: str) -> Function:
    """The first `count` arguments are promoted together."""
    is_one_op = type(function) is type(op.add) or function in (_add, _subtract, _multiply)

    def lowered(*arguments: Any) -> Any:
        operands, rest = arguments[:count], arguments[count:]
        dtype = promoted(operands)
        if dtype not in dtypes.FLOATS:
            if domain == "floats":
                raise DTypeError(f"it is not defined for {dtype}")
            if domain == "whole stay":
                return operands[0]
            dtype = default_float() if domain == "to float" else dtype
        exact = is_one_op and all(isinstance(x, Tensor) and x.dtype == dtype for x in operands)
        if exact and all(alpha == 1 for alpha in rest):
            return _in_memory_order(function, operands, rest)
        if domain == "compared":  # a number is first rounded to the tensor's dtype
            return _in_memory_order(function, [cast(x, dtype) for x in operands], rest)
        result = _in_memory_order(function, [cast(x, working(dtype)) for x in operands], rest)
        return result if result.dtype == dtypes.bool_ else cast(result, dtype)

    return lowered


def _is_bool(*operands: Any) -> bool:
    return any(isinstance(x, Tensor) and x.dtype == dtypes.bool_ for x in operands)


def _scaled(x: Any, alpha: Any, *others: Any) -> Any:
    if isinstance(alpha, float) and promoted([x, *others]) in dtypes.BITS:
        raise DTypeError("alpha must be whole for integers")
    return x if alpha == 1 else x * alpha


def _add(a: Any, b: Any, alpha: Any = 1) -> Any:
    return a | (b & bool(alpha)) if _is_bool(a, b) else a + _scaled(b, alpha, a)


def _subtract(a: Any, b: Any, alpha: Any = 1) -> Any:
    if _is_bool(a, b):
        raise DTypeError("it is not defined for bool")
    return a - _scaled(b, alpha, a)


def _multiply(a: Any, b: Any) -> Any:
    return a & b if _is_bool(a, b) else a * b


def _dividing(function: Function, *, takes_numbers: bool = False) -> Function:
    """The catalogue gives 0 for an integer that is divided by zero, and PyTorch raises."""

    def checked(a: Any, b: Any) -> Any:
        if promoted([a, b]) in dtypes.INTEGERS and not (isinstance(a, Tensor) and not a.size):
            if isinstance(b, Tensor):
                b = guarded(b, b != 0, Check.DIVISOR)
            elif not b:
                raise InvalidArgumentError("the divisor is 0")
        return function(a, b) if takes_numbers else function(*creation.promoted(a, b))

    return checked


def _power(a: Any, b: Any) -> Any:
    if isinstance(b, int) and b < 0:
        raise InvalidArgumentError("an integer has no negative power")
    if not isinstance(b, Tensor) and b == 1:  # as in the gradient of a square
        return a
    if isinstance(b, Tensor) or b not in (2, 3, 0.5, -0.5):
        return op.pow(a, b)
    return a * a if b == 2 else a * a * a if b == 3 else op.sqrt(a) if b > 0 else op.rsqrt(a)


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    if low is None and high is None:
        raise InvalidArgumentError("it needs a bound")
    return clamp(x, low, high)


def _lerp(a: Any, b: Any, weight: Any) -> Any:
    span = b - a
    if isinstance(weight, Tensor):
        return op.where(abs(weight) < 0.5, a + weight * span, b - span * (1 - weight))
    return a + weight * span if abs(weight) < 0.5 else b - span * (1 - weight)


def _sign(x: Tensor) -> Any:
    return x if _is_bool(x) else op.where(fc.isnan(x), 0, op.sign(x))


def _rounded(x: Tensor, decimals: int) -> Any:
    scale = 10.0 ** abs(decimals)
    return op.round(x * scale) / scale if decimals >= 0 else op.round(x / scale) * scale


@lowers("nan_to_num")
def _finite(x: Tensor, nan: Any, above: Any, below: Any) -> Any:
    if x.dtype not in dtypes.FLOATS:
        return x
    most = float(dtypes.finfo(x.dtype).max)
    result = op.where(x == math.inf, most if above is None else above, x)
    result = op.where(x == -math.inf, -most if below is None else below, result)
    return op.where(op.isnan(x), nan or 0.0, result)


def _form(approximate: str, exact: Function, tanh: Function) -> Function:
    require(approximate in ("none", "tanh"), "approximate is none or tanh")
    return tanh if approximate == "tanh" else exact


def _both(names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names.split())


def _same_names(names: str, source: Any = op) -> dict[str, Function]:
    return {name: getattr(source, name) for name in names.split()}


# By the number of operands, and by what becomes of integers.
_TABLES: dict[tuple[int, str], dict[str, Function]] = {
    (1, "to float"): {
        **_same_names(
            "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log10 log1p "
            "log2 rsqrt sigmoid sin sinh sqrt tan tanh"
        ),
        "exp2": lambda x: op.pow(2.0, x),
        "reciprocal": lambda x: 1.0 / x,
        "signbit": op.signbit,
        "angle": lambda x: op.where(op.isnan(x), x, cast(x < 0, x.dtype) * math.pi),
    },
    (1, "whole stay"): _same_names("ceil floor round trunc"),
    (1, "any"): {
        **_same_names("abs relu"),
        **_same_names("isnan isinf logical_not", fc),
        "neg": op.negative,
        "bitwise_not": op.bitwise_invert,
        "sign sgn": _sign,
        "hardtanh": _clamp,
        "threshold": lambda x, limit, value: op.where(x <= limit, cast(value, x.dtype), x),
    },
    (1, "floats"): {
        "gelu": lambda x, form: _form(form, op.gelu, op.gelu_tanh)(x),
        "silu": activations.silu,
        "leaky_relu": activations.leaky_relu,
        "elu": lambda x, alpha, scale, inner: op.where(
            x > 0, x * scale, op.expm1(x * inner) * (alpha * scale)
        ),
        "round.decimals": _rounded,
    },
    (2, "any"): {
        _both("add"): _add,
        _both("sub"): _subtract,
        _both("rsub"): lambda a, b, alpha: _subtract(b, a, alpha),
        _both("mul"): _multiply,
        _both("fmod"): _dividing(fmod),
        _both("remainder") + " remainder.Scalar_Tensor": _dividing(
            op.remainder, takes_numbers=True
        ),
        "floor_divide": _dividing(floor_divide),
        "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": _power,
        **_same_names("maximum minimum"),
        "clamp_min clamp_min.Tensor": op.maximum,
        "clamp_max clamp_max.Tensor": op.minimum,
        "fmax": lambda a, b: op.where(fc.isnan(b) | (a > b), a, b),
        "fmin": lambda a, b: op.where(fc.isnan(b) | (a < b), a, b),
        **{_both(name): getattr(op, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
        "bitwise_left_shift.Tensor " + _both("__lshift__"): op.bitwise_left_shift,
        "bitwise_right_shift.Tensor " + _both("__rshift__"): op.bitwise_right_shift,
        **_same_names("logical_and logical_or logical_xor", fc),
    },
    (2, "compared"): {
        _both("eq"): op.equal,
        _both("ne"): op.not_equal,
        _both("lt"): op.less,
        _both("le"): op.less_equal,
        _both("gt"): op.greater,
        _both("ge"): op.greater_equal,
        "nextafter": op.nextafter,
    },
    (2, "to float"): {
        _both("div"): op.divide,
        _both("copysign"): fc.copysign,
        "atan2": op.atan2,
    },
    (2, "floats"): {
        **_same_names("hypot logaddexp"),
        "gelu_backward": lambda g, x, form: _form(
            form, activations.gelu_grad, activations.gelu_tanh_grad
        )(g, x),
        "hardshrink_backward softshrink_backward": lambda g, x, limit: op.where(
            abs(x) <= limit, 0.0, g
        ),
        "sigmoid_backward": activations.sigmoid_grad,
        "tanh_backward": lambda g, y: g * (1 - y * y),
        "lerp.Scalar": _lerp,
    },
    (3, "any"): {
        "clamp clamp.Tensor": _clamp,
        "addcmul": lambda x, a, b, value: x + _scaled(a, value) * b,
    },
    (3, "floats"): {
        "addcdiv": lambda x, a, b, value: x + _scaled(a, value) / b,
        "lerp.Tensor": _lerp,
    },
}

for (_count, _domain), _table in _TABLES.items():
    for _names, _function in _table.items():
        lowers(_names, is_pointwise=True)(pointwise(_function, _count, _domain))


def _fitting(lowered: Function, start: int, *, in_working_dtype: bool = False) -> Function:
    """PyTorch converts the numbers among the arguments from `start` on to the result's dtype."""

    def checked(*arguments: Any) -> Any:
        result = lowered(*arguments)
        for x in arguments[start:]:
            fitted(x, working(result.dtype) if in_working_dtype else result.dtype)
        return result

    return checked


for _names, _start, _is_wide in (
    ("clamp clamp_min clamp_max hardtanh threshold", 1, False),
    (_both("add sub rsub"), 2, False),
    ("pow.Tensor_Scalar", 1, False),
    ("addcmul addcdiv", 3, True),
    ("lerp.Scalar", 2, True),
    ("leaky_relu elu", 1, True),
):
    for _name in _names.split():
        _function = _fitting(LOWERINGS[_name].function, _start, in_working_dtype=_is_wide)
        lowers(_name, is_pointwise=True)(_function)

_THRESHOLD = pointwise(lambda x, g, limit: op.where(x <= limit, 0, g), 2, "any")
# The result is laid out as the input is, not as the gradient.
lowers("threshold_backward", is_pointwise=True)(lambda g, x, limit: _THRESHOLD(x, g, limit))

_DIVISIONS = {
    None: pointwise(op.divide, 2, "to float"),
    "trunc": pointwise(_dividing(truncated_divide), 2, "any"),
    "floor": pointwise(_dividing(floor_divide), 2, "any"),
}


@lowers("div.Tensor_mode div.Scalar_mode", is_pointwise=True)
def _divide(a: Any, b: Any, mode: str | None) -> Any:
    require(mode in _DIVISIONS, "the rounding mode is unknown")
    return _DIVISIONS[mode](a, b)


@lowers("where.self")
def _where(condition: Tensor, a: Any, b: Any) -> Any:
    dtype = promoted([a, b])
    a = cast(a, dtype) if isinstance(a, Tensor) else filled(a, (), condition, dtype)
    return _in_memory_order(op.where, [as_mask(condition), a, cast(b, dtype)])


@lowers("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Any:
    if isinstance(value, Tensor) and value.shape:
        raise InvalidArgumentError("the value must be 0-d")
    return op.where(as_mask(mask), cast(fitted(value, x.dtype), x.dtype), x)
