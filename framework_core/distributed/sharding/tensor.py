"""The sharded tensor, and the path of an op that has one among its operands."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from device_sdk.host import Array, Device, DType, HostArray, Layout, views
from device_sdk.host.backends import Backend
from device_sdk.host.interception import RECORDING, check_outs, current_tracer, interception_flags
from device_sdk.host.ops import CATALOGUE
from framework_core.autograd.graph import Flow, Gradient, Move
from framework_core.core import dlpack
from framework_core.core.formula import unrecorded
from framework_core.core.tensor import Tensor, op, ops
from framework_core.core.variable import Variable
from framework_core.distributed.sharding import execution, planning
from framework_core.distributed.sharding.geometry import TERMS, Spread, local_shape, summed
from framework_core.distributed.sharding.mesh import Mesh
from framework_core.distributed.sharding.placements import Placement, describe
from framework_core.distributed.sharding.resharding import resharded
from framework_core.distributed.sharding.storage import Storage
from framework_core.io import CheckpointError

T = TypeVar("T", bound=Tensor)


class Form(NamedTuple):
    """All that makes a sharded tensor, except this rank's part of it."""

    mesh: Mesh
    layout: Layout
    spread: Spread

    @property
    def part_layout(self) -> Layout:
        shape = local_shape(self.layout.shape, self.spread, self.mesh.position)
        return Layout(self.layout.dtype, shape)

    def around(self, part: Tensor) -> "ShardedTensor":
        return _tensor(part.device, self.layout, Storage(*self, part))

    def part_of(self, x: Tensor) -> Tensor:
        """Of any tensor with this shape, in new memory."""
        return _own_part(x, self.mesh, self.spread)


def pinned(x: Any) -> Any:
    """Shards are laid out by plain numbers, so a trace that has symbols must give them up."""
    return x if (tracer := current_tracer()) is None else tracer.pinned(x)


