"""Runs a planned op on this rank's parts of its operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from device_sdk.host import Device, DType, Layout, Shape, dtypes
from device_sdk.host.ops import CATALOGUE
from framework_core.array_api.manipulation import broadcast_to
from framework_core.core.tensor import Tensor, op
from framework_core.distributed import collectives
from framework_core.distributed.sharding.geometry import WHOLE, local_shape, outermost_first
from framework_core.distributed.sharding.mesh import Mesh
from framework_core.distributed.sharding.planning import Plan
from framework_core.distributed.sharding.resharding import zeros
from framework_core.lowering.basics import cast, extreme_value, trailing


class Request(NamedTuple):
    """A call of an op, as the user made it."""

    name: str
    mesh: Mesh
    device: Device
    operands: Sequence[Any]
    keywords: dict[str, Any]


def _identity(name: str, dtype: DType) -> Any:
    """What a rank with an empty shard contributes to a reduction."""
    if name in ("max", "min"):
        return extreme_value(dtype, highest=name == "min")
    return name in ("prod", "all")


def _reduced(request: Request, plan: Plan, x: Tensor, combination: str) -> Tensor:
    """A reduction over a split axis. The ranks' results for a half type meet in float32."""
    dtype, mesh = plan.result.dtype, request.mesh
    wide = dtypes.float32 if dtype in dtypes.HALVES else dtype
    reduce = getattr(op, combination)
    part: Tensor
    if x.size:
        part = reduce(cast(x, wide), **request.keywords)
    else:
        shape = local_shape(plan.result.shape, plan.spread, mesh.position)
        part = op.copy(_identity(combination, wide), shape=shape, dtype=wide, device=x.device)
    if request.name == "mean":
        part = part / (request.operands[0].size // plan.result.size)
    for dim in plan.contracted:
        if plan.spread[dim] is WHOLE:
            part = reduce(collectives.all_gather(part, group=mesh._group(dim)), axes=0)
    return part if wide == dtype else op.cast(part, dtype=dtype)


def _taken(plan: Plan, mesh: Mesh, x: Tensor, indices: Tensor, whole: Shape, axis: int) -> Tensor:
    """`take` along a split axis: the slices that this rank has, and zeros for the others."""
    axis %= x.ndim
    op.take(broadcast_to(zeros((), indices), whole[axis]), indices)  # reports a bad index
    if not x.size:
        return zeros(local_shape(plan.result.shape, plan.spread, mesh.position), x)
    positions = op.cast(indices, dtype=dtypes.int64) % whole[axis]
    mine: Any = True
    for dim, split in outermost_first(plan.operands[0]):
        if split.axis == axis:
            rank = mesh.position[dim]
            within = positions % split.period - split.bounds[rank]
            mine = mine & (within >= 0) & (within < split.share(rank))
            positions = positions // split.period * split.share(rank) + within
    taken = op.take(x, op.where(mine, positions, 0), axis=axis)
    return op.where(trailing(mine, x.ndim - axis - 1), taken, False)


def run(request: Request, plan: Plan, parts: Sequence[Any], out: Tensor | None) -> Tensor:
    """This rank's part of the result, which is written to `out` if that is given."""
    name, mesh, device, wholes, keywords = request
    shape = local_shape(plan.result.shape, plan.spread, mesh.position)
    if 0 in shape:
        return Tensor._allocate(device, Layout(plan.result.dtype, shape))
    if plan.contracted and (combination := CATALOGUE[name].combine):
        result = _reduced(request, plan, parts[0], combination)
    elif plan.contracted and name == "take":
        result = _taken(plan, mesh, parts[0], parts[1], wholes[0].shape, keywords.get("axis", 0))
    else:
        keywords = keywords | {"shape": shape} if name == "copy" else keywords
        function: Callable[..., Tensor] = getattr(op, name)
        return function(*parts, **keywords, out=out, device=device)
    return result if out is None else op.copy(result, out=out)
