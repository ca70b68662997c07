"""Runs a model whose inputs' shapes keep changing, without a trace for each."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from device_sdk.host import Device, DeviceError, Error, Shape
from device_sdk.host.interception import EVERY_OP, current_tracer, interception_flags
from device_sdk.host.programs import is_observed
from framework_core.core.tensor import Tensor
from framework_core.graph.template import Grid, Point, Template, UnprovenError
from framework_core.onnx import symbolic
from framework_core.onnx.context import Value
from framework_core.onnx.graph import SEGMENT_CACHE, Graph, Values, collected
from framework_core.onnx.polynomials import Polynomial, at
from framework_core.onnx.shape_rules import need

#: The slot and the shape of each input.
Key: TypeAlias = tuple[tuple[int, Shape], ...]

#: A new shape gets a template once this many have been traced. After a failure, or with all the
#: templates that are kept, it takes four times as many.
PATIENCE = 3
#: A shape is traced when it comes this often within `_WINDOW` calls that had no trace.
REPEATS = 8
_WINDOW = REPEATS * SEGMENT_CACHE
_MAX_TEMPLATES, _MAX_POINTS = 4, 24
#: Extents to trace at, one for each that may vary: apart, and too large for a value on the host.
_GENERIC = (67, 83, 101, 113)


def _flat(key: Key) -> list[int]:
    return [n for _, shape in key for n in shape]


def _ranks(key: Key) -> list[tuple[int, int]]:
    return [(slot, len(shape)) for slot, shape in key]


def _hold(conditions: Iterable[Polynomial], point: Point) -> bool:
    return all(at(condition, point) >= 0 for condition in conditions)


class _Family:
    """Shapes like the ones that were seen. Extents that have changed by the same amounts are one
    variable, and one that has not changed is fixed."""

    def __init__(self, model: Graph, device: Device, seen: Sequence[Key], values: Values) -> None:
        latest = seen[-1]
        self._ranks = _ranks(latest)
        columns = list(zip(*(_flat(k) for k in seen if _ranks(k) == self._ranks), strict=True))
        changes = [tuple(n - column[-1] for n in column) for column in columns]
        variables = list(dict.fromkeys(filter(any, changes)))
        need(0 < len(variables) <= len(_GENERIC), "too few or too many extents vary")
        self._sources = [changes.index(change) for change in variables]
        self._extents: list[Any] = [*_flat(latest)]
        self._latest: Point = tuple(self._extents[i] for i in self._sources)
        for i, change in enumerate(changes):
            if any(change):
                which = variables.index(change)
                shift = self._extents[i] - self._latest[which]
                self._extents[i] = Polynomial.variable(which, len(variables)) + shift
        each = iter(self._extents)
        self._inputs = [
            (slot, values[slot].dtype, tuple(next(each) for _ in shape)) for slot, shape in latest
        ]
        self._conditions, self._template = self._proven(model, device)

    def _origins(self) -> Iterator[Point]:
        """Near the latest extents if possible, since fusions may depend on them."""
        latest, generic = self._latest, _GENERIC[: len(self._latest)]
        lower = tuple(max(n - 8, 2) for n in latest)
        return iter(dict.fromkeys((tuple(map(max, latest, generic)), generic, latest, lower)))

    def _proven(self, model: Graph, device: Device) -> tuple[set[Polynomial], Template]:
        for origin in self._origins():
            try:
                proof = symbolic.Proof(model, device, self._inputs, origin)
            except DeviceError:
                raise
            except (Error, UnprovenError):
                continue
            grid = Grid(origin, proof.terms)
            need(len(grid.points) <= _MAX_POINTS, "it takes too many traces")
            # A view gives an axis of extent 1 any stride, which would spoil the fit.
            generic = all(at(n, point) > 1 for n in proof.extents for point in grid.points)
            if generic and all(_hold(proof.conditions, p) for p in (self._latest, *grid.points)):
                traces = [symbolic.trace(model, device, self._inputs, p) for p in grid.points]
                return proof.conditions, Template(grid, traces)
        raise UnprovenError("no extents were found to trace at")

    def run(self, key: Key, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        if _ranks(key) != self._ranks:
            return None
        extents = _flat(key)
        point = tuple(extents[i] for i in self._sources)
        if extents != [at(n, point) for n in self._extents] or not _hold(self._conditions, point):
            return None
        return self._template.run(point, inputs)


class ShapeDispatcher:
    """Chooses between the model's own traces and templates. Any threads may call it at once."""

    def __init__(self, model: Graph, device: Device) -> None:
        self._model, self._device = model, device
        self._lock = threading.Lock()
        self._traced: OrderedDict[Key, None] = OrderedDict()  # as the first segment has them
        self._recent: deque[Key] = deque(maxlen=_WINDOW)
        self._families: list[_Family] = []
        self._missed, self._patience = 0, PATIENCE
        #: How many calls a template has served.
        self.served = 0

    def run(self, values: Values) -> Sequence[Value]:
        key = tuple([(slot, x.shape) for slot, x in values.items()])
        with self._lock:
            if is_traced := key in self._traced:
                self._traced.move_to_end(key)
        if is_traced or not _is_plain(values.values()):
            return self._model.run(values)
        with self._lock:
            self._recent.append(key)
            is_rare = self._recent.count(key) < REPEATS
        if is_rare and (outputs := self._by_template(key, values)) is not None:
            with self._lock:
                self.served += 1
            return outputs
        results = self._model.run(values)
        with self._lock:
            self._traced[key] = None
            if len(self._traced) > SEGMENT_CACHE:
                self._traced.popitem(last=False)
            self._missed += is_rare
        return results

    def _by_template(self, key: Key, values: Values) -> list[Tensor] | None:
        inputs: list[Any] = list(values.values())
        for family in self._families:
            if (outputs := family.run(key, inputs)) is not None:
                return outputs
        with self._lock:
            if self._missed < self._patience:
                return None
            seen, patience = [*self._recent, key], self._patience
            self._missed, self._patience = 0, 4 * patience
        try:
            new = _Family(self._model, self._device, seen, values)
        except DeviceError:
            raise
        except (Error, UnprovenError):  # an error may be one of extents that the caller never gave
            return None
        with self._lock:
            self._families = [new, *self._families[: _MAX_TEMPLATES - 1]]
            if len(self._families) < _MAX_TEMPLATES:
                self._patience = patience
        return new.run(key, inputs)


def _is_plain(inputs: Iterable[Any]) -> bool:
    """Whether this is ordinary inference on dense tensors, with no tool looking on."""
    observed = current_tracer() is not None or is_observed() or collected.get() is not None
    if observed or interception_flags() & EVERY_OP:
        return False
    return all(
        x._layout.contiguous and x.size and not (x._offset or x._is_sharded or x.requires_grad)
        for x in inputs
    )