class ShardedTensor(Tensor):
    """A tensor whose values lie on the ranks of a mesh. Its shape is that of the whole.

    Every rank must do the same things with it, in the same order, reading its values included.
    """

    __slots__ = ("_storage",)
    _storage: Storage
    _is_sharded = True

    @property
    def mesh(self) -> Mesh:
        return self._storage.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One for each axis of the mesh."""
        return describe(self._spread, self.shape, self.mesh.shape)

    def local(self) -> Tensor:
        """A copy of this rank's part, through which no gradient flows."""
        with unrecorded():
            return op.copy(self._storage.read(self, self._spread))

    def gather(self) -> Tensor:
        """A plain tensor with all the values, on every rank. Gradients flow through it."""
        return recorded(self, self._whole())

    def numpy(self) -> HostArray:
        with unrecorded():
            return self._storage.read(self, self.mesh._everywhere).numpy()

    def __repr__(self) -> str:
        place = f", mesh={self.mesh}, placements={list(self.placements)})"
        return self._text("ShardedTensor(", place)

    def __dlpack__(self, /, *, copy: bool | None = None, **keywords: Any) -> Any:
        return self._map() if copy is False else self._whole().__dlpack__(copy=copy, **keywords)

    def _set_requires_grad(self, wanted: bool) -> None:
        Variable.requires_grad.fset(self, wanted)  # type: ignore[attr-defined]
        if self.is_leaf:
            self._tracker.fit = functools.partial(_fitted, self.mesh, summed(self._spread))

    requires_grad = Variable.requires_grad.setter(_set_requires_grad)  # type: ignore[attr-defined]

    @property
    def _spread(self) -> Spread:
        return self._storage.spread_of(self)

    # What a plain tensor does with its own memory.

    @classmethod
    def _allocate(cls, device: Any, layout: Layout, /) -> Any:
        return Tensor._allocate(device, layout)

    def _on(self, storage: Storage) -> Self:
        self._storage = storage
        if (tracer := current_tracer()) is not None:
            tracer.communicates = True
            tracer.sharded.append(weakref.ref(self))
        return self

    def _view(self, layout: Layout, byte_shift: int = 0, /) -> Self:
        return super()._view(*pinned((layout, byte_shift)))._on(self._storage)

    def _alias(self) -> Self:
        return super()._alias()._on(self._storage)

    @property
    def _writes(self) -> int:  # type: ignore[override]
        return super()._writes + self._storage.writes

    def _embody(self, real: Any, /) -> None:
        if self._block:
            super()._embody(real)
        self._storage = real._storage

    def _blank(self, layout: Layout) -> Tensor:
        layout = pinned(layout)
        dense = layout if layout.contiguous else views.span(layout)
        return _tensor(self.device, layout, Storage(self.mesh, dense, self.mesh._everywhere, None))

    def _filled(self, value: Tensor | complex, dtype: DType) -> Tensor:
        spread = summed(self._spread)
        shape = local_shape(self.shape, spread, self.mesh.position)
        local = Tensor._allocate(self.device, Layout(dtype, shape))
        result = assembled(local, self.mesh, self.shape, spread)
        return op.copy(value, shape=self.shape, dtype=dtype, out=result)

    def _whole(self) -> Tensor:
        return _own_part(self, self.mesh, self.mesh._everywhere)

    def _span(self) -> Self:
        layout = self._layout
        return self if layout.contiguous else self._view(views.span(layout), layout.low)

    def _download(self, target: Any, /) -> None:
        self._span()._whole()._download(target)

    def _upload(self, source: Any, /) -> None:
        with unrecorded():
            span = self._span()
            values = Tensor._allocate(self.device, span._layout)
            values._upload(source)
            op.copy(values, out=span)

    def _map(self) -> NoReturn:
        raise dlpack.SharingError("a sharded tensor has no one memory to share; gather() it")

    # How it enters and leaves a graph, which holds only plain tensors.

    def _apart(self) -> tuple[Tensor, Form]:
        """Of the whole storage, of which this may be a view."""
        storage = self._storage
        return storage.part(self), Form(storage.mesh, storage.layout, storage.spread)

    def _gradient_form(self) -> Form:
        return Form(self.mesh, Layout(self.dtype, self.shape), summed(self._spread))

    def _own_copy(self) -> "ShardedTensor":
        return placed(self, self.mesh, self._spread)

    def _write_once(self, write: Callable[..., None], values: Iterator[HostArray]) -> None:
        """Rank 0 writes a file of values that all ranks gather in turn. All learn how it went."""
        failure = ""
        if not any(self.mesh.position):
            try:
                write(values)
            except CheckpointError as error:
                failure = str(error)
        deque(values, maxlen=0)
        if failure := self.mesh._first_text(failure):
            raise CheckpointError(failure)

    def _stand_in(
        self,
        name: str,
        device: Device,
        operands: Sequence[Any],
        outs: Sequence[Tensor],
        keywords: dict[str, Any],
        kind: type[Array],
    ) -> Any:
        """The native host calls this in place of an op's program."""
        keywords.pop("out", None)
        keywords.pop("device", None)
        if (tracer := current_tracer()) is not None:
            operands, outs = tracer.pinned((tuple(operands), tuple(outs)))
            keywords = {key: tracer.pinned(value) for key, value in keywords.items()}
        if outs:  # so that every rank raises, whatever its part
            definition = Backend.of(device).op(name)
            layouts = [x._layout if isinstance(x, Array) else _kind(x) for x in operands]
            signature = definition.signature(layouts, keywords, device.info.has_float64)
            check_outs(definition, signature, outs)
        home = next((x for x in outs if isinstance(x, ShardedTensor)), self)
        return _call(execution.Request(name, home.mesh, device, operands, keywords), outs)


def _kind(x: Any) -> type | None:
    return None if x is None else x.__class__  # which a number that is traced gives as its kind


def _tensor(device: Device, layout: Layout, storage: Storage) -> ShardedTensor:
    return ShardedTensor._fake(device, layout)._on(storage)


def assembled(local: Tensor, mesh: Mesh, shape: tuple[int, ...], spread: Spread) -> ShardedTensor:
    """The tensor of which `local` is this rank's part. It takes over the memory."""
    return Form(mesh, Layout(local.dtype, shape), spread).around(local)


def _storage_on(x: Any, mesh: Mesh) -> Storage | None:
    return x._storage if isinstance(x, ShardedTensor) and x.mesh.shape == mesh.shape else None


def _spread_on(x: Tensor, mesh: Mesh) -> Spread:
    """A plain tensor counts as replicated, and so does one on another mesh, once gathered."""
    storage = _storage_on(x, mesh)
    return storage.spread_of(x) if storage else mesh._everywhere


def _part(x: Tensor, mesh: Mesh, spread: Spread) -> Tensor:
    if storage := _storage_on(x, mesh):
        return storage.read(x, spread)
    return resharded(x._whole(), mesh, x.shape, mesh._everywhere, spread)


