"""Ops that create, convert and rearrange elements: movement.cl, cast.cl and random.cl."""

import dataclasses

import numpy as np

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable, Tensor
from device_sdk_opencl_gpu.kernels import sources, steps
from device_sdk_opencl_gpu.kernels.space import Space, axes_of, ceil_div, simplify
from device_sdk_opencl_gpu.kernels.steps import OUT, Step
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice

_INTEGERS = (f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
_TARGETS = ("bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64")
_CAST = sources.Source(("conversions.cl", "cast.cl"), sources.numbered("TO", _TARGETS))
_RANDOM = sources.Source(("random.cl",))


def as_words(*tensors: Tensor) -> list[Tensor]:
    """The tensors as unsigned integers, with a last axis for a complex128's two halves."""
    halves = 2 if any(x.dtype.itemsize == 16 for x in tensors) else 1

    def convert(x: Tensor) -> Tensor:
        if x.dtype.itemsize < 16:
            dtype, strides = sources.unsigned(x.dtype), (*x.strides, 0)
        elif x.is_scalar:
            raise UnsupportedError("a host scalar has at most 8 bytes")
        else:
            dtype, strides = np.dtype(np.uint64), (*(2 * stride for stride in x.strides), 1)
        return dataclasses.replace(x, dtype=dtype, shape=(*x.shape, halves), strides=strides)

    return [convert(x) for x in tensors]


def _movement(device: OpenCLDevice) -> sources.Source:
    tile = next((n for n in (32, 16) if 16 * n * n <= device.profile.local_memory), 8)
    return sources.Source(("movement.cl",), {"TILE": tile})


def copy_step(
    device: OpenCLDevice, call: Call, out: Tensor, x: Tensor, operands: tuple[int, int]
) -> Step:
    out, x = as_words(out, x)
    source = _movement(device)
    program, tile = sources.program(device, source, x.dtype, call), source.constants["TILE"]
    inner, *outer = axes = simplify(axes_of(out.shape, out, x))
    rows = next((a for a in outer if a.strides[1] == 1 and a.extent >= tile // 2), None)
    if rows and inner.strides[0] == 1 and abs(inner.strides[1]) > 1 and inner.extent >= tile // 2:
        batch = Space(simplify(a for a in outer if a is not rows), 1)
        tiles = batch.runs * ceil_div(rows.extent, tile) * ceil_div(inner.extent, tile)
        plan = [*batch.fields(), rows.extent, inner.extent, rows.strides[0], inner.strides[1]]
        return steps.step(program, "transpose", tiles * program.group, operands, plan)
    space = Space(axes, program.width)
    return steps.independent(program, "copy", space.runs, operands, space.fields())


def cast_step(
    device: OpenCLDevice, call: Call, out: Tensor, x: Tensor, operands: tuple[int, int]
) -> Step:
    sources.require_real(device.profile, out.dtype)
    program = sources.program(device, _CAST, x.dtype, call)
    return steps.per_element(program, "cast", (out, x), operands, [_TARGETS.index(out.dtype.name)])


def copy(device: OpenCLDevice, call: Call) -> Executable:
    (x,) = steps.required(call, 1)
    return steps.executable(device, call, [copy_step(device, call, call.outputs[0], x, (OUT, 0))])


def _cast(device: OpenCLDevice, call: Call) -> Executable:
    (x,) = steps.required(call, 1)
    return steps.executable(device, call, [cast_step(device, call, call.outputs[0], x, (OUT, 0))])


def _where(device: OpenCLDevice, call: Call) -> Executable:
    out, *inputs = as_words(call.outputs[0], *steps.required(call, 3))
    program = sources.program(device, _movement(device), out.dtype, call)
    step = steps.per_element(program, "where", (out, *inputs), (OUT, 0, 1, 2))
    return steps.executable(device, call, [step])


def _iota(device: OpenCLDevice, call: Call) -> Executable:
    out = call.outputs[0]
    sources.require_real(device.profile, out.dtype)
    program = sources.program(device, _CAST, np.dtype(np.int64), call)
    step = steps.per_element(program, "iota", (out,), (OUT,), [_TARGETS.index(out.dtype.name)])
    return steps.executable(device, call, [step])


def _random_bits(device: OpenCLDevice, call: Call) -> Executable:
    out = call.outputs[0]
    program = sources.program(device, _RANDOM, out.dtype, call)
    (axis,) = axes_of(out.shape, out)
    blocks, plan = ceil_div(axis.extent, 4), [axis.extent, axis.strides[0]]
    step = steps.independent(program, "random_bits", blocks, (OUT, 0, 1), plan)
    return steps.executable(device, call, [step])


KERNELS = {"copy": copy, "cast": _cast, "where": _where, "iota": _iota, "random_bits": _random_bits}
