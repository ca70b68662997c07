"""Weights of 4 or 8 bits: nbits.cl, with nbits_take.cl, nbits_matvec.cl or a tiled product."""

from collections.abc import Sequence

import numpy as np

from device_sdk import UnsupportedError
from device_sdk.plugin import Call, Executable, Tensor
from device_sdk_opencl_gpu.kernels import products, shares, sources, steps, teams
from device_sdk_opencl_gpu.kernels.space import Axis, Space, axes_of, broadcast, power_of_two
from device_sdk_opencl_gpu.kernels.steps import FAULT, OUT
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice, Program

_PIECE = 16  # weights; see nbits.cl
_OUTPUTS = 4  # of a team in matvec_nbits
_FEW_ROWS = 4  # for which reading the matrix again costs less than staging it in tiles


def _matrix(call: Call, operands: Sequence[Tensor | None]) -> list[int]:
    """The fields of a Matrix."""
    weight, _, zero_points = operands
    assert weight is not None
    if weight.size and weight.strides[1] != 1:
        raise UnsupportedError("the bytes of a packed row must be neighbours")
    rows, columns = axes_of(weight.shape, *operands)
    shift = (call.attributes["group_size"] // _PIECE).bit_length() - 1
    are_bytes = zero_points is not None and zero_points.dtype == np.uint8
    return [*rows.strides, *columns.strides, shift, are_bytes]


def _take(device: OpenCLDevice, call: Call) -> Executable:
    (table, indices), out = steps.required(call, 2), call.outputs[0]
    plan = _matrix(call, (table, *call.inputs[2:]))
    files = ("indices.cl", "nbits.cl", "nbits_take.cl")
    source = sources.Source(files, {"NBITS": call.attributes["bits"]})
    program = sources.program(device, source, out.dtype, call)
    count, pieces = out.shape[0], out.shape[1] // _PIECE
    plan += [table.shape[0], 0, indices.dtype.itemsize == 8]
    plan += [count, pieces, indices.strides[0], *out.strides]
    step = steps.independent(program, "take_nbits", count * pieces, (0, 2, 3, 1, OUT, FAULT), plan)
    return steps.executable(device, call, [step])


def _teams(program: Program, m: Axis, n: Axis, pieces: int) -> teams.Teams:
    """A team is as large as its reads need to coalesce, or larger if the device would be idle."""
    outputs = Space([n, m], _OUTPUTS)
    wanted = max(power_of_two(program.profile.parallelism // outputs.runs), teams.NEIGHBORS)
    members = min(wanted, power_of_two(pieces // 4), program.group)
    terms = Space([Axis(pieces, (0,) * 4)], 1)
    return teams.Teams(program, outputs, terms, across=False, members=members, turns=pieces)


def _linear(device: OpenCLDevice, call: Call) -> Executable:
    (x,), (bias, residual), out = steps.required(call, 1), call.inputs[4:], call.outputs[0]
    matrix, profile = _matrix(call, call.inputs[1:4]), device.profile
    tiles = products.DEFAULT_TILES[profile.variant]
    tiles = tiles._replace(depth=max(tiles.depth, _PIECE))
    tiles = products.fitted(profile, tiles, sources.computed(out.dtype).itemsize)
    files = ("nbits.cl", *products.files(profile.variant), "nbits_matvec.cl")
    constants = products.constants(tiles) | {"NBITS": call.attributes["bits"], "OUTPUTS": _OUTPUTS}
    source = sources.Source(files, constants, group=tiles.group)
    program = sources.program(device, source, out.dtype, call)

    m, n = axes_of(out.shape, x, None, bias and broadcast(bias, out.shape), out, residual)
    n = Axis(n.extent, (0, 1, *n.strides[2:]))
    k, operands = Axis(x.shape[1], (x.strides[1], 0, 0, 0, 0)), (*range(6), OUT)
    formed = _teams(program, m, n, k.extent // _PIECE)
    is_long = shares.serializes(profile, formed.items, formed.turns // formed.members)
    if k.extent and (m.extent > _FEW_ROWS or is_long):
        product = products.Product(program, tiles, [], m, n, k, operands)
        return products.tiled(device, call, product, matrix=matrix)
    plan = [*formed.fields(), *formed.outputs.fields(1), *matrix, x.strides[1]]
    step = steps.step(program, "matvec_nbits", formed.items, operands, plan)
    return steps.executable(device, call, [step])


KERNELS = {"linear_nbits": _linear, "take_nbits": _take}