def _own_part(x: Tensor, mesh: Mesh, spread: Spread) -> Tensor:
    """This rank's part under `spread`, dense and in new memory."""
    with unrecorded():
        part = _part(x, mesh, spread)
        held = x._storage.local if isinstance(x, ShardedTensor) else x
        is_new = held is not None and part._block != held._block
        fills = part._layout.contiguous and part._layout.high == part._bytes
        return part._alias() if is_new and fills else op.copy(part)


def placed(x: Tensor, mesh: Mesh, spread: Spread) -> ShardedTensor:
    """A copy of any tensor with this spread. Nothing is recorded."""
    x = pinned(x)
    return assembled(_own_part(x, mesh, spread), mesh, x.shape, spread)


def _fitted(mesh: Mesh, spread: Spread, gradient: Tensor) -> Tensor:
    storage = _storage_on(gradient, mesh)
    if storage and storage.local is not None and storage.spread_of(gradient) == spread:
        return gradient
    return placed(gradient, mesh, spread)


class _Reshard(Move):
    """The gradient goes back to where the source was. That of each term is the sum's."""

    __slots__ = ("home",)

    def __init__(self, source: Tensor, result: Tensor) -> None:
        super().__init__(source, result, "shard_tensor")
        self.home = (
            (source.mesh, summed(source._spread)) if isinstance(source, ShardedTensor) else None
        )

    def backward(self, gradient: Gradient, retain: bool) -> Flow:
        given = gradient.value
        value = given._whole() if self.home is None else _fitted(*self.home, given)
        return [(self.edge, gradient if value is given else Gradient(value, True))]


def recorded(source: Tensor, copy: T) -> T:
    """Lets gradients flow from a copy in another place back to its source."""
    if source.requires_grad and interception_flags() & RECORDING:
        copy._tracker = _Reshard(source, copy)
    return copy


def _operand(x: Any, mesh: Mesh, spread: Spread) -> Any:
    if not isinstance(x, Tensor):
        return x
    if storage := _storage_on(x, mesh):
        storage.settle(x, spread)
    return _part(x, mesh, spread)


def _store(out: Tensor, part: Tensor, mesh: Mesh, spread: Spread) -> None:
    if not out.size:
        return
    if storage := _storage_on(out, mesh):
        storage.write(out, part, spread)
    else:
        op.copy(resharded(part, mesh, out.shape, spread, mesh._everywhere), out=out)


def _call_whole(request: execution.Request, outs: Sequence[Tensor]) -> Any:
    name, mesh, device, operands, keywords = request
    wholes = [_operand(x, mesh, mesh._everywhere) for x in operands]
    made = getattr(ops, name)(*wholes, **keywords, device=device)
    results = made if isinstance(made, tuple) else (made,)
    for out, result in zip(outs, results, strict=False):
        _store(out, result, mesh, mesh._everywhere)
    if outs:
        return None
    tensors = tuple(assembled(x, mesh, x.shape, mesh._everywhere) for x in results)
    return tensors if isinstance(made, tuple) else tensors[0]


def _call(request: execution.Request, outs: Sequence[Tensor]) -> Any:
    name, mesh, device, operands, keywords = request
    if name not in CATALOGUE:
        return _call_whole(request, outs)
    out = outs[0] if outs else None
    storage = _storage_on(out, mesh)
    is_open = out is None or (storage and storage.local is None)
    described = tuple(
        planning.Operand(x._layout, _spread_on(x, mesh)) if isinstance(x, Tensor) else _kind(x)
        for x in operands
    )
    wanted = None if is_open else _spread_on(outs[0], mesh)
    plan = planning.plan(name, mesh.shape, described, wanted, device.info.has_float64, **keywords)
    if plan is None:
        return _call_whole(request, outs)
    parts = [_operand(x, mesh, spread) for x, spread in zip(operands, plan.operands, strict=True)]
    target = storage.target(outs[0], plan.spread) if storage else None
    part = execution.run(request, plan, parts, target)
    if out is not None:
        return _store(out, part, mesh, plan.spread) if target is None else None
    result = assembled(part, mesh, plan.result.shape, plan.spread)
    if result.size == 1 and TERMS in plan.spread:  # so that one rank alone can print a loss
        result._storage.settle(result, mesh._everywhere)
    return result
