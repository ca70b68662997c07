"""Between floats and integers: quantization.cl, with bytes.cl."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from device_sdk.plugin import Call, Executable, Tensor
from device_sdk_opencl_gpu.kernels import sources, steps, teams
from device_sdk_opencl_gpu.kernels.space import axes_of, broadcast
from device_sdk_opencl_gpu.kernels.steps import ABSENT, OUT, Ints, Step
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program

FLOAT32 = np.dtype(np.float32)
_SOURCE = sources.Source(("teams.cl", "bytes.cl", "quantization.cl"), teams.CONSTANTS)


def flip(tensor: Tensor) -> int:
    """How bytes.cl is told the signedness."""
    return 128 if tensor.dtype == np.int8 else 0


def _conversion(program: Program, name: str, tensors: Sequence[Tensor | None], given: Ints) -> Step:
    """`tensors` are the output and the input, then any scale and zero point that are not 0-d."""
    out, x = filter(None, tensors[:2])
    plan = [flip(out) | flip(x), x.dtype == np.int32]
    return steps.per_element(program, name, tensors, given, plan)


def _convert(device: OpenCLDevice, call: Call) -> Executable:
    (x,), axis = steps.required(call, 1), call.attributes["axis"]
    program = sources.program(device, _SOURCE, FLOAT32, call)
    parameters = [broadcast(p, x.shape, axis) if p and p.shape else None for p in call.inputs[1:]]
    operands = (OUT, 0, 1, 2 if call.inputs[2] else ABSENT)
    name, out = steps.op_name(call), call.outputs[0]
    step = _conversion(program, name, [out, x, *parameters], operands)
    return steps.executable(device, call, [step])


def _dynamic_quantize(device: OpenCLDevice, call: Call) -> Executable:
    (x,), scale, zero = steps.required(call, 1), OUT - 1, OUT - 2
    program = sources.program(device, _SOURCE, FLOAT32, call)
    walked = x if x.size else dataclasses.replace(x, shape=(0,), strides=(1,))
    axes = axes_of(walked.shape, walked)
    formed = teams.form(program, axes, range(len(axes)), width=program.width)
    room = teams.workspace_size(teams.split(formed))
    made = teams.passes(formed, "choose_scale", (0, scale, zero), [room // 2])
    if x.size:
        operands = (OUT, 0, scale, zero)
        made.append(_conversion(program, "quantize", [call.outputs[0], x], operands))
    return steps.executable(device, call, made, room)


KERNELS = {"quantize": _convert, "dequantize": _convert, "dynamic_quantize": _dynamic_quantize}
