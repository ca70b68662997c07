"""The collectives. Every rank of a group calls the same ones, in the same order.

Each is ordered on the current stream, and captured, as an op is. Roots and peers count within the
group.
"""

from collections.abc import Mapping

from device_sdk.host import DTypeError, InvalidArgumentError, Layout, Shape, dtypes, views
from device_sdk.host.collectives import Collective, Kind, Reduction
from device_sdk.host.interception import RECORDING, interception_flags
from framework_core.core.tensor import Tensor
from framework_core.core.variable import AutogradError
from framework_core.distributed import operations
from framework_core.distributed.groups import Group, assign
from framework_core.distributed.job import group_or_world
from framework_core.distributed.operations import Pending

_REDUCTIONS = dict(zip(("sum", "prod", "min", "max"), Reduction, strict=True))
_ALL_REDUCE, _SUM = Kind.ALL_REDUCE, Reduction.SUM


def _check(name: str, x: Tensor, *, written: bool = False) -> None:
    if not isinstance(x, Tensor):
        raise DTypeError(f"{name} takes a tensor, not {type(x).__name__}")
    if x._is_sharded:
        raise InvalidArgumentError(f"{name} takes a plain tensor, not a sharded one")
    if x._tracker is not None and x.requires_grad and interception_flags() & RECORDING:
        raise AutogradError(
            f"no gradient flows through {name}. Detach the tensor, call it under no_grad, or use "
            "sharded tensors, whose communication has gradients."
        )
    if written and x._constant:
        raise InvalidArgumentError(f"{name} cannot write to a constant")
    if written and not x._layout.contiguous and views.may_overlap_itself(x._layout):
        raise InvalidArgumentError(f"{name} cannot write to a view that repeats elements")


def _reduction(name: str, op: str, x: Tensor) -> Reduction:
    if not isinstance(op, str) or op not in _REDUCTIONS:
        raise InvalidArgumentError(f"{name}: op is one of {', '.join(_REDUCTIONS)}, not {op!r}")
    if op in ("min", "max") and x.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name}: complex numbers have no {op}")
    return _REDUCTIONS[op]


def _member(name: str, rank: int, group: Group) -> int:
    rank = views.as_int(rank, "a rank")
    if not 0 <= rank < group.size:
        raise InvalidArgumentError(f"{name}: a group of {group.size} has no rank {rank}")
    return rank


def _check_parts(name: str, x: Tensor, group: Group) -> None:
    if x.shape[:1] != (group.size,):
        raise InvalidArgumentError(
            f"{name} needs a first axis with a part for each of {group.size} ranks, not "
            f"{views.describe(x._layout)}"
        )


def _in_place(
    group: Group, kind: Kind, x: Tensor, reduction: Reduction = _SUM, root: int = 0
) -> None:
    if group.size > 1:
        source = x if kind != Kind.BROADCAST or group.rank == root else None
        target = x if kind != Kind.REDUCE or group.rank == root else None
        operations.run(group, Collective(kind, source, target, reduction, root))


def _into_new(
    group: Group, kind: Kind, x: Tensor, shape: Shape, reduction: Reduction = _SUM
) -> Tensor:
    result = Tensor._allocate(x.device, Layout(x.dtype, shape))
    if group.size > 1:
        operations.run(group, Collective(kind, x, result, reduction))
    else:
        assign(result._view(Layout(x.dtype, x.shape)), x)
    return result


def all_reduce(x: Tensor, op: str = "sum", *, group: Group | None = None) -> None:
    """Replaces `x` by the sum, prod, min or max over the ranks. All get the same bits."""
    _check("all_reduce", x, written=True)
    _in_place(group_or_world(group), _ALL_REDUCE, x, _reduction("all_reduce", op, x))


def start_all_reduce(x: Tensor, op: str = "sum", *, group: Group | None = None) -> Pending:
    """As `all_reduce`, but on a second stream, so that the current one goes on meanwhile."""
    _check("start_all_reduce", x, written=True)
    group, reduction = group_or_world(group), _reduction("start_all_reduce", op, x)
    if group.size == 1:
        return Pending(x.device)
    x = x.detach()
    return operations.start(group, Collective(_ALL_REDUCE, x, x, reduction))


