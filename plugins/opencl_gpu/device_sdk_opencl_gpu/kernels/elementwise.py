"""Elementwise ops: map.cl, with arithmetic.cl, functions.cl or angles.cl."""

from device_sdk.plugin import Call, Executable
from device_sdk_opencl_gpu.kernels import sources, steps
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice

_CHEAP = (
    *("add", "subtract", "multiply", "divide", "negative", "abs", "sign", "sqrt", "rsqrt"),
    *("maximum", "minimum", "clip", "relu", "floor", "ceil", "trunc", "round"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"),
    *("bitwise_left_shift", "bitwise_right_shift"),
)
_COSTLY_FOR_FLOATS = (
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "gelu", "gelu_tanh"),
    *("silu", "pow", "floor_divide", "remainder"),
)
_ANGLES = ("asin", "acos", "atan", "atan2")
OPS = _CHEAP + _COSTLY_FOR_FLOATS + _ANGLES
#: A chain sets ONLY_OP in each instance of `apply`, so that its other cases are never compiled.
CONSTANTS = sources.numbered("OP", OPS) | {"ONLY_OP": -1}


def files(op: str, dtype: sources.DType) -> tuple[str, ...]:
    """Those that define `apply` for the op."""
    if op in _ANGLES:
        return ("angles.cl",)
    costly = op in _COSTLY_FOR_FLOATS and sources.is_float(dtype)
    return ("activations.cl", "functions.cl") if costly else ("arithmetic.cl",)


def _prepare(device: OpenCLDevice, call: Call) -> Executable:
    op, inputs, out = steps.op_name(call), steps.required(call, 3), call.outputs[0]
    dtype = inputs[0].dtype
    source = sources.Source((*files(op, dtype), "map.cl"), CONSTANTS)
    program = sources.program(device, source, dtype, call)
    operands = (steps.OUT, *range(len(inputs)), *[steps.ABSENT] * (3 - len(inputs)))
    plan = [OPS.index(op), out.dtype != dtype]
    step = steps.per_element(program, "map", (out, *inputs), operands, plan)
    return steps.executable(device, call, [step])


KERNELS = dict.fromkeys(OPS, _prepare)
