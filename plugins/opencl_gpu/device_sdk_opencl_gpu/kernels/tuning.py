"""Searches for the matrix product's best tiles, and keeps them."""

import contextlib
import json
import math
import sys
import time

import numpy as np
import pyopencl as cl

from device_sdk import DeviceError
from device_sdk.plugin import Call, Launch, Operand, Tensor
from device_sdk_opencl_gpu.kernels import products, sources
from device_sdk_opencl_gpu.runtime.device import OpenCLDevice
from device_sdk_opencl_gpu.runtime.profile import Tiles

#: The search tries each row's settings in turn, on the best tiles so far.
_CHOICES: dict[str, list[tuple[tuple[str, ...], list[tuple[int, ...]]]]] = {
    "gpu": [
        (("rows", "vectors"), [(2, 1), (4, 1), (8, 1), (4, 2)]),
        (("group", "span"), [(64, 8), (128, 8), (128, 16), (256, 32)]),
        (("depth",), [(16,), (32,)]),
    ],
    "cpu": [
        (("rows", "vectors"), [(2, 1), (4, 1), (5, 1), (8, 1), (12, 1), (6, 2), (12, 2)]),
        (("depth",), [(64,), (256,), (512,)]),
        (("span",), [(11,), (22,), (88,)]),
    ],
}
_SIZES = (64, 128, 256, 512, 1024, 2048)
_LONG_ENOUGH = 0.01  # seconds for one product, at which the search stops growing its matrices
_MARGIN = 1.03  # by which tiles must win, so that noise does not choose


def choose_tiles(device: OpenCLDevice, tune: str) -> None:
    """Sets `device.tuned_tiles`. `tune` is the option's value."""
    variant = device.profile.variant
    key = "".join(map(sources.text, products.files(variant)))
    kept = _decoded(device.cache.read("tiles", key), variant)
    if tune == "again" or (tune == "on" and kept is None):
        device.tuned_tiles = _search(device)
        device.cache.write("tiles", key, json.dumps(device.tuned_tiles._asdict()).encode())
    else:
        device.tuned_tiles = kept


def _decoded(entry: bytes | None, variant: str) -> Tiles | None:
    """None for an entry with other fields, or with tiles beyond the range of today's search."""
    try:
        tiles = Tiles(**json.loads(entry or b""))
    except (ValueError, TypeError, RecursionError):
        return None
    largest = products.DEFAULT_TILES[variant]._asdict()
    for fields, settings in _CHOICES[variant]:
        for field, values in zip(fields, zip(*settings, strict=True), strict=True):
            largest[field] = max(largest[field], *values)
    sound = all(type(n) is int and 0 < n <= largest[key] for key, n in tiles._asdict().items())
    return tiles if sound and tiles.depth % 4 == 0 else None


def _search(device: OpenCLDevice) -> Tiles:
    choices = _CHOICES[device.profile.variant]
    best = products.fitted(device.profile, products.DEFAULT_TILES[device.profile.variant], 4)
    for size in _SIZES:
        trial = _Trial(device, size)
        shortest = trial.seconds(best)
        if shortest >= _LONG_ENOUGH:
            break

    done, total = 0, sum(len(settings) for _, settings in choices)
    _show(f"{device.found.name}, {size}x{size} float32, from {trial.describe(best, shortest)}")
    for fields, settings in choices:
        start = best
        for values in settings:
            changed = start._replace(**dict(zip(fields, values, strict=True)))
            tiles = products.fitted(device.profile, changed, 4)
            seconds = math.inf
            with contextlib.suppress(DeviceError, cl.Error):  # too much for the device
                seconds = trial.seconds(tiles)
            done += 1
            _show(f"{done}/{total} {trial.describe(tiles, seconds)}")
            if seconds * _MARGIN < shortest:
                best, shortest = tiles, seconds
    _show(f"keeping {trial.describe(best, shortest)}")
    return best


def _show(progress: str) -> None:
    print(f"opencl_gpu: tuning matmul: {progress}", file=sys.stderr, flush=True)


class _Trial:
    """A square product of small integers, which float32 computes exactly in any order."""

    def __init__(self, device: OpenCLDevice, size: int) -> None:
        self._device, self._size = device, size
        self._a, self._b = np.random.default_rng(0).integers(-2, 3, (2, size, size)).astype("f4")
        a, b, self._out = (
            cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=matrix)
            for matrix in (self._a, self._b, self._a)
        )
        matrix = Tensor(self._a.dtype, (size, size), (size, 1), 4)
        self._call = Call("dsdk.matmul", (matrix, matrix), (matrix,), {})
        self._stream = device.create_stream()
        self._operands = [Operand(memory, 0, None) for memory in (a, b, self._out)]

    def seconds(self, tiles: Tiles) -> float:
        """The best of a few runs. Infinite if the result is wrong."""
        executable, queue = products.prepare(self._device, self._call, tiles), self._stream.queue
        room = cl.Buffer(
            self._device.context, cl.mem_flags.READ_WRITE, max(executable.workspace_size, 1)
        )
        *inputs, out = self._operands
        launch = Launch(self._stream, 0, inputs, [out], Operand(room, 0, None))
        self._stream.fill(0, self._out, 0, 0, self._out.size)
        times = []
        for _ in range(6):
            start = time.perf_counter()
            executable.launch(launch)
            queue.finish()
            times.append(time.perf_counter() - start)
        result = np.empty_like(self._a)
        cl.enqueue_copy(queue, result, self._out)
        weights = np.arange(1.0, self._size + 1)
        is_right = np.array_equal(result @ weights, self._a @ (self._b @ weights))
        return min(times) if is_right else math.inf

    def describe(self, tiles: Tiles, seconds: float) -> str:
        settings = " ".join(f"{name}={value}" for name, value in tiles._asdict().items())
        rate = 2 * self._size**3 / seconds / 1e9
        return f"{settings}: " + (f"{rate:.1f} GFLOP/s" if rate else "failed")
