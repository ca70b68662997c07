"""Reductions and the running sum: reductions.cl."""

import math

from device_sdk.plugin import Call, Executable
from device_sdk_opencl_gpu.kernels import sources, steps, teams
from device_sdk_opencl_gpu.kernels.space import axes_of
from device_sdk_opencl_gpu.kernels.steps import OUT, WORKSPACE
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice

_SOURCE = sources.Source(("teams.cl", "reductions.cl"), teams.CONSTANTS)
_FOLDS = {"mean": "sum", "any": "max", "all": "min"} | {fold: fold for fold in teams.FOLDS}


def _reduce(device: OpenCLDevice, call: Call) -> Executable:
    op, (x,), axes = steps.op_name(call), steps.required(call, 1), call.attributes["axes"]
    program = sources.program(device, _SOURCE, x.dtype, call)
    walk = axes_of(x.shape, x, call.outputs[0])
    formed = teams.form(program, walk, axes, width=program.width)
    plan = [teams.FOLDS.index(_FOLDS[op]), op == "mean", math.prod(x.shape[a] for a in axes)]
    return teams.reduction(device, call, formed, "reduce", (0, OUT), plan)


def _along_axis(device: OpenCLDevice, call: Call) -> teams.Teams:
    (x,) = steps.required(call, 1)
    program = sources.program(device, _SOURCE, x.dtype, call)
    walk = axes_of(x.shape, x, call.outputs[0])
    return teams.form(program, walk, [call.attributes["axis"]], width=1)


def _find_extreme(device: OpenCLDevice, call: Call) -> Executable:
    formed = _along_axis(device, call)
    plan = [steps.op_name(call) == "argmax"]
    return teams.reduction(device, call, formed, "find_extreme", (0, OUT), plan)


def _cumsum(device: OpenCLDevice, call: Call) -> Executable:
    formed = teams.split(_along_axis(device, call))
    operands = (0, OUT, WORKSPACE)
    passes = [
        steps.step(formed.program, "cumsum", formed.items, operands, [*formed.fields(), totals])
        for totals in ((True, False) if formed.shares > 1 else (False,))
    ]
    return steps.executable(device, call, passes, teams.workspace_size(formed))


KERNELS = {
    **dict.fromkeys(_FOLDS, _reduce),
    "argmax": _find_extreme,
    "argmin": _find_extreme,
    "cumsum": _cumsum,
}
