"""Measures a device's launch latency, copy bandwidth and kernel rates, through the host."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from device_sdk import dtypes, layout
from device_sdk._native import Array, Layout
from device_sdk.compiler import planner
from device_sdk.compiler.dispatch import make_op
from device_sdk.dtypes import DType, Shape
from device_sdk.errors import OutOfMemoryError
from device_sdk.ops import CATALOGUE
from device_sdk.runtime.device import Device
from device_sdk.runtime.transfer import from_host

_ROUNDS = 5
_ROUND_SECONDS = 0.02
_SLOW_CALL = 0.03  # seconds for one call, past which a device gets no larger operands
_SIDES = (64, 256, 1024, 4096)
_COPIES = ("upload", "download", "copy on the device")


@dataclass(frozen=True)
class Measurement:
    name: str
    operands: str = ""
    value: float | None = None  # None if it could not be measured
    unit: str = ""
    seconds: float | None = None  # of one call
    note: str = ""


@dataclass(frozen=True)
class _Workload:
    """`shapes` and `operations` take the side of a square matrix."""

    name: str
    op: str
    shapes: Callable[[int], Sequence[Shape]]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    operations: Callable[[int], int] | None = None  # without them, the rate is in bytes
    transposed: bool = False
    largest: int = _SIDES[-1]


def _squares(count: int) -> Callable[[int], Sequence[Shape]]:
    return lambda n: [(n, n)] * count


_WORKLOADS = (
    _Workload("add", "add", _squares(2)),
    _Workload("exp", "exp", _squares(1)),
    _Workload("transpose", "copy", _squares(1), transposed=True),
    _Workload("sum of rows", "sum", _squares(1), {"axes": 1}),
    _Workload("sum of columns", "sum", _squares(1), {"axes": 0}),
    _Workload("softmax", "softmax", _squares(1)),
    _Workload("layer norm", "layer_norm", lambda n: [(n, n), (n,), (n,)]),
    _Workload("matrix-vector", "matmul", lambda n: [(n, n), (n,)]),
    _Workload("matmul", "matmul", _squares(2), operations=lambda n: 2 * n**3, largest=1024),
    _Workload(
        "linear with gelu",
        "linear",
        lambda n: [(n, n), (n, n), (n,)],
        {"activation": "gelu"},
        operations=lambda n: 2 * n**3,
        largest=1024,
    ),
)


def measure(device: Device, dtype: DType) -> Iterator[Measurement]:
    """Each measurement, as soon as it is taken. An op that would run on the host has no value."""
    yield from (_latency(device, dtype, waits) for waits in (False, True))
    yield from (_copy(device, name) for name in _COPIES)
    yield from (_kernel(device, dtype, workload) for workload in _WORKLOADS)


def _seconds(device: Device, call: Callable[[], object]) -> float:
    """The time of one call in the best round. A round queues many calls, and then waits."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        device.synchronize()
        return (time.perf_counter() - start) / calls

    timed(1)  # builds the kernel, and touches the memory
    calls = min(math.ceil(_ROUND_SECONDS / timed(1)), 1000)
    return min(timed(calls) for _ in range(_ROUNDS))


def _random(device: Device, shape: Shape, dtype: DType) -> Array:
    values = np.random.default_rng(0).random(shape, np.float32)
    return from_host(Array, device, dtypes.convert(values, dtype))


def _route(op: str, device: Device, operands: Sequence[Array], keywords: Mapping[str, Any]) -> str:
    planned = planner.plan(CATALOGUE[op], device, operands, (), dict(keywords))
    return "host" if planned.fallbacks else planned.route


def _latency(device: Device, dtype: DType, waits: bool) -> Measurement:
    name = "launch and wait" if waits else "launch, queued"
    x, add = _random(device, (16,), dtype), make_op("add")
    operands = f"add of {layout.describe(x._layout)}"
    if _route("add", device, [x, x], {}) == "host":
        return Measurement(name, operands, note="no kernel")

    def add_and_wait() -> None:
        add(x, x)
        device.synchronize()

    seconds = _seconds(device, add_and_wait if waits else functools.partial(add, x, x))
    return Measurement(name, operands, seconds * 1e6, "us", seconds)


def _largest(
    device: Device, name: str, sides: Sequence[int], at: Callable[[int], Measurement]
) -> Measurement:
    """Grows the operands until they take too long, or the device has no room for them."""
    measurement = Measurement(name, note="out of memory")
    with contextlib.suppress(OutOfMemoryError):
        for side in sides:
            measurement = at(side)
            if measurement.seconds is None or measurement.seconds > _SLOW_CALL:
                break
    device.empty_cache()
    return measurement


def _copy(device: Device, name: str) -> Measurement:
    def at(side: int) -> Measurement:
        host = np.ones(4 * side * side, np.uint8)
        memory = from_host(Array, device, host)
        size = f"{host.size >> 20} MiB" if host.size >> 20 else f"{host.size >> 10} KiB"
        call: Callable[[], object]
        if name in ("upload", "download"):
            call = functools.partial(memory._upload if name == "upload" else memory._download, host)
        else:
            target = Array._allocate(device, Layout(host.dtype, host.shape))
            call = functools.partial(target._copy_from, memory)
            if not call():
                return Measurement(name, note="not offered")
        seconds = _seconds(device, call)
        return Measurement(name, size, host.size / seconds / 1e9, "GB/s", seconds)

    return _largest(device, name, _SIDES, at)


def _kernel(device: Device, dtype: DType, workload: _Workload) -> Measurement:
    def at(side: int) -> Measurement:
        operands = [_random(device, shape, dtype) for shape in workload.shapes(side)]
        if workload.transposed:
            operands = [x._view(layout.permute(x._layout, (1, 0))) for x in operands]
        route = _route(workload.op, device, operands, workload.keywords)
        if route == "host":
            return Measurement(workload.name, note="no kernel")
        call = functools.partial(make_op(workload.op), *operands, **workload.keywords)
        seconds = _seconds(device, call)
        if workload.operations:
            work, unit = workload.operations(side), "GFLOP/s"
        else:
            work, unit = sum(x.size for x in (*operands, call())) * dtype.itemsize, "GB/s"
        described, note = layout.describe(operands[0]._layout), "" if route == "kernel" else route
        return Measurement(workload.name, described, work / seconds / 1e9, unit, seconds, note)

    return _largest(device, workload.name, [n for n in _SIDES if n <= workload.largest], at)
