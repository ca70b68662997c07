"""attention and grouped_attention: attention.cl, attend_many.cl and attend_one.cl."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable, Tensor
from device_sdk_opencl_gpu.kernels import shares, sources, steps
from device_sdk_opencl_gpu.kernels.space import Space, axes_of, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import ABSENT, OUT, WORKSPACE, Ints
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice
from device_sdk_opencl_gpu.runtime.profile import Profile


def _source(profile: Profile, itemsize: int) -> sources.Source:
    chunk = 128
    while 4 * chunk * profile.width(itemsize) * itemsize > profile.local_memory:
        chunk //= 2
    files = ("attention.cl", "attend_many.cl", "attend_one.cl")
    rows = 6 if profile.variant == "cpu" else 1
    return sources.Source(files, {"CHUNK": chunk, "ROWS": rows}, min(profile.group, 64))


def _attend(
    device: OpenCLDevice, call: Call, tensors: Sequence[Tensor | None], inputs: Ints, causal: bool
) -> Executable:
    """`tensors` are in the order of AttentionPlan, and `inputs` in that of ATTENTION_OPERANDS."""
    key, value, out = (x for x in (*tensors[1:3], tensors[5]) if x is not None)
    itemsize, attributes = sources.computed(out.dtype).itemsize, call.attributes
    *leading, rows, columns = axes_of(out.shape, *tensors)
    batch, (keys, depth) = Space(simplify(leading), 1), key.shape[-2:]

    plan = [*batch.fields(0), *batch.fields(1)]
    plan += [s for pair in zip(rows.strides, columns.strides, strict=True) for s in pair]
    plan += [rows.extent, keys, depth, columns.extent, causal]
    plan += [min(attributes.get("window", 0), keys), steps.op_name(call) == "grouped_attention"]
    for name in ("scale", "softcap"):
        plan += sources.words(attributes.get(name, 0), out.dtype)

    source = _source(device.profile, itemsize)
    program = sources.program(device, source, out.dtype, call)
    # Few queries would leave most of a vector idle.
    singly = 4 * rows.extent <= program.width and key.strides[-1] == value.strides[-1] == 1
    name, together = ("attend_one", 1) if singly else ("attend_many", program.width)
    tasks = ceil_div(rows.extent, together) * ceil_div(columns.extent, source.constants["CHUNK"])
    items, operands = batch.runs * tasks * program.group, (*inputs, OUT, WORKSPACE)
    if shares.serializes(device.profile, items, depth):
        raise UnsupportedError("a query is too long for one work-item")
    partials, count = batch.runs * rows.extent * (columns.extent + 2), 1
    if device.profile.variant == "gpu":
        _, count = shares.split(device.profile, items, partials, keys)
    plan.append(count)
    made = [steps.step(program, name, items * count, operands, plan)]
    if count == 1:
        return steps.executable(device, call, made)
    made.append(steps.independent(program, "join_shares", out.size, operands[-3:], plan))
    return steps.executable(device, call, made, count * partials * itemsize)


def _attention(device: OpenCLDevice, call: Call) -> Executable:
    tensors, inputs = (*call.inputs, *call.outputs, None, None), (0, 1, 2, 3, ABSENT, ABSENT, 4)
    return _attend(device, call, tensors, inputs, call.attributes["causal"])


def _grouped_attention(device: OpenCLDevice, call: Call) -> Executable:
    """As attention over [batch, groups, the heads of a group, queries, ...].

    With one token, a group's heads take the queries' place, and so share each key and value.
    """
    (query, key, value), (lengths, mask, sinks) = steps.required(call, 3), call.inputs[3:]
    groups, is_step = key.shape[1], query.shape[1] == 1
    each, limits = query.shape[2] // groups, np.finfo(sources.computed(query.dtype))
    softcap = call.attributes["softcap"]
    if softcap and not float(limits.tiny) <= softcap <= float(limits.max):
        raise UnsupportedError(f"softcap is not a normal {limits.dtype}")

    def arranged(x: Tensor | None, labels: str) -> Tensor | None:
        if x is None:
            return None
        axes = dict(zip(labels, zip(x.shape, x.strides, strict=True), strict=True))
        if "h" in axes:
            axes |= {"g": (groups, each * axes["h"][1]), "h": (each, axes["h"][1])}
        order = "bgrhc" if is_step and "h" in axes else "bghrc"
        shape, strides = zip(*(axes.get(label, (1, 0)) for label in order), strict=True)
        return dataclasses.replace(x, shape=shape, strides=strides)

    # r and c are the rows and columns of an operand's matrices.
    given = (query, key, value, mask, None, call.outputs[0], lengths, sinks)
    tensors = [*map(arranged, given, ("brhc", "bgrc", "bgrc", "bhrc", "", "brhc", "b", "h"))]
    causal = call.attributes["causal"] and not is_step  # the last token sees every key
    return _attend(device, call, tensors, (0, 1, 2, 4, 3, 5, ABSENT), causal)


KERNELS = {"attention": _attention, "grouped_attention": _grouped_attention}
