"""Softmax and layer norm: normalization.cl."""

import numpy as np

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


def _layer_norm(device: OpenCLDevice, call: Call) -> Executable:
    (x,) = steps.required(call, 1)
    program = sources.program(device, _SOURCE, x.dtype, call)
    affine = (t and broadcast(t, x.shape) for t in call.inputs[1:])
    walk = axes_of(x.shape, x, call.outputs[0], *affine)
    rows = _rows(program, walk, len(x.shape) - 1)
    epsilon = np.array([call.attributes["epsilon"], 0], sources.computed(x.dtype))
    plan = [*rows.fields(), *epsilon.view(np.int32)[:2]]
    step = steps.step(program, "layer_norm", rows.items, (0, OUT, 1, 2), plan)
    return steps.executable(device, call, [step])


KERNELS = {"softmax": _softmax, "log_softmax": _softmax, "layer_norm": _layer_norm}
