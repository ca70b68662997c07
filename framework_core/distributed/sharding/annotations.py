"""What places tensors on a mesh: one at a time, or a module's parameters and activations."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from device_sdk.host import DTypeError, Error, InvalidArgumentError, Shape, dtypes, views
from device_sdk.host.arguments import suggestion
from framework_core.autograd import AutogradError
from framework_core.core.arguments import ShapeLike, checked
from framework_core.core.formula import unrecorded
from framework_core.core.tensor import Tensor, op
from framework_core.distributed.sharding.geometry import TERMS, Spread, local_shape
from framework_core.distributed.sharding.mesh import Mesh
from framework_core.distributed.sharding.placements import Placement, Replicate, check_form, resolve
from framework_core.distributed.sharding.tensor import (
    ShardedTensor,
    assembled,
    pinned,
    placed,
    recorded,
)
from framework_core.nn.module import Module, named_modules, replaced, unwrapped

M = TypeVar("M", bound=Module)
Placements = Sequence[Placement]


def _check_mesh(mesh: Mesh) -> None:
    if not isinstance(mesh, Mesh):
        raise DTypeError(f"{type(mesh).__name__} is not a Mesh")


def _spread(x: Tensor, shape: Shape, mesh: Mesh, placements: Placements) -> Spread:
    _check_mesh(mesh)
    spread = resolve(placements, tuple(map(int, shape)), mesh.shape)
    if TERMS in spread and x.dtype == dtypes.bool_:
        raise DTypeError("bools cannot be the terms of a sum")
    return spread


@checked
def shard_tensor(x: Tensor, /, mesh: Mesh, placements: Placements) -> ShardedTensor:
    """A copy of `x` with these placements, one for each axis of the mesh. Gradients flow back.

    `x` is sharded already, or is a plain tensor with the same values on every rank.
    """
    return recorded(x, placed(x, mesh, _spread(x, x.shape, mesh, placements)))


@checked
def from_local(
    part: Tensor, /, mesh: Mesh, placements: Placements, *, shape: ShapeLike
) -> ShardedTensor:
    """The tensor of this shape of which each rank gives its own part. Nothing is communicated."""
    if part._is_sharded:
        raise DTypeError("a rank's part is a plain tensor; use shard_tensor to reshard")
    if part.requires_grad:
        raise AutogradError("from_local: no gradient flows to a rank's part; detach() it first")
    whole = tuple(map(int, views.as_shape(shape)))
    spread = _spread(part, whole, mesh, placements)
    if part.shape != (expected := local_shape(whole, spread, mesh.position)):
        raise InvalidArgumentError(
            f"the rank at {mesh.position} holds {expected} of {whole} under {list(placements)}"
        )
    with unrecorded():
        return assembled(op.copy(pinned(part)), mesh, whole, spread)


def _placed(given: Any, mesh: Mesh, placements: Placements | None) -> Any:
    """Reshards a tensor, or those in a tuple or a list."""
    if placements is None:
        return given
    if not isinstance(given, tuple | list):
        return _placed([given], mesh, placements)[0]
    tensors = {id(x): x for x in given if isinstance(x, Tensor)}
    moved = {key: shard_tensor(x, mesh, placements) for key, x in tensors.items()}
    return getattr(given, "_make", type(given))([moved.get(id(x), x) for x in given])


class _Forward:
    """Stands in for a module's `forward`, and reshards what goes in and what comes out."""

    def __init__(self, module: Module, mesh: Mesh) -> None:
        self.inner, self.mesh = module.forward, mesh
        self.inputs: Placements | None = None
        self.outputs: Placements | None = None

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        result = self.inner(*_placed(inputs, self.mesh, self.inputs), **keywords)
        return _placed(result, self.mesh, self.outputs)

    def __repr__(self) -> str:
        sides = (("inputs", self.inputs), ("outputs", self.outputs))
        return ", ".join(f"{side}={list(given)}" for side, given in sides if given)


def _matched(
    what: str, patterns: Mapping[str, Placements] | None, named: Mapping[str, Any]
) -> dict[int, tuple[str, Placements]]:
    """The name and the placements of each object that a pattern matches, by its id."""
    if not isinstance(patterns, Mapping | None):
        raise DTypeError(f"shard_module: {what} must map names to placements")
    found: dict[int, tuple[str, Placements]] = {}
    for pattern, placements in (patterns or {}).items():
        names = [n for n in named if fnmatch.fnmatchcase(n, str(pattern))]
        if not names:
            raise InvalidArgumentError(
                f"shard_module: {pattern!r} in {what} matches nothing. "
                f"{suggestion(str(pattern), named)}"
            )
        for name in names:
            other, earlier = found.setdefault(id(named[name]), (name, placements))
            if earlier != placements:
                same = "" if other == name else f", which is also {other!r},"
                raise InvalidArgumentError(
                    f"shard_module: {name!r}{same} is given both {earlier} and {placements}"
                )
    return found


def shard_module(
    module: M,
    /,
    mesh: Mesh,
    parameters: Mapping[str, Placements] | None = None,
    *,
    inputs: Mapping[str, Placements] | None = None,
    outputs: Mapping[str, Placements] | None = None,
) -> M:
    """Replaces a module's tensors by sharded ones with rank 0's values, and returns the module.

    `parameters` places tensors by their names in the state; the others are replicated. `inputs`
    and `outputs` name modules within it, or itself by "", and reshard the tensors that they are
    given by position and that they return. A name may hold the wildcards of `fnmatch`.
    """
    if not isinstance(module, Module) or unwrapped(module) is not module:
        raise DTypeError(f"shard_module takes a module, not {type(module).__name__}")
    _check_mesh(mesh)
    tensors = module._arrays()
    modules = named_modules(module)
    chosen = _matched("parameters", parameters, tensors)
    sides = {"inputs": inputs, "outputs": outputs}
    activations = {side: _matched(side, given, modules) for side, given in sides.items()}
    spreads = {}
    for name, x in tensors.items():
        default = x.placements if isinstance(x, ShardedTensor) and x.mesh == mesh else None
        _, placements = chosen.get(id(x), (name, default or [Replicate()] * len(mesh.shape)))
        try:
            spreads[id(x)] = _spread(x, x.shape, mesh, placements)
        except Error as error:
            raise type(error)(f"shard_module: {name!r}: {error}") from None
    for found in activations.values():
        for _, placements in found.values():
            check_form(placements, mesh.shape)

    def sharded(x: Any) -> Any:
        if id(x) not in spreads:
            return x
        with unrecorded():
            source = x if x._is_sharded else mesh._from_first(x.detach())
        result = placed(source, mesh, spreads[id(x)])
        result.requires_grad = x.is_leaf
        return result

    replaced(module, sharded, {})
    for side, found in activations.items():
        for name, placements in found.values():
            members = vars(modules[name])
            if not isinstance(members.get("forward"), _Forward):
                members["forward"] = _Forward(modules[name], mesh)
            members["forward"].mesh = mesh
            setattr(members["forward"], side, placements)
    return module
