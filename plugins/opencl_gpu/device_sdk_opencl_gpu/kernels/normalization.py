"""Softmax, layer norm and RMS norm: normalization.cl."""

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable
from device_sdk_opencl_gpu.kernels import shares, sources, steps, teams
from device_sdk_opencl_gpu.kernels.space import Axis, axes_of, broadcast
from device_sdk_opencl_gpu.kernels.steps import OUT
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program

_SOURCE = sources.Source(("teams.cl", "normalization.cl"), teams.CONSTANTS)


def _rows(program: Program, walk: list[Axis], axis: int) -> teams.Teams:
    """Few, long rows are left to the op's decomposition, whose reductions split them."""
    rows = teams.form(program, walk, [axis], width=program.width)
    if shares.serializes(program.profile, rows.items, rows.turns // rows.members):
        raise UnsupportedError("a row is too long for one work-group")
    return rows


def _softmax(device: OpenCLDevice, call: Call) -> Executable:
    (x,) = steps.required(call, 1)
    program = sources.program(device, _SOURCE, x.dtype, call)
    walk = axes_of(x.shape, x, call.outputs[0])
    rows = _rows(program, walk, call.attributes["axis"])
    plan = [*rows.fields(), steps.op_name(call) == "log_softmax"]
    step = steps.step(program, "softmax", rows.items, (0, OUT), plan)
    return steps.executable(device, call, [step])


def _norm(device: OpenCLDevice, call: Call) -> Executable:
    (x,) = steps.required(call, 1)
    program = sources.program(device, _SOURCE, x.dtype, call)
    affine = (t and broadcast(t, x.shape) for t in call.inputs[1:])
    walk = axes_of(x.shape, x, call.outputs[0], *affine)
    rows = _rows(program, walk, len(x.shape) - 1)
    plan = [*rows.fields(), *sources.words(call.attributes["epsilon"], x.dtype)]
    operands = (0, OUT, *range(1, len(call.inputs)))
    step = steps.step(program, steps.op_name(call), rows.items, operands, plan)
    return steps.executable(device, call, [step])


KERNELS = {"softmax": _softmax, "log_softmax": _softmax, "layer_norm": _norm, "rms_norm": _norm}
