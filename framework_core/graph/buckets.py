"""Spares a compiler of fixed shapes most lengths, by running them at a few longer ones."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from device_sdk.host import Array, Device, InvalidArgumentError, Layout, transfer
from device_sdk.host.programs import Program, ProgramBuilder, is_observed, is_validating
from device_sdk.host.symbolic import VALUES, Recipe, substitute, symbols_of
from framework_core.core.tensor import Tensor
from framework_core.graph import padding
from framework_core.graph.compiled import Compiled, Extents, Symbolic
from framework_core.graph.ir import Graph, Value
from framework_core.graph.passes.rewriting import Router

#: So many shapes are compiled as they are. A program that has no more never pays for padding.
_EXACT = 2
_KEPT = 32
_unpadded: ContextVar[tuple[set[Extents], bool] | None] = ContextVar("unpadded", default=None)


@contextlib.contextmanager
def unpadded(extents: set[Extents], *, collect: bool = False) -> Iterator[None]:
    """Within the block, this thread runs these extents as they are, whatever has run before.

    That suits binaries which were compiled ahead. With `collect`, all extents that occur are added.
    """
    token = _unpadded.set((extents, collect))
    try:
        yield
    finally:
        _unpadded.reset(token)


def _is_unpadded(extents: Extents) -> bool:
    if (given := _unpadded.get()) is None:
        return False
    listed, collects = given
    if collects:
        listed.add(extents)
    return extents in listed


def bucket_of(extent: int) -> int:
    """The next number with three significant bits, which is less than a quarter larger."""
    unit = 1 << max(extent.bit_length() - 3, 0)
    return -(-extent // unit) * unit


class _Resizing(NamedTuple):
    """Pads some of a run's arrays with zeros, or cuts the padding off."""

    positions: list[int]
    program: Program

    @classmethod
    def of(
        cls, device: Device, values: Sequence[Value], arrays: Sequence[Any], layouts: Sequence[Any]
    ) -> "_Resizing":
        """For arrays like these, which hold the values of a graph with symbols."""
        positions = [i for i, x in enumerate(values) if symbols_of(x.type)]
        given = [arrays[i] for i in positions]
        builder = ProgramBuilder(device, given, varying=range(len(given)), optimize=False)
        results = [builder.temporary(layouts[i]) for i in positions]
        for x, y in zip(builder.arguments, results, strict=True):
            shape = tuple(map(min, x.shape, y.shape))
            if shape != y.shape:
                builder.call("copy", [0], {"dtype": y.dtype, "shape": y.shape}, [y])
            builder.copy(*(z.viewed(Layout(z.dtype, shape, z.layout.strides)) for z in (x, y)))
        return cls(positions, builder.finish(results))

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        resized = self.program.run(Tensor, tuple(arrays[i] for i in self.positions))
        replaced = dict(zip(self.positions, resized, strict=True))
        return [replaced.get(i, x) for i, x in enumerate(arrays)]


class _Route(NamedTuple):
    """How one set of extents runs."""

    pad: _Resizing
    extras: list[Any]
    compiled: Compiled
    cut: _Resizing


class Bucketed(Symbolic):
    """Where padding provably changes no result, and takes nothing to the host."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._exact: set[Extents] = set()
        self._routes: dict[Extents, _Route | None] = {}
        self._compiled = functools.lru_cache(_KEPT)(self._compile)

    @functools.cached_property
    def _padded(self) -> tuple[Graph, list[padding.Extra], Any] | None:
        """Also what gives None for extents at which the passes would have chosen otherwise."""
        symbols = self.graph.symbols
        assert symbols is not None
        guards = Recipe(symbols, len(symbols.symbols))
        guards.check_guards()
        own, values = symbols.renewed(symbols.examples)
        graph = self.graph.substituted(values, own)
        try:
            return graph, padding.pad(graph), guards.finish(VALUES)
        except padding.UnprovenError:
            return None

    def _compile(self, buckets: Extents) -> Compiled | None:
        """None if the device lacks an op. A plan would show that only after it has compiled."""
        assert self._padded is not None
        compiled = Compiled(self._padded[0].substituted(buckets, None), optimize=False)
        router = Router(self.device)
        lacks = any(op.definition and router.route(op) == "host" for op in compiled.graph)
        return None if lacks else compiled

    def _route(self, inputs: Sequence[Any], extents: Extents) -> _Route | None:
        if self._padded is None or self._padded[2](extents) is None:
            return None
        graph, extras, _ = self._padded
        assert graph.symbols is not None
        limits = (symbol.max for symbol in graph.symbols.symbols)
        buckets = tuple(map(min, map(bucket_of, extents), limits))
        try:
            if (compiled := self._compiled(buckets)) is None:
                return None
        except InvalidArgumentError:  # such as a table that is too short for the bucket
            return None
        wanted = [x.expression for x in extras], [x.type for x in graph.outputs]
        (true, results), (padded, _) = (
            substitute(wanted, graph.symbols, at) for at in (extents, buckets)
        )
        values = [x.make(*pair) for x, *pair in zip(extras, true, padded, strict=True)]
        upload = functools.partial(transfer.from_host, Array, self.device)
        values = [upload(x) if isinstance(x, np.ndarray) else x for x in values]
        fixed = compiled.graph
        given = graph.inputs[: len(inputs)]
        pad = _Resizing.of(self.device, given, inputs, [x.type for x in fixed.inputs])
        outputs = [Array._fake(self.device, x.layout) for x in fixed.outputs]
        cut = _Resizing.of(self.device, graph.outputs, outputs, results)
        if pad.program.falls_back or cut.program.falls_back:
            return None
        if compiled.plan([*pad(inputs), *values])[0].falls_back:
            return None
        return _Route(pad, values, compiled, cut)

    def run(self, inputs: Sequence[Any], extents: Extents) -> tuple[Tensor, ...]:
        with self._lock:
            if len(self._exact) < _EXACT:
                self._exact.add(extents)
            is_costly = any(x.program.is_mostly_compiled for x in self._variants)
            is_exact = _is_unpadded(extents) or extents in self._exact
            if is_exact or not is_costly or is_observed() or is_validating():
                route = None
            elif extents in self._routes:
                route = self._routes[extents]
            else:
                if len(self._routes) == _KEPT:
                    del self._routes[next(iter(self._routes))]
                route = self._routes[extents] = self._route(inputs, extents)
        if route is None:
            return super().run(inputs, extents)
        return tuple(route.cut(route.compiled.run([*route.pad(inputs), *route.extras])))