def reduce(x: Tensor, root: int, op: str = "sum", *, group: Group | None = None) -> None:
    """As `all_reduce`, but only the root's `x` changes."""
    group = group_or_world(group)
    root = _member("reduce", root, group)
    _check("reduce", x, written=group.rank == root)
    _in_place(group, Kind.REDUCE, x, _reduction("reduce", op, x), root)


def broadcast(x: Tensor, root: int, *, group: Group | None = None) -> None:
    """Replaces `x` by the root's."""
    group = group_or_world(group)
    root = _member("broadcast", root, group)
    _check("broadcast", x, written=True)
    _in_place(group, Kind.BROADCAST, x, root=root)


def all_gather(x: Tensor, *, group: Group | None = None) -> Tensor:
    """Every rank's `x`, stacked along a new first axis."""
    _check("all_gather", x)
    group = group_or_world(group)
    return _into_new(group, Kind.ALL_GATHER, x, (group.size, *x.shape))


def reduce_scatter(x: Tensor, op: str = "sum", *, group: Group | None = None) -> Tensor:
    """On rank i, the reduction of every rank's `x[i]`."""
    _check("reduce_scatter", x)
    group, reduction = group_or_world(group), _reduction("reduce_scatter", op, x)
    _check_parts("reduce_scatter", x, group)
    return _into_new(group, Kind.REDUCE_SCATTER, x, x.shape[1:], reduction)


def all_to_all(x: Tensor, *, group: Group | None = None) -> Tensor:
    """On rank i, every rank's `x[i]`, stacked."""
    _check("all_to_all", x)
    group = group_or_world(group)
    _check_parts("all_to_all", x, group)
    return _into_new(group, Kind.ALL_TO_ALL, x, x.shape)


def exchange(
    sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], *, group: Group | None = None
) -> None:
    """Sends to some ranks and receives from some, all at once, so that a ring cannot deadlock."""
    _exchange("exchange", sends, receives, group_or_world(group))


def send(x: Tensor, peer: int, *, group: Group | None = None) -> None:
    """Sends `x` to another rank. Later work may wait until that has received it."""
    _exchange("send", {views.as_int(peer, "a rank"): x}, {}, group_or_world(group))


def receive(x: Tensor, peer: int, *, group: Group | None = None) -> None:
    """Replaces `x` by the next tensor that another rank sends to this one."""
    _exchange("receive", {}, {views.as_int(peer, "a rank"): x}, group_or_world(group))


def _by_peer(
    name: str, given: Mapping[int, Tensor], group: Group, *, written: bool
) -> dict[int, Tensor]:
    if not isinstance(given, Mapping):
        raise DTypeError(f"{name} takes dicts from ranks to tensors, not {type(given).__name__}")
    for x in given.values():
        _check(name, x, written=written)
    return {_member(name, peer, group): x for peer, x in given.items()}


def _exchange(
    name: str, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], group: Group
) -> None:
    sends = _by_peer(name, outgoing, group, written=False)
    receives = _by_peer(name, incoming, group, written=True)
    others = [*sends.values()]
    for x in receives.values():
        if any(map(x._relation, others)):
            raise InvalidArgumentError(f"{name}: a tensor that is received overlaps another")
        others.append(x)

    source, target = sends.pop(group.rank, None), receives.pop(group.rank, None)
    if source is not None or target is not None:
        if source is None or target is None:
            raise InvalidArgumentError(f"{name}: only one exchange can pass from a rank to itself")
        if (source.dtype, source.shape) != (target.dtype, target.shape):
            given, wanted = (views.describe(x._layout) for x in (source, target))
            raise InvalidArgumentError(f"{name}: {given} cannot be received into {wanted}")
        assign(target, source)

    if sends or receives:
        operations.run(
            group,
            *(Collective(Kind.SEND, x, None, peer=to) for to, x in sends.items()),
            *(Collective(Kind.RECEIVE, None, x, peer=peer) for peer, x in receives.items()),
        )


def barrier(*, group: Group | None = None) -> None:
    """Returns when every rank has called it, and has finished the work of its device."""
    operations.barrier(group_or_world(group))
