"""Attention: attention.cl, with attend_many.cl or attend_one.cl."""

import numpy as np

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable
from device_sdk_opencl_gpu.kernels import shares, sources, steps
from device_sdk_opencl_gpu.kernels.space import Space, axes_of, ceil_div, simplify
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice
from device_sdk_opencl_gpu.runtime.profile import Profile


def _source(profile: Profile, name: str, itemsize: int) -> sources.Source:
    chunk = 128
    while 4 * chunk * profile.width(itemsize) * itemsize > profile.local_memory:
        chunk //= 2
    files = ("attention.cl", f"{name}.cl")
    rows = 6 if profile.variant == "cpu" else 1
    return sources.Source(files, {"CHUNK": chunk, "ROWS": rows}, min(profile.group, 64))


def _prepare(device: OpenCLDevice, call: Call) -> Executable:
    (_, key, value), out = steps.required(call, 3), call.outputs[0]
    computed = sources.computed(out.dtype)
    *leading, rows, columns = axes_of(out.shape, *call.inputs, out)
    batch, (keys, depth) = Space(simplify(leading), 1), key.shape[-2:]

    plan = [*batch.fields(0), *batch.fields(1)]
    plan += [s for pair in zip(rows.strides, columns.strides, strict=True) for s in pair]
    plan += [rows.extent, keys, depth, columns.extent, call.attributes["causal"]]
    with np.errstate(over="ignore"):
        plan += [*np.array([call.attributes["scale"], 0], computed).view(np.int32)[:2]]

    # Few queries would leave most of a vector idle.
    width = device.profile.width(computed.itemsize)
    singly = 4 * rows.extent <= width and key.strides[-1] == value.strides[-1] == 1
    name, together = ("attend_one", 1) if singly else ("attend_many", width)
    source = _source(device.profile, name, computed.itemsize)
    program = sources.program(device, source, out.dtype, call)
    tasks = ceil_div(rows.extent, together) * ceil_div(columns.extent, source.constants["CHUNK"])
    items, operands = batch.runs * tasks * program.group, (*range(5), steps.OUT, steps.WORKSPACE)
    if shares.serializes(device.profile, items, depth):
        raise UnsupportedError("a query is too long for one work-item")
    partials = batch.runs * rows.extent * (columns.extent + 2)
    share, count = keys, 1
    if device.profile.variant == "gpu":
        share, count = shares.split(device.profile, items, partials, keys)
    plan += [share, count]
    made = [steps.step(program, name, items * count, operands, plan)]
    if count == 1:
        return steps.executable(device, call, made)
    made.append(steps.independent(program, "join_shares", out.size, operands[4:], plan))
    return steps.executable(device, call, made, count * partials * computed.itemsize)


KERNELS = {"attention": _prepare}
