"""This rank's share of one sharded allocation, which is read and written through views."""

from device_sdk.host import Array, Layout
from device_sdk.host.interception import current_tracer, tracing
from framework_core.array_api.manipulation import broadcast_to
from framework_core.core.tensor import Tensor, op
from framework_core.distributed.sharding import geometry
from framework_core.distributed.sharding.geometry import TERMS, WHOLE, Spread
from framework_core.distributed.sharding.mesh import Mesh
from framework_core.distributed.sharding.resharding import resharded


def _start(view: Array) -> int:
    return view._offset // view.dtype.itemsize


class Storage:
    """`local` is this rank's part, under `spread`, of a dense tensor with `layout`.

    Without one, the storage is blank: it reads as zeros, and the first write chooses its spread.
    A view is any array within the fake tensor allocation that the storage stands behind.

    `origin` is the tracer's, if it was made in a trace. A graph can write to the part of a storage
    that is older than itself, but cannot replace that part.
    """

    __slots__ = ("_writes", "layout", "local", "mesh", "origin", "spread")

    def __init__(self, mesh: Mesh, layout: Layout, spread: Spread, local: Tensor | None) -> None:
        tracer = current_tracer()
        self.mesh, self.origin = mesh, tracer and tracer.origin
        self.local: Tensor | None = None
        self._writes = 0
        self._hold(layout, spread, local)

    def _hold(self, layout: Layout, spread: Spread, local: Tensor | None) -> None:
        self.layout, self.spread, writes = layout, spread, self.writes
        self.local = local if local is None or local._layout.contiguous else op.copy(local)
        self._writes += writes - self.writes

    @property
    def writes(self) -> int:
        """Grows with every write to this rank's part, even by a graph."""
        return self._writes + (0 if self.local is None else self.local._writes)

    def part(self, view: Array) -> Tensor:
        """`local`, which a blank storage gets now."""
        if self.local is None:
            tracer = current_tracer()
            with tracing(tracer if tracer and tracer.owns(view) else None):
                self._choose(view, self.mesh._everywhere)
        assert self.local is not None
        return self.local

    def _note_use(self, view: Array) -> None:
        """A trace relies on the part that it finds in its state, which `settle` would replace."""
        if (tracer := current_tracer()) is not None and not tracer.owns(view):
            tracer.communicates = True
            self.part(view)
            if TERMS in self.spread:
                tracer.assume(self, "spread", "the placement of a partial sum")

    def _cuts(self) -> Spread:
        return geometry.flattened(self.spread, self.layout.strides)

    def spread_of(self, view: Array) -> Spread:
        self._note_use(view)
        if view._layout == self.layout:
            return self.spread
        if view.dtype != self.layout.dtype or not view.size:
            return self.mesh._everywhere
        return geometry.seen_through(self._cuts(), view._layout, _start(view))

    def _expressed(self, view: Array) -> Spread:
        """The storage's spread without the parts that this view cannot express."""
        pairs = zip(self.spread, self.spread_of(view), strict=True)
        return tuple(WHOLE if seen is WHOLE else own for own, seen in pairs)

    def _under(self, spread: Spread) -> Tensor:
        assert self.local is not None
        local = resharded(self.local, self.mesh, self.layout.shape, self.spread, spread)
        return local if local._layout.contiguous else op.copy(local)

    def _within(self, local: Tensor, spread: Spread, view: Array) -> Tensor:
        """This rank's part of a view, in its dense part of the storage under `spread`."""
        if view._layout == self.layout:
            return local
        cuts = geometry.flattened(spread, self.layout.strides)
        layout, start = geometry.local_view(cuts, view._layout, _start(view), self.mesh.position)
        return local._view(layout, start * view.dtype.itemsize)

    def read(self, view: Array, wanted: Spread) -> Tensor:
        """This rank's part of a view under `wanted`. It may be in the storage's own memory."""
        self._note_use(view)
        if self.local is None or not view.size:
            shape = geometry.local_shape(view.shape, wanted, self.mesh.position)
            return broadcast_to(op.copy(False, dtype=view.dtype, device=view.device), shape)
        if view._layout == self.layout and wanted == self.spread:
            return self.local
        expressed = self._expressed(view)
        local = self._within(self._under(expressed), expressed, view)
        return resharded(local, self.mesh, view.shape, self.spread_of(view), wanted)

    def settle(self, view: Array, wanted: Spread) -> None:
        """Adds up, once and for all views, the terms that reading under `wanted` would add up."""
        tracer = current_tracer()
        if TERMS not in self.spread or (tracer is not None and self.origin != tracer.origin):
            return
        due = [
            own is TERMS and new is not TERMS for own, new in zip(self.spread, wanted, strict=True)
        ]
        if not any(due):
            return
        if view._layout.contiguous and view._layout.high == self.layout.high:
            parts = zip(self.spread_of(view), wanted, due, strict=True)
            spread = tuple(new if is_due else own for own, new, is_due in parts)
            if self._expressed(view) == self.spread and geometry.nests(spread):
                return self._hold(view._layout, spread, self.read(view, spread))
        spread = tuple(
            WHOLE if is_due else own for own, is_due in zip(self.spread, due, strict=True)
        )
        return self._hold(self.layout, spread, self._under(spread))

    def target(self, view: Array, spread: Spread) -> Tensor | None:
        """Where this rank can write its part of values with this spread, if none has to move."""
        if self.local is None:
            self._choose(view, spread)
        assert self.local is not None
        if self.spread_of(view) != spread or self._expressed(view) != self.spread:
            return None
        return self._within(self.local, self.spread, view)

    def _choose(self, view: Array, spread: Spread) -> None:
        layout = self.layout
        if view.dtype != layout.dtype:
            spread = self.mesh._everywhere
        elif view._layout != layout:
            layout = Layout(layout.dtype, (layout.size,))
            spread = geometry.cuts_for(spread, view._layout, _start(view), layout.size)
        shape = geometry.local_shape(layout.shape, spread, self.mesh.position)
        self._hold(
            layout, spread, op.copy(False, shape=shape, dtype=layout.dtype, device=view.device)
        )

    def write(self, view: Array, part: Tensor, spread: Spread) -> None:
        """Stores this rank's part of values with this spread. The storage keeps its own."""
        if self.local is None:
            self._choose(view, spread)
        part = resharded(part, self.mesh, view.shape, spread, self.spread_of(view))
        expressed = self._expressed(view)
        local = self._under(expressed)
        op.copy(part, out=self._within(local, expressed, view))
        if expressed != self.spread:
            kept = resharded(local, self.mesh, self.layout.shape, expressed, self.spread)
            op.copy(kept, out=self.local)
